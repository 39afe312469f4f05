"""A study's records as a table. Every difference is paired with the first row."""

import itertools
import pathlib
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any

import numpy as np

from dgjax.data.benchmarks import PACS
from dgjax.experiments.older import scored_places
from dgjax.experiments.report.blocks import interval, percent
from dgjax.runtime import storage
from dgjax.scoring.paired import Difference, Pair, difference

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


def baseline(runs: Runs, target: str, seed: int, name: str) -> Mapping[str, Any]:
    """The run that a row is paired with: the study's first, unless that was trained again beside it."""
    rows = runs[target][seed]
    return rows[name].get("baseline", rows[names(runs)[0]])


def _groups(base: Mapping[str, Any], target: str, seed: int) -> np.ndarray:
    """What counts once in an interval. Early records name their images only by their order."""
    if "ids" in base:
        return np.array(base.get("groups", base["ids"]).split(), np.uint64)
    split = {"protocol": base["protocol"], "seed": seed, "data": base.get("data", {"counts": PACS.counts})}
    return scored_places(split, target, len(base["right"]))


def gain(runs: Runs, name: str) -> Difference:
    def pair(target: str, seed: int) -> Pair:
        base = baseline(runs, target, seed, name)
        gains = np.array(list(runs[target][seed][name]["right"]), int) - np.array(list(base["right"]), int)
        return Pair(float(gains.mean()), _groups(base, target, seed), gains)

    targets, seeds = covered(runs, name)
    return difference([[pair(target, seed) for seed in seeds] for target in targets])


def gain_cells(runs: Runs, name: str) -> list[str]:
    """The gain and its interval, in points."""
    found = gain(runs, name)
    return [percent(found.mean, "+"), interval(found)]


def gains(runs: Runs, rows: Sequence[str] = ()) -> list[list[str]]:
    """The first row's accuracies, and the others' points over it on the targets and seeds that they have."""
    first, *others = [name for name in rows or names(runs) if name in names(runs)]
    table = [["", *runs, "Mean", "95% interval", "Source validation", "Seeds"]]
    for name in (first, *others):
        targets, seeds = covered(runs, name)
        sign = "" if name == first else "+"
        each = {target: _mean(runs, [target], seeds, name, "accuracy") for target in targets}
        cells = [percent(each.get(target), sign) for target in runs]
        cells.append(percent(mean(each.values()), sign))
        cells.append("" if name == first else interval(gain(runs, name)))
        cells.append(percent(_mean(runs, targets, seeds, name, "validation_accuracy"), sign))
        table.append([f"{name}, %" if name == first else name, *cells, str(len(seeds))])
    return table


def _mean(runs: Runs, targets: list[str], seeds: list[int], name: str, field: str) -> float:
    """The first row's own mean, or another's mean difference from it."""
    cases = list(itertools.product(targets, seeds))
    own = mean(runs[target][seed][name][field] for target, seed in cases)
    if name == names(runs)[0]:
        return own
    return own - mean(baseline(runs, target, seed, name)[field] for target, seed in cases)
