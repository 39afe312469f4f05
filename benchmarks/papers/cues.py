"""Does LRDG remove a shortcut? Each of three sources of MNIST digits has a cue of its own for the label.

python -m benchmarks.papers.cues Digits/mnist

The cues are a tint, a coloured bar and stripes. The test images have them too, but drawn at random.
The `swap` form and its settings were developed on the digits 5 to 9, and this runs on 0 to 4.
"""

import argparse
import itertools
import pathlib
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

import dgjax
from benchmarks import program
from benchmarks.papers.tables import RECORDS
from dgjax.algorithms import ERM, LRDG, DomainSpecific
from dgjax.data import Data
from dgjax.runtime import console, storage

RECORD = RECORDS.parent / "lrdg_cues.json"
VERSION = 1
SIDE = 16
CLASSES = 5
COLOURS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1]])
RELIABILITY = {"Cue always right": 1.0, "Cue right in 90%": 0.9}

SHARED: dict[str, Any] = dict(backbone="small", weights="none", batch_norm="train", augmentation="none")
SHARED |= dict(optimizer="adam", lr=3e-3, weight_decay=0.0, schedule="cosine", replacement=True)
SHARED |= dict(steps=600, batch_size=16, eval_every=600, head_bias=True)
STAGE_1 = DomainSpecific(**SHARED | dict(steps=300))
MAPPED = SHARED | dict(specific=STAGE_1, width=8, depth=2, residual=True, domain_statistics=False)
SWAP: dict[str, Any] = dict(form="swap", lambda2=1, lambda3=0.3, reconstruction="l1", mapper_rate=5)
METHODS = {
    "ERM": ERM(**SHARED),
    "A U-Net with no penalties": LRDG(**MAPPED, lambda2=0, lambda3=0),
    "The paper's penalties": LRDG(**MAPPED, lambda2=1, lambda3=0.1),
    "Our `swap` form": LRDG(**MAPPED, **SWAP),
}


def tint(image: np.ndarray, cue: int) -> np.ndarray:
    return np.maximum(image, 0.3 * COLOURS[cue])


def bar(image: np.ndarray, cue: int) -> np.ndarray:
    return np.where(np.arange(SIDE)[:, None, None] < 2, COLOURS[cue], image)


def stripes(image: np.ndarray, cue: int) -> np.ndarray:
    y, x = np.indices((SIDE, SIDE, 1))[:2]
    pattern = (x, y, x + y, x // 2, y // 2)[cue] % 2
    return np.maximum(image, 0.3 * pattern)


CUES = {"tint": tint, "bar": bar, "stripes": stripes}


def task(folder: pathlib.Path, reliability: float, seed: int, digits: str = "01234") -> Data:
    """A quarter of the digits goes to each source, and the rest to the target."""
    rng = np.random.default_rng(seed)
    files = [(file, label) for label, name in enumerate(digits) for file in sorted((folder / name).iterdir())]
    images, labels, domains = [], [], []
    for place, index in enumerate(rng.permutation(len(files))):
        file, label = files[index]
        digit = np.asarray(Image.open(file).convert("RGB").resize((SIDE, SIDE))) / 255
        domain = [*CUES, "test"][place % 4]
        if domain == "test":
            drawn = CUES[rng.choice([*CUES])](digit, int(rng.integers(CLASSES)))
        else:
            wrong = (label + rng.integers(1, CLASSES)) % CLASSES
            drawn = CUES[domain](digit, label if rng.random() < reliability else int(wrong))
        images.append(np.round(255 * drawn).astype(np.uint8))
        labels.append(label)
        domains.append(domain)
    return dgjax.load_data(
        images, labels, domains, target="test", protocol="deepdg", image_size=SIDE, seed=seed
    )


def measure(algorithm: Any, data: Data, workdir: str) -> dict[str, float]:
    model = dgjax.fit(algorithm, data, workdir)
    found = {"accuracy": dgjax.evaluate(model, data.targets)["accuracy"]}
    if mapped := model.card.get("stage_1_mapped_accuracy"):
        found["stage 1"] = fmean(mapped.values())
    return found


def table() -> list[list[str]]:
    rows = storage.read_record(RECORD, "study", VERSION)["rows"]
    found = [["Accuracy, %", *RELIABILITY, "Stage 1 on mapped images, in each case"]]
    for name, cases in rows.items():
        means = {
            score: [
                f"{100 * fmean(run[score] for run in runs):.0f}"
                for runs in cases.values()
                if score in runs[0]
            ]
            for score in ("accuracy", "stage 1")
        }
        found.append([name, *means["accuracy"], ", ".join(means["stage 1"])])
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.papers.cues", description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="a folder of MNIST, with a folder for each digit")
    parser.add_argument("--workdir", default="runs")
    args = parser.parse_args()
    rows: dict[str, dict[str, Any]] = {name: {} for name in METHODS}
    for name, case in itertools.product(METHODS, RELIABILITY):
        tasks = (task(args.data, RELIABILITY[case], seed) for seed in range(3))
        rows[name][case] = [measure(METHODS[name], data, args.workdir) for data in tasks]
    guessed = (task(args.data, 1 / CLASSES, seed) for seed in range(3))
    ceiling = [measure(METHODS["ERM"], data, args.workdir) for data in guessed]
    rows["ERM, on sources whose cues are random"] = dict.fromkeys(RELIABILITY, ceiling)
    storage.write_record(RECORD, "study", VERSION, {"rows": rows})
    print(console.table(table()))


if __name__ == "__main__":
    program.start(main)
