"""Which network the recipe should fine-tune, by held-out sources at equal CPU time. It resumes."""

import argparse
import os
import pathlib
from itertools import product
from statistics import fmean

import dgjax
from benchmarks import program
from dgjax.algorithms.core.folds import held_sources
from dgjax.algorithms.recipe import Recipe
from dgjax.algorithms.recipe.tuning import Tuning
from dgjax.data.images import join
from dgjax.inference import passes
from dgjax.runtime import console, storage
from dgjax.scoring import metrics

VERSION = 1
RECORD = pathlib.Path(__file__).parent.parent / "results" / "recipe_networks.json"
TARGETS = {"Mitosis": "leica_scn400", "BloodCells": "cellavision", "RSSCN7": "scale4"}  # never used
# As many steps as take the time of ResNet-18's, and a rate that is usual for the family. It was not tuned.
NETWORKS = {
    "resnet18": (100, 2e-4),
    "mobilenetv3_large_100": (200, 5e-4),
    "convnext_atto": (140, 2e-4),
    "efficientnet_b0": (90, 5e-4),
    "densenet121": (40, 2e-4),
}


def run(folder: pathlib.Path, fold: int, network: str, workdir: str) -> program.Record:
    sources = [name for name in dgjax.load_data(folder).domains if name != TARGETS[folder.name]]
    held = [sources[i] for i in held_sources(len(sources), 2)[fold]]
    others = [name for name in sources if name not in held]
    data = dgjax.load_data(folder, sources=others, target=held, image_size=Recipe.tuning_size)
    steps, rate = NETWORKS[network]
    start = os.times().user
    model = dgjax.fit(Tuning(backbone=network, steps=steps, lr=rate), data, workdir)
    seconds = os.times().user - start
    scores = {}
    for name, *parts in zip(held, data.targets, data.target_holdouts, strict=True):
        table = passes.predict(model, join(parts))
        balanced = metrics.balanced_accuracy(table.labels, table.predicted)
        scores[name] = {"balanced_accuracy": balanced, "loss": metrics.cross_entropy(table)}
    return {"data": folder.name, "fold": fold, "network": network, "seconds": seconds, "held_out": scores}


def table(record: pathlib.Path = RECORD) -> list[list[str]]:
    runs = storage.read_record(record, "recipe_networks", VERSION)["runs"]
    sets = list(dict.fromkeys(each["data"] for each in runs))
    rows = [["Balanced accuracy, %", "Steps", "CPU seconds a run", *sets, "Mean"]]
    for network, (steps, _) in NETWORKS.items():
        own = [each for each in runs if each["network"] == network]
        means = [
            fmean(
                x["balanced_accuracy"]
                for each in own
                if each["data"] == name
                for x in each["held_out"].values()
            )
            for name in sets
        ]
        seconds = fmean(each["seconds"] for each in own)
        rows.append(
            [
                f"`{network}`",
                str(steps),
                f"{seconds:.0f}",
                *(f"{100 * x:.1f}" for x in (*means, fmean(means))),
            ]
        )
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sites.networks", description=__doc__)
    parser.add_argument("data", type=pathlib.Path, nargs="+", help=f"folders named {', '.join(TARGETS)}")
    parser.add_argument("--workdir", default="runs")
    parser.add_argument("--record", type=pathlib.Path, default=RECORD)
    args = parser.parse_args(argv)
    runs = (storage.sound_record(args.record, "recipe_networks", VERSION) or {"runs": []})["runs"]
    done = {(each["data"], each["fold"], each["network"]) for each in runs}
    for folder, network, fold in product(args.data, NETWORKS, range(2)):
        if (folder.name, fold, network) not in done:
            runs.append(run(folder, fold, network, args.workdir))
            storage.write_record(args.record, "recipe_networks", VERSION, {"runs": runs})
    print(console.table(table(args.record)))


if __name__ == "__main__":
    program.start(main)
