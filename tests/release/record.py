"""Records models, a work folder and the verbs' JSON keys, as commit 49d03e9 stored them.

    PYTHONPATH=RELEASE python tests/release/record.py FOLDER

It uses only what that release has, so the tests can run the same code on today's dgjax.
"""

import contextlib
import io
import json
import os
import pathlib
import shutil
import signal
import sys
import tempfile
from unittest import mock

import flax.linen as nn
import numpy as np
from PIL import Image

import dgjax
from dgjax import algorithms
from dgjax.main import main
from dgjax.training.feeding.feed import Feed

CONFIG = """
def get_config(text=""):
    erm = dict(name="erm", backbone="small", steps=4, batch_size=4, optimizer="sgd", lr=0.05)
    erm |= dict(augmentation="none", selection="last")
    return dict(data=dict(root="toy", target="c", image_size=8), algorithm=erm)
"""
TRAIN = ["--config=config.py", "--workdir=work"]


class Pinned(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.BatchNorm(not train)(nn.Conv(4, (3, 3))(x))).mean((1, 2))


dgjax.register_backbone("pinned", Pinned)


def write_inputs():
    """The images are bitmaps, whose bytes depend on no compressor's version."""
    pathlib.Path("config.py").write_text(CONFIG)
    for number, (domain, label, index) in enumerate(np.ndindex(3, 2, 10)):
        file = pathlib.Path("toy", "abc"[domain], "xy"[label], f"{index}.bmp")
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.RandomState(number).randint(156, size=(8, 8, 3)) + 100 * label
        Image.fromarray(pixels.astype(np.uint8)).save(file)


def command(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*argv, "--json", "--quiet"])
    return json.loads(printed.getvalue()) if status == 0 else status


def probabilities(model):
    rows = dgjax.predict(model, "toy/c", context="toy/c" if model.spec.context else None)
    return [row["probability"] if row["label"] == "x" else 1 - row["probability"] for row in rows]


def store_models():
    quick = dict(backbone="pinned", steps=3, batch_size=4, lr=0.05, batch_norm="train")
    erm, data = algorithms.ERM(**quick), dgjax.load_data("toy", target="c", image_size=8)
    embedder = algorithms.DomainEmbedder(**quick, prototype_steps=2)
    for each in (
        erm,
        algorithms.DISPEL(base=erm, generator="pinned", steps=3, batch_size=4),
        algorithms.GlobalMask(base=erm, steps=2, batch_size=4, shares=(0.5,)),
        algorithms.LRDG(**quick, width=2, depth=1, specific=algorithms.DomainSpecific(**quick)),
        algorithms.DAERM(**quick, hidden=4, embedder=embedder),
        algorithms.EoA(base=erm, start=1, members=2),
    ):
        dgjax.save(model := dgjax.fit(each, data, "scratch"), f"models/{each.name}")
        yield each.name, probabilities(model)


def store_work():
    """A sweep that has finished seed 0, and a run of seed 1 that was stopped at step 2."""
    command("sweep", *TRAIN, "--seeds=0", "--targets=c")
    batches = Feed.batches

    def interrupted(self, start):
        for step, batch in enumerate(batches(self, start), 1):
            if step == 2:
                signal.raise_signal(signal.SIGINT)
            yield batch

    with mock.patch.object(Feed, "batches", interrupted):
        assert command(*TRAIN, "--config.seed=1") == 130
    whole = command("--config=config.py", "--workdir=scratch", "--config.seed=1")
    for marker in pathlib.Path("work").rglob("commit_success.txt"):
        marker.write_text("")  # it names the folder that Orbax wrote to
    return {"report": report(), "resumed": probabilities(dgjax.load(whole["model"]))}


def report():
    fields = ("dataset", "algorithm", "target", "mean", "seeds")
    return [{field: row[field] for field in fields} for row in command("report", "work")]


def json_keys():
    """Of each verb's output, given the work folder."""
    model = "--model=" + (trained := command(*TRAIN))["model"]
    outputs = {
        "train": trained,
        "sweep": command("sweep", *TRAIN, "--seeds=0", "--targets=c"),
        "report": command("report", "work")[0],
        "data": command("data", "toy"),
        "predict": command("predict", model, "toy/c")[0],
        "evaluate": command("evaluate", model, "toy"),
        "analyze": command("analyze", model, "toy", "--only=confusion", "--out=analysis"),
        "export": command("export", model, "--out=model.jax"),
    }
    return {verb: sorted(output) for verb, output in outputs.items()}


if __name__ == "__main__":
    out = pathlib.Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["DGJAX_CACHE"], sys.orig_argv[1:] = f"{scratch}/cache", ["record.py"]
        write_inputs()
        record = {"probabilities": dict(store_models())} | store_work()
        for folder in ("models", "work"):
            shutil.copytree(folder, out / "stored" / folder)
        record["keys"] = json_keys()
    (out / "record.json").write_text(json.dumps(record, indent=1) + "\n")
