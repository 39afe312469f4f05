"""Made-up result records, and a way to run a verb in this process."""

import json

import numpy as np

from dgjax import algorithms
from dgjax.experiments import records
from dgjax.main import main
from dgjax.runtime import storage
from dgjax.scoring.predictions import Predictions

DOMAINS = ("a", "b", "c")


def write_result(
    workdir, algorithm="erm", target="a", seed=0, correct=(1, 0), *, folder="results", **changes
):
    """A result whose model was right on the images marked in `correct`. Returns its stage's name."""
    domains, correct = changes.pop("domains", DOMAINS), np.asarray(correct, int)
    settings = {"name": algorithm, "weights": "default", "lr": 0.1} | changes.pop("settings", {})
    scored = {
        "accuracy": correct.mean(),
        "calibration_error": 0.05,
        "balanced_accuracy": correct.mean(),
        "guessing_accuracy": 1.0,
    } | changes.pop("scored", {})
    data = {
        "counts": dict.fromkeys(domains, len(correct)),
        "fingerprint": changes.pop("fingerprint", "f" * 16),
        "differs_from_published": None,
    }
    result = {
        "settings": settings,
        "contents": {"settings": settings} | changes.pop("contents", {}),
        "titles": {algorithm: algorithms.CLASSES.get(algorithm, algorithm)},
        "sources": [name for name in domains if name != target],
        "dataset": "toy",
        "data": data,
        "protocol": "deepdg",
        "backbone": "tiny",
        "image_size": 12,
        "resize": "squash",
        "seed": seed,
        "validation_accuracy": 0.9,
        "stage_seconds": {"parent": 10.0, "own": 5.0},
        "uses_target": None,
        "command": "dgjax",
        "target": target,
        "accuracy": scored["accuracy"],
        "targets": {target: scored},
    } | changes
    stage = f"stage-{storage.digest(result)}"
    columns = {"labels": np.full(len(correct), "y"), "domains": np.full(len(correct), target)}
    table = Predictions.of("xy", np.eye(2)[correct], **columns)
    records.write_result(
        storage.resolve(workdir / folder / f"{stage}.json"), {"stage": stage} | result, [table]
    )
    return stage


def right(count, of=10):
    return np.arange(of) < count


def command(capsys, *arguments, status=0):
    """What the command prints: its result, or its error if it is to exit with 2."""
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    assert code == status, printed.err
    return printed.err if status == 2 else printed.out


def cells(capsys, workdir, *options):
    entries = json.loads(command(capsys, "report", workdir, "--json", *options))
    return {(entry["algorithm"], entry["target"]): entry for entry in entries}
