"""A study's records as a table and a figure. Every difference is paired with the first row."""

import pathlib
from collections.abc import Mapping
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dgjax.data.benchmarks import PACS
from dgjax.experiments.report.blocks import interval, percent
from dgjax.experiments.report.statistics import Difference, Pair, difference
from dgjax.experiments.results import scored_places
from dgjax.runtime import storage

VERSION = 1
RECORDS = pathlib.Path(__file__).parent.parent / "results" / "papers"
TARGETS = list(PACS.counts)
Runs = Mapping[str, Mapping[int, Mapping[str, Any]]]  # by target, seed and row


def read(folder: pathlib.Path) -> Runs:
    runs: dict[str, dict[int, Any]] = {}
    for path in sorted(folder.glob("*.json")):
        target, _, seed = path.stem.rpartition("-")
        runs.setdefault(target, {})[int(seed)] = storage.read_record(path, "study", VERSION)["rows"]
    return runs


def names(runs: Runs) -> list[str]:
    return list(dict.fromkeys(name for seeds in runs.values() for rows in seeds.values() for name in rows))


def covered(runs: Runs, name: str) -> tuple[list[str], list[int]]:
    """The targets that have this row, and the seeds that all of those have."""
    seeds = {target: {seed for seed, rows in each.items() if name in rows} for target, each in runs.items()}
    targets = [target for target in runs if seeds[target]]
    return targets, sorted(set.intersection(*(seeds[target] for target in targets)))


def gain(runs: Runs, name: str) -> Difference:
    def pair(target: str, seed: int) -> Pair:
        ours, base = runs[target][seed][name], runs[target][seed][names(runs)[0]]
        gains = np.array(list(ours["right"]), int) - np.array(list(base["right"]), int)
        split = {
            "protocol": base["protocol"],
            "seed": seed,
            "data": base.get("data", {"counts": PACS.counts}),
        }
        return Pair(float(gains.mean()), scored_places(split, target, len(gains)), gains)

    targets, seeds = covered(runs, name)
    return difference([[pair(target, seed) for seed in seeds] for target in targets])


def gain_cells(runs: Runs, name: str) -> list[str]:
    """The gain and its interval, in points."""
    found = gain(runs, name)
    return [percent(found.mean, "+"), interval(found)]


def accuracies(runs: Runs) -> list[list[str]]:
    table = [["", *runs, "Mean", "Over ERM", "95% interval", "Seeds"]]
    for name in names(runs):
        targets, seeds = covered(runs, name)
        each = {target: 100 * mean(runs[target][s][name]["accuracy"] for s in seeds) for target in targets}
        cells = [f"{each[target]:.1f}" if target in each else "-" for target in runs]
        cells.append(f"{mean(each.values()):.1f}" if len(each) == len(runs) else "-")
        paired = ["", ""] if name == names(runs)[0] else gain_cells(runs, name)
        table.append([name, *cells, *paired, str(len(seeds))])
    return table


def figure(runs: Runs) -> Figure:
    rows = names(runs)[1:]
    drawn = Figure(figsize=(7, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = drawn.subplots()
    middle, low, high = 100 * np.array([gain(runs, name)[:3] for name in rows]).T
    axes.axvline(0, color="black", linewidth=0.7)
    axes.errorbar(middle, range(len(rows)), xerr=[middle - low, high - middle], fmt="o")
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="Points over ERM, with 95% intervals", ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return drawn
