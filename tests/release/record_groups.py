"""Records models, sweeps and an unfinished stage on data with patients, as commit 52793d3 stored them.

    PYTHONPATH=RELEASE python tests/release/record_groups.py FOLDER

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

import dgjax
from dgjax import algorithms
from dgjax.main import main
from dgjax.training.feeding.feed import Feed
from tests.release import record_sites

CONFIG = """
def get_config(text=""):
    method = dict(name="erm", backbone="small", steps=6, batch_size=4, lr=0.0005, augmentation="none")
    method["eval_every"] = 2
    if "dispel" in text:
        method = dict(name="dispel", base=method, generator="small", steps=4, batch_size=8, lr=0.1)
    return dict(data=dict(root="patients.csv", target="d", image_size=12), algorithm=method)
"""
TRAIN = ["--config=patients.py", "--workdir=paired"]
PAIRED = ["sweep", *TRAIN, "--algorithms=erm,dispel", "--adapt=2"]
SEARCHED = ["sweep", "--config=patients.py", "--workdir=searched", "--targets=d", "--seeds=0"]
REPORTS = ("paired", "searched", "searched --selection=leave-one-out", "searched --selection=oracle")


def write_inputs():
    """A table for the sites of `record_sites`, which gives each patient two images. Some labels are wrong."""
    record_sites.write_inputs()
    pathlib.Path("patients.py").write_text(CONFIG)
    rows = ["path,label,domain,patient"]
    for number, file in enumerate(sorted(pathlib.Path("sites").rglob("*.bmp"))):
        label = file.parent.name if number % 17 else "bars"
        rows.append(f"{file},{label},{file.parts[1]},p{number // 2}")
    pathlib.Path("patients.csv").write_text("\n".join(rows))


def command(*argv):
    """What it printed, or its exit status if it failed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*argv, "--json", "--quiet"])
    return json.loads(printed.getvalue()) if status == 0 else status


def report(arguments):
    """Without the paths of the chosen models."""
    entries = command("report", *arguments.split())
    for choice in (choice for entry in entries for choice in entry["chosen"]):
        choice.pop("model", None)
    return entries


def store_models():
    data = dgjax.load_data("patients.csv", target="d", image_size=record_sites.SIDE)
    quick = dict(backbone="wide", steps=30, batch_size=8, lr=0.03, augmentation="none", batch_norm="train")
    erm = algorithms.ERM(**quick)
    for each in (
        erm,
        algorithms.Recipe(backbone="wide", grey=False),
        algorithms.DISPEL(base=erm, generator="wide", steps=10, batch_size=8),
        algorithms.LRDG(
            **quick, width=2, depth=1, residual=True, specific=algorithms.DomainSpecific(**quick)
        ),
        algorithms.DSON(**quick | dict(backbone="small", steps=4)),
    ):
        dgjax.save(dgjax.fit(each, data, "scratch"), f"group_models/{each.name}")
    labelled = sorted(pathlib.Path("sites/d").glob("*/0[0-7].bmp"))
    rows = ["path,label", *(f"{file},{file.parent.name}" for file in labelled)]
    pathlib.Path("labels.csv").write_text("\n".join(rows))
    for name, table in {"recipe_labels": ["labels.csv"], "recipe_unlabelled": []}.items():
        assert command(
            "adapt", "--model=group_models/recipe", "sites/d", *table, f"--out=group_models/{name}"
        )


def store_sweeps():
    """Only the stages of seed 0 on d are kept. The search has folds, a failed run and a missing one."""
    command(*PAIRED, "--targets=d", "--seeds=0")
    kept = set(pathlib.Path("paired/stages").iterdir())
    command(*PAIRED, "--targets=c,d", "--seeds=0,1")
    command(*SEARCHED, "--config.algorithm.batch_size=4", "--search=3", "--selection=leave-one-out")
    assert command(*SEARCHED, "--config.algorithm.lr=1e30") == 1
    command(*SEARCHED, "--config.algorithm.lr=0.1")
    max(pathlib.Path("searched/results").iterdir(), key=os.path.getmtime).unlink()
    for folder in {*pathlib.Path().glob("*ed/stages/*"), *pathlib.Path().glob("*ed/tensorboard")} - kept:
        shutil.rmtree(folder)


def store_unfinished_stage():
    """Seed 2 is stopped at step 3, with Adam's moments and the best weights so far."""
    batches = Feed.batches

    def interrupted(self, start):
        for step, batch in enumerate(batches(self, start), 1):
            if step == 3:
                signal.raise_signal(signal.SIGINT)
            yield batch

    with mock.patch.object(Feed, "batches", interrupted):
        assert command(*TRAIN, "--config.seed=2") == 130
    for marker in pathlib.Path("paired").rglob("commit_success.txt"):
        marker.write_text("")  # it names the folder that Orbax wrote to
    whole = command("--config=patients.py", "--workdir=scratch", "--config.seed=2")
    return record_sites.predictions(dgjax.load(whole["model"]))["sites/d"]["probability"]


if __name__ == "__main__":
    out = pathlib.Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["DGJAX_CACHE"] = f"{scratch}/cache"
        sys.orig_argv[1:] = ["record_groups.py"]
        write_inputs()
        store_models()
        store_sweeps()
        models = sorted(pathlib.Path("group_models").iterdir())
        record = {
            "predictions": {each.name: record_sites.predictions(dgjax.load(each)) for each in models},
            "reports": {arguments: report(arguments) for arguments in REPORTS},
            "resumed": store_unfinished_stage(),
        }
        for folder in ("group_models", "paired", "searched"):
            for file in [*pathlib.Path(folder).rglob("*.json"), *pathlib.Path(folder).rglob("*.md")]:
                file.write_text(file.read_text().replace(scratch, "/data/example"))
            shutil.copytree(folder, out / "stored" / folder)
    (out / "record_groups.json").write_text(json.dumps(record) + "\n")
