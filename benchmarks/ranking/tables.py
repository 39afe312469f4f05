"""The records of `benchmarks.ranking` as tables. Every difference is paired with ERM."""

import itertools
import pathlib
from collections.abc import Collection
from statistics import fmean, median
from typing import Any

from benchmarks.papers.tables import Runs, baseline, covered, gain, gain_cells, names
from dgjax import algorithms
from dgjax.runtime import storage

VERSION = 1
RECORDS = pathlib.Path(__file__).parent.parent / "results" / "ranking"
CONTROLS: dict[str, tuple[str, dict[str, Any]]] = {
    # For the methods that average weights.
    "erm_constant_rate": ("erm", {"algorithm.schedule": "constant"}),
    # What batch statistics from one source at a time would cost. It is CORAL without its penalty.
    "erm_by_domain": ("coral", {"algorithm.gamma": 0, "algorithm.domain_statistics": True}),
    # A U-Net in front of the classifier, with nothing asked of it but to help classify.
    "lrdg_no_penalties": ("lrdg", {"algorithm.lambda2": 0, "algorithm.lambda3": 0}),
}
METHODS = [name for name in algorithms.CLASSES if name not in ("recipe", "zero_shot")] + list(CONTROLS)
BUILT_ON = {"dispel": "erm", "global_mask": "erm", "refit": "erm", "eoa": "sma"}


def read(folder: pathlib.Path) -> Runs:
    """One data set's runs, with ERM first. A run counts once its ERM is there."""
    runs: dict[str, dict[int, Any]] = {}
    for method in METHODS:
        for path in sorted(folder.glob(f"{method}/*.json")):
            if (folder / "erm" / path.name).exists():
                target, _, seed = path.stem.rpartition("-")
                rows = runs.setdefault(target, {}).setdefault(int(seed), {})
                rows[method] = storage.read_record(path, "ranking", VERSION)
    return runs


def with_seeds(runs: Runs, seeds: Collection[int]) -> Runs:
    """Only these seeds, and only the methods that have them all, so that every row has the same ERM."""
    kept = [name for name in names(runs) if set(seeds) <= set(covered(runs, name)[1])]
    return {
        target: {
            seed: {name: record for name, record in rows.items() if name in kept}
            for seed, rows in each.items()
            if seed in seeds
        }
        for target, each in runs.items()
    }


def mean(runs: Runs, name: str, field: str) -> float:
    """Over the targets and seeds that `name` has run on."""
    targets, seeds = covered(runs, name)
    return fmean(runs[target][seed][name][field] for target in targets for seed in seeds)


def gains_by_seed(runs: Runs, name: str) -> list[float]:
    targets, seeds = covered(runs, name)
    return [gain({target: {seed: runs[target][seed]} for target in targets}, name).mean for seed in seeds]


def ranked(runs: Runs) -> list[str]:
    return sorted(names(runs), key=lambda name: -gain(runs, name).mean)


def ranking(runs: Runs) -> list[list[str]]:
    table = [["Method", "Accuracy, %", "Over ERM", "95% interval", "Balanced, %", "Source validation, %"]]
    table[0] += ["Cost, ERM = 1", "Targets × seeds"]
    for name in ranked(runs):
        paired = ["", ""] if name == "erm" else gain_cells(runs, name)
        fields = ("accuracy", "balanced_accuracy", "validation_accuracy")
        accuracy, *others = (f"{100 * mean(runs, name, field):.1f}" for field in fields)
        cost = f"{'+' if name in BUILT_ON else ''}{_cost(runs, name):.1f}"
        counts = " × ".join(str(len(each)) for each in covered(runs, name))
        table.append([f"`{name}`", accuracy, *paired, *others, cost, counts])
    return table


def repeated(runs: Runs) -> list[list[str]]:
    """For methods that have all of ERM's seeds: the mean gain, and what each seed alone would have said."""
    _, seeds = covered(runs, "erm")
    table = [["Method", "Accuracy, %", "Over ERM", "95% interval", *(f"Seed {seed}" for seed in seeds)]]
    for name, row in zip(ranked(runs), ranking(runs)[1:], strict=True):
        each = ["" if name == "erm" else f"{100 * value:+.1f}" for value in gains_by_seed(runs, name)]
        table.append([*row[:4], *each])
    return table


def _cost(runs: Runs, name: str) -> float:
    """The median of its runs' ratios to their own ERM, since machines differ in speed."""
    return median(
        runs[target][seed][name]["seconds"] / baseline(runs, target, seed, name)["seconds"]
        for target, seed in itertools.product(*covered(runs, name))
    )
