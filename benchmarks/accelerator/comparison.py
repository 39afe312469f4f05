"""Both papers' configs on every target, each beside its base and its controls.

Lengths follow from the time, and no accuracy steers them. In 25 minutes DISPEL's base has the paper's.
"""

import dataclasses
import os
import statistics
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, NamedTuple

from benchmarks.accelerator.papers import Setup
from benchmarks.accelerator.workers import pool
from dgjax.algorithms import ERM, Refit
from dgjax.algorithms.core.interface import setting_types
from dgjax.config.presets import frozen_dispel
from dgjax.experiments.run import run
from dgjax.training.loop import Options

TRAINING = 0.8  # of the time, if some jobs train while others compile, validate and score
VALIDATIONS = 6  # at each peak and trough of LRDG's three cycles
OPTIONS = Options(checkpoint_seconds=60)


class Budget(NamedTuple):
    share: float  # of the time that the rows before it leave
    runs: float  # for each target
    least: int  # steps, below which a run says nothing
    most: int  # the paper's
    seconds: float  # for a step on an H200, which serves where `speed` has not been measured


# By row of the speed table. LRDG's ERM costs about a third of its stage 2.
BUDGET = {
    "erm_resnet18": Budget(0.4, 1.0, 600, 12_000, 0.0075),
    "dispel": Budget(0.45, 2.0, 300, 12_000, 0.023),
    "lrdg_stage_1": Budget(0.27, 3.0, 60, 7_000, 0.02),
    "lrdg_stage_2": Budget(1.0, 2.35, 600, 178_800, 0.024),
}


def names(setup: Setup) -> list[str]:
    return [f"{paper} {target}" for paper in PAPERS for target in setup.targets()]


def lengths(setup: Setup, speed: Mapping[str, Any], seconds: float) -> dict[str, int]:
    return dict.fromkeys(BUDGET, VALIDATIONS) if setup.tiny else fitting(speed, seconds, len(setup.targets()))


def fitting(speed: Mapping[str, Any], seconds: float, targets: int) -> dict[str, int]:
    left, steps = TRAINING * seconds / targets, {}
    for row, budget in BUDGET.items():
        each = statistics.median(speed[row]["dgjax"]["fed"]) if row in speed else budget.seconds
        affordable = int(left * budget.share / (budget.runs * each))
        steps[row] = max(min(affordable, budget.most), budget.least) // VALIDATIONS * VALIDATIONS
        left -= steps[row] * budget.runs * each
    return steps


def sharing_the_device(jobs: int) -> ProcessPoolExecutor:
    share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.8)) / jobs
    return pool(
        jobs, "INFO", XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION=f"{share:.3f}"
    )


def measure(
    setup: Setup, names: list[str], jobs: int, workdir: str, steps: Mapping[str, int]
) -> Iterator[tuple[str, dict[str, Any]]]:
    with sharing_the_device(jobs) as workers:
        started = {}
        for name in names:
            paper, _, target = name.partition(" ")
            started[workers.submit(PAPERS[paper], setup, target, steps, workdir)] = name
        for finished in as_completed(started):
            yield started[finished], {"runs": finished.result()}


def dispel(setup: Setup, target: str, steps: Mapping[str, int], workdir: str) -> dict[str, Any]:
    paper, data = setup.dispel(target)
    base = dataclasses.replace(paper.base, steps=steps["erm_resnet18"])
    centred = dataclasses.replace(_shortened(paper, steps["dispel"]), base=base)
    as_on_cpu = frozen_dispel(VALIDATIONS) if setup.tiny else frozen_dispel()
    runs = {
        "erm": base,
        "dispel": centred,
        "dispel frozen": dataclasses.replace(centred, **as_on_cpu),
        "dispel plain": dataclasses.replace(centred, centre=False),
        "refit": Refit(base=base, steps=10 if setup.tiny else Refit.steps),
    }
    return {name: summary(run(each, data, workdir, OPTIONS)) for name, each in runs.items()}


def lrdg(setup: Setup, target: str, steps: Mapping[str, int], workdir: str) -> dict[str, Any]:
    paper, data = setup.lrdg(target)
    specific = _shortened(paper.specific, steps["lrdg_stage_1"])
    method = dataclasses.replace(_shortened(paper, steps["lrdg_stage_2"]), specific=specific)
    runs = {
        "lrdg": method,
        "lrdg without penalties": dataclasses.replace(method, lambda2=0, lambda3=0),
        "erm": ERM(**matched_settings(method, len(data.sources.names))),
    }
    return {name: summary(run(each, data, workdir, OPTIONS)) for name, each in runs.items()}


PAPERS = {"dispel": dispel, "lrdg": lrdg}


def matched_settings(lrdg: Any, sources: int) -> dict[str, Any]:
    """ERM averages over sources where LRDG sums. Under SGD this rate and decay make up for it exactly."""
    settings = {name: getattr(lrdg, name) for name in setting_types(ERM)}
    return settings | {"lr": lrdg.lr * sources, "weight_decay": lrdg.weight_decay / sources, "epochs": None}


def _shortened(algorithm: Any, steps: int) -> Any:
    return dataclasses.replace(algorithm, steps=steps, eval_every=steps // VALIDATIONS)


def summary(result: Mapping[str, Any]) -> dict[str, Any]:
    return {key: result[key] for key in ("stage", "accuracy", "validation_accuracy")}
