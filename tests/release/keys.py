"""Prints the names that built-in algorithms' results get, each with its stage's key in it.

`keys.json` is what commit 52793d3 printed, but for methods with a later `revision`.
Work folders are reused only while these stay.
"""

import json
import pathlib
import tempfile

import numpy as np
from PIL import Image

import dgjax
from dgjax import algorithms
from dgjax.algorithms import CORAL, DISPEL, ERM, SWAD, Probe
from dgjax.experiments.run import result_name
from dgjax.training.keys.graph import stage_of


def names(root):
    """The images are bitmaps, whose bytes depend on no compressor's version."""
    for number, (domain, label, index) in enumerate(np.ndindex(3, 2, 5)):
        file = root / "toy" / "abc"[domain] / "xy"[label] / f"{index}.bmp"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(((np.arange(48).reshape(4, 4, 3) * 5 + number) % 256).astype(np.uint8)).save(file)
    (root / "weights.pth").write_bytes(b"weights")
    data = dgjax.load_data(root / "toy", target="c")
    cases = {name: algorithms.get(name)() for name in algorithms.CLASSES} | {
        "nested": DISPEL(base=SWAD(base=CORAL(backbone="resnet18", warmup_steps=20, replica=3))),
        "file": ERM(weights=root / "weights.pth", head=Probe()),
        "scratch": ERM(backbone="small", weights="none"),
    }
    return {name: result_name(stage_of(each, data, "runs"), data) for name, each in cases.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(names(pathlib.Path(scratch)), indent=1))
