"""What each part of the recipe's fine-tuning earns, on whole unseen domains. Run it again to resume."""

import argparse
import pathlib
from statistics import fmean
from typing import Any

import dgjax
from benchmarks import program
from dgjax.algorithms.recipe import Recipe
from dgjax.algorithms.recipe.tuning import Tuning
from dgjax.data.images import join
from dgjax.inference import passes
from dgjax.runtime import console, storage
from dgjax.scoring import metrics
from dgjax.training.keys.graph import task_of

VERSION = 1
RECORD = pathlib.Path(__file__).parent.parent / "results" / "recipe_tuning.json"
VARIANTS: dict[str, dict[str, Any]] = {
    "As shipped": {},
    "No zoom": dict(augmentation="stain"),
    "No zoom or stain jitter": dict(augmentation="rotation"),
    "DomainBed's augmentation": dict(augmentation="domainbed"),
    "No average of weights": dict(average_from=0.999),
    "Unbalanced batches": dict(balanced_batches=False),
}


def table(record: pathlib.Path = RECORD) -> list[list[str]]:
    rows = storage.read_record(record, "recipe_tuning", VERSION)["rows"]
    cells = [
        [name, *(f"{100 * x:.1f}" for x in (*own.values(), fmean(own.values())))]
        for name, own in rows.items()
    ]
    return [["Balanced accuracy, %", *rows["As shipped"], "Mean"], *cells]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sites.tuning", description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="a folder of <domain>/<class>/<image>")
    parser.add_argument("targets", metavar="A,B", help="the domains to leave out, all at once")
    parser.add_argument("--workdir", default="runs")
    parser.add_argument("--record", type=pathlib.Path, default=RECORD)
    args = parser.parse_args(argv)
    data = dgjax.load_data(args.data, target=args.targets, image_size=Recipe.tuning_size)
    whole = {
        each.name: join([each, rest]) for each, rest in zip(data.targets, data.target_holdouts, strict=True)
    }
    rows = {}
    for name, changes in VARIANTS.items():
        model = dgjax.fit(Tuning(**changes).sized(task_of(data.sources)), data, args.workdir)
        tables = {target: passes.predict(model, images) for target, images in whole.items()}
        rows[name] = {
            target: metrics.balanced_accuracy(t.labels, t.predicted) for target, t in tables.items()
        }
        storage.write_record(args.record, "recipe_tuning", VERSION, {"rows": rows})
    print(console.table(table(args.record)))


if __name__ == "__main__":
    program.start(main)
