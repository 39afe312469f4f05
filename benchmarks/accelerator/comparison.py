"""Both papers' configs with shorter schedules, on every target, each beside the ERM that it is paired with.

Only lengths change, and they follow from the measured speeds and the time left. No accuracy steers them.
"""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping
from concurrent.futures import as_completed
from typing import Any

from benchmarks.accelerator.papers import Setup
from benchmarks.accelerator.workers import pool
from benchmarks.papers.variants import RULES, by_rule
from dgjax import load, load_data
from dgjax.algorithms import CORAL, ERM, Refit
from dgjax.algorithms.core.interface import setting_types
from dgjax.data import Data
from dgjax.experiments.run import run
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.training.loop import Options

TRAINING = 0.65  # of the time. The rest compiles, validates and scores.
VALIDATIONS = 6  # at each peak and trough of LRDG's three cycles
# For each row of the speed table: its share of the time, its runs for a target, and the paper's steps.
# LRDG's two controls together cost about a third of its stage 2.
BUDGET = {
    "erm_resnet18": (0.10, 1.0, 12_000),
    "dispel": (0.14, 1.0, 12_000),
    "lrdg_stage_1": (0.12, 3.0, 7_000),
    "lrdg_stage_2": (0.64, 1.35, 178_800),
}
OPTIONS = Options(checkpoint_seconds=120)


def names(setup: Setup) -> list[str]:
    """Long and short jobs mix, so that one's steps fill the device while another compiles or scores."""
    domains = load_data(setup.data).domains
    targets = domains[:1] if setup.tiny else domains
    halves = targets[: len(targets) // 2], targets[len(targets) // 2 :]
    return [f"{paper} {target}" for half in halves for paper in ("lrdg", "dispel") for target in half]


def lengths(speed: Mapping[str, Any], seconds: float, targets: int) -> dict[str, int]:
    def steps(row: str, share: float, runs: float, most: int) -> int:
        each = statistics.median(speed[row]["dgjax"]["fed"])
        affordable = TRAINING * seconds * share / (targets * runs * each)
        return max(int(min(affordable, most)) // VALIDATIONS, 1) * VALIDATIONS

    return {row: steps(row, *budget) for row, budget in BUDGET.items()}


def measure(
    setup: Setup, names: list[str], jobs: int, steps: Mapping[str, int], workdir: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    share = dict(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION=f"{0.8 / jobs:.3f}")
    with pool(jobs, "INFO", **share) as workers:
        started = {}
        for name in names:
            paper, _, target = name.partition(" ")
            started[workers.submit(PAPERS[paper], setup, target, steps, workdir)] = name
        for finished in as_completed(started):
            yield started[finished], finished.result()


def dispel(setup: Setup, target: str, steps: Mapping[str, int], workdir: str) -> dict[str, Any]:
    paper, data = setup.dispel(target)
    base = _shortened(paper.base, steps["erm_resnet18"])
    masked = dataclasses.replace(_shortened(paper, steps["dispel"]), base=base)
    refit = Refit(base=base, steps=10 if setup.tiny else Refit.steps)
    results = {each.name: run(each, data, workdir, OPTIONS) for each in (base, masked, refit)}
    return _summary(results) | {"rules": _accuracy_by_rule(load(results["dispel"]["model"]), data)}


def lrdg(setup: Setup, target: str, steps: Mapping[str, int], workdir: str) -> dict[str, Any]:
    paper, data = setup.lrdg(target)
    specific = _shortened(paper.specific, steps["lrdg_stage_1"])
    method = dataclasses.replace(_shortened(paper, steps["lrdg_stage_2"]), specific=specific)
    matched = matched_settings(method, len(data.sources.names))
    # CORAL without its penalty is ERM with batch statistics by domain, as LRDG's classifier has them.
    runs = {"lrdg": method, "erm": ERM(**matched), "erm by domain": CORAL(**matched, gamma=0)}
    return _summary({name: run(each, data, workdir, OPTIONS) for name, each in runs.items()})


PAPERS = {"dispel": dispel, "lrdg": lrdg}


def matched_settings(lrdg: Any, sources: int) -> dict[str, Any]:
    """ERM averages over sources where LRDG sums. Under SGD this rate and decay make up for it exactly."""
    settings = {name: getattr(lrdg, name) for name in setting_types(ERM)}
    return settings | {"lr": lrdg.lr * sources, "weight_decay": lrdg.weight_decay / sources}


def _shortened(algorithm: Any, steps: int) -> Any:
    return dataclasses.replace(algorithm, steps=steps, eval_every=steps // VALIDATIONS)


def _summary(results: Mapping[str, Any]) -> dict[str, Any]:
    kept = ("stage", "accuracy", "validation_accuracy")
    return {"runs": {name: {key: result[key] for key in kept} for name, result in results.items()}}


def _accuracy_by_rule(model: Model, data: Data) -> dict[str, float]:
    assert data.target is not None
    labels, predictions = passes.labels_for(model, data.target), by_rule(model, data.target)
    return {rule: float((predictions[rule] == labels).mean()) for rule in RULES}
