"""Scores the recipe on each domain in turn, beside its heads alone. It resumes."""

import argparse
import dataclasses
import pathlib
import random
import shutil
from collections.abc import Callable
from statistics import fmean
from typing import Any, cast

import numpy as np

import dgjax
from benchmarks import program
from dgjax.algorithms.recipe import Recipe
from dgjax.config import load_config
from dgjax.data import Data
from dgjax.experiments import adapted
from dgjax.model import Model
from dgjax.runtime import console, storage
from dgjax.scoring import metrics

VERSION = 1
RECORDS = pathlib.Path(__file__).parent.parent / "results" / "recipe_choice"


def measure(recipe: Recipe, data: Data, workdir: str) -> dict[str, Any]:
    def score(model: Model) -> float:
        assert data.target is not None
        table = adapted.predict(model, data.target)
        return metrics.balanced_accuracy(table.labels, table.predicted)

    model = dgjax.fit(recipe, data, workdir)
    heads_alone = dgjax.fit(dataclasses.replace(recipe, fine_tune=False), data, workdir)
    return {
        "chosen": model.card["chosen"],
        "tables": model.card["tables"],
        "expected": model.card["expected"]["balanced_accuracy"],
        "recipe": score(model),
        "heads alone": score(heads_alone),
    }


def thinned(root: pathlib.Path, most: int, workdir: str) -> pathlib.Path:
    """A copy with so many images of each domain."""
    copy = pathlib.Path(workdir, f"{most} of each", root.name)
    for domain in filter(pathlib.Path.is_dir, root.iterdir()):
        files = sorted(domain.glob("*/*"), key=str)
        random.Random(0).shuffle(files)
        for file in files[:most]:
            (copy / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy / file.relative_to(root))
    return copy


def table(folder: pathlib.Path = RECORDS) -> list[list[str]]:
    """Means over targets, for the data sets that have them all."""
    found = {
        each.name: [
            storage.read_record(path, "recipe_choice", VERSION) for path in sorted(each.glob("*.json"))
        ]
        for each in sorted(folder.iterdir())
    }
    whole = {name: own for name, own in found.items() if len(own) == own[0]["domains"]}
    rows: dict[str, Callable[[dict[str, Any]], float]] = {
        "The recipe": lambda record: record["recipe"],
        "What it expected": lambda record: record["expected"],
        "With `fine_tune=false`": lambda record: record["heads alone"],
    }
    cells = [
        [title, *(f"{100 * fmean(map(f, own)):.1f}" for own in whole.values())] for title, f in rows.items()
    ]
    tuned = (f"{np.sum(['training' in r['chosen'] for r in own])} of {len(own)}" for own in whole.values())
    return [
        ["Balanced accuracy, %", *whole],
        *cells,
        ["Targets with a fine-tuned network in the model", *tuned],
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sites.choice", description=__doc__)
    parser.add_argument("data", nargs="+", type=pathlib.Path, help="folders of <domain>/<class>/<image>")
    parser.add_argument("--most", type=int, help="images of each domain (default: all)")
    parser.add_argument("--targets", nargs="+", help="default: every domain")
    parser.add_argument("--workdir", default="runs")
    parser.add_argument("--records", type=pathlib.Path, default=RECORDS)
    args = parser.parse_args(argv)
    for root in args.data:
        root = thinned(root, args.most, args.workdir) if args.most else root
        domains = sorted(each.name for each in root.iterdir() if each.is_dir())
        for target in args.targets or domains:
            if not (path := args.records / root.name / f"{target}.json").exists():
                config = load_config("configs/folder.py:cpu", {"data.root": str(root), "data.target": target})
                found = measure(cast(Recipe, config.algorithm()), config.data(), args.workdir)
                storage.write_record(path, "recipe_choice", VERSION, found | {"domains": len(domains)})
    print(console.table(table(args.records)))


if __name__ == "__main__":
    program.start(main)
