"""A work folder as one table, with a row for each run on each target. Nothing here needs JAX."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from dgjax.data import benchmarks
from dgjax.experiments import records
from dgjax.experiments.records import FOLDS, RESULTS, SWEEPS, Result
from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.runtime.settings import flat

UNKNOWN_SOURCES = "is built on a model whose sources are unknown, which may have seen the target"
# Every row has a `setup`, `method`, `target` and `seed`. These are the other columns, with their defaults.
ON_THE_TARGET = (
    "accuracy",
    "balanced_accuracy",
    "guessing_accuracy",
    "calibration_error",
    "effective_images",
)
FOR_SELECTION = ("validation_accuracy", "folds_accuracy", "oracle_accuracy")
NUMBERS = dict.fromkeys([*ON_THE_TARGET, *FOR_SELECTION, "base_accuracy", "seconds"], np.nan)
OTHERS: dict[str, Any] = {
    "status": "finished",  # or missing, failed, or stopped by halving
    "reason": None,  # why it failed, or where it was stopped
    "titles": {},  # of the method and its bases, by name
    "settings": {},  # by dotted name
    "code": "",  # a hash of the user's own algorithms in it
    "search": "",  # names its settings or, in a random search, those that the search started from
    "draw": 0,  # its number in a random search, or -1 if that is not known
    "stage": None,
    "base_stage": None,
    "adapted": False,  # to the target, by a sweep, which keeps no such model
    "caveat": None,
    "kept_out": 0,  # target images that share a patient or a picture with the sources, and are not scored
    "test_images": None,  # a hash of those that were scored
    "command": None,
    "path": None,  # of its result
}


@dataclasses.dataclass(frozen=True, order=True)
class Setup:
    """What runs must share to stand in one table of a report."""

    dataset: str
    protocol: str
    backbone: str
    weights: str = ""
    image_size: int = 0
    resize: str = ""
    sources: tuple[str, ...] = ()  # empty when they are all the domains but the target
    fingerprint: str = ""
    domains: tuple[str, ...] = ()
    differs_from_published: bool = False
    network: str = ""  # a hash of the weights' file, or of the code of a user's backbone
    other_names: tuple[str, ...] = ()  # that some of its runs had for the same data or weights

    @property
    def split(self) -> str:
        """Runs that share it, a target and a seed are scored on the same images."""
        return f"{self.fingerprint or self.dataset} {self.protocol}"


def table(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    columns = ["setup", "method", "target", "seed", *NUMBERS, *OTHERS]
    runs = pd.DataFrame([NUMBERS | OTHERS | dict(row) for row in rows], columns=columns, dtype=object)
    return runs.astype(dict.fromkeys(NUMBERS, float) | {"seed": int, "draw": int, "kept_out": int})


def read_runs(workdir: epath.Path, only: Collection[str] | None = None) -> pd.DataFrame:
    """Every finished or planned run, in the order that wins ties. `only` names the results to keep."""
    plans = planned(workdir)
    finished = {f"{RESULTS}/{path.name}" for path in _files(workdir / RESULTS)}
    folds = _fold_accuracies(workdir)
    rows = []
    for name in dict.fromkeys([*plans, *sorted(finished)]) if only is None else only:
        found = []
        if name in finished:
            with unless_damaged(workdir / name):
                found = _finished(workdir / name, plans.get(name, {}), folds)
        if name in plans and not found:
            with unless_damaged(workdir / SWEEPS):
                found = _unfinished(workdir, plans[name])
        rows += found
    runs = table(rows)
    runs["setup"] = runs.setup.map(_under_one_name(set(runs.setup)))
    # One stage may be scored on a target both alone and beside another.
    finished_first = runs.sort_values("status", key=lambda status: status != "finished", kind="stable")
    return finished_first.drop_duplicates(["setup", "stage", "target"]).sort_index()


def planned(workdir: epath.Path) -> dict[str, Result]:
    """The runs of every sweep, by the names of their results."""
    plans: dict[str, Result] = {}
    for path in _files(workdir / SWEEPS):
        with unless_damaged(path):
            plans |= {run["result"]: run for run in records.read_plan(path)}
    return plans


@contextlib.contextmanager
def unless_damaged(path: epath.Path) -> Iterator[None]:
    """One damaged record must not hide all the others."""
    try:
        yield
    except storage.Damaged:
        log.warning("%s is damaged, and is left out. Run its command again.", path)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        log.warning("%s is damaged (%r), and is left out. Delete it, and run its command again.", path, error)


def _files(folder: epath.Path) -> list[epath.Path]:
    return sorted(folder.glob("*.json")) if folder.is_dir() else []


def _under_one_name(setups: Collection[Setup]) -> dict[Setup, Setup]:
    """Merges the setups whose data or weights differ only in what they were called."""

    def nameless(setup: Setup) -> Setup:
        return dataclasses.replace(setup, dataset="", weights="" if setup.network else setup.weights)

    merged = {}
    for setup in setups:
        first, *others = sorted(each for each in setups if nameless(each) == nameless(setup))
        names = {name for each in others for name in (each.dataset, each.weights)}
        other_names = tuple(sorted(names - {first.dataset, first.weights}))
        merged[setup] = dataclasses.replace(first, other_names=other_names)
    return merged


def _fold_accuracies(workdir: epath.Path) -> dict[str, float]:
    accuracies = {}
    for path in _files(workdir / FOLDS):
        with unless_damaged(path):
            fold = records.read_result(path)
            accuracies[_fold_name(fold, fold["target"])] = fold["accuracy"]
    return accuracies


def _fold_name(result: Result, held_out: str) -> str:
    """The same for a run, and for its fold that holds out this source."""
    contents = dict(result["contents"])
    if "adapted" in result:
        contents["settings"] = contents["settings"]["base"]
    data = [_fingerprint(result["data"]), *(result[name] for name in ("protocol", "image_size", "resize"))]
    sources = sorted(set(result["sources"]) - {held_out})
    return storage.digest([contents, data, result["seed"], sources, held_out])


def _finished(path: epath.Path, plan: Result, folds: Mapping[str, float]) -> list[dict[str, Any]]:
    result = records.read_result(path)
    caveats = [f"uses the target: {result['uses_target']}"] if result["uses_target"] else []
    if result.get("unknown_sources"):
        caveats.append(UNKNOWN_SOURCES)
    shared = {
        "validation_accuracy": result["validation_accuracy"],
        "base_stage": result.get("base_stage"),
        "base_accuracy": result.get("base_accuracy") if len(result["targets"]) == 1 else None,
        "seconds": sum(result["stage_seconds"].values()),
        "caveat": " and ".join(caveats) or None,
        "path": path,
    }
    if folds:
        held_out = [folds.get(_fold_name(result, source), np.nan) for source in result["sources"]]
        shared["folds_accuracy"] = np.mean(held_out)
    rows = []
    for target, scores in result["targets"].items():
        row = _row(result, plan, target) | shared | {name: scores.get(name) for name in ON_THE_TARGET}
        row["oracle_accuracy"] = float(scores.get("holdout_accuracy", scores["accuracy"]))
        rows.append(row | {"kept_out": scores.get("kept_out", 0), "test_images": scores.get("fingerprint")})
    return rows


def _unfinished(workdir: epath.Path, plan: Result) -> list[dict[str, Any]]:
    if plan.get("stopped"):
        status = {"status": "stopped", "reason": plan["stopped"]}
    elif error := records.failure_of(workdir, plan["result"]):
        status = {"status": "failed", "reason": error}
    else:
        status = {"status": "missing"}
    return [_row(plan, plan, target) | status for target in plan["targets"]]


def _row(record: Result, plan: Result, target: str) -> dict[str, Any]:
    """What is known of a run before it has finished."""
    return {
        "setup": _setup(record, target),
        "method": records.method_name(record["settings"]),
        "target": target,
        "seed": int(record["seed"]),
        "titles": record["titles"],
        "settings": flat(record["settings"]) | flat(record["contents"]["settings"]),
        "code": record["contents"].get("code", ""),
        "search": plan.get("search") or records.search_name(record["contents"]["settings"]),
        "draw": plan.get("trial", 0),
        "stage": record["stage"],
        "adapted": "adapted" in record,
        "command": plan.get("command") or record["command"],
    }


def _weights(settings: Result) -> str:
    base = settings.get("base")
    return _weights(base) if isinstance(base, dict) else settings.get("weights", "")


def _setup(record: Result, target: str) -> Setup:
    data = record["data"]
    weights = _weights(record["settings"])
    content = _weights(record["contents"]["settings"])
    file = content.removeprefix("sha256:") if content != weights else ""
    partial = _is_partial_benchmark(tuple(data["counts"].items()), data.get("classes"))
    every_other = {*record["sources"], target} == set(data["counts"])
    return Setup(
        **{name: record[name] for name in ("dataset", "protocol", "backbone", "image_size")},
        resize=record["resize"].removesuffix(":whole"),  # every new model decodes so
        weights=weights,
        sources=() if every_other else tuple(record["sources"]),
        fingerprint=_fingerprint(data),
        domains=tuple(data["counts"]),
        differs_from_published=bool(data["differs_from_published"]) or partial,
        network=record["contents"].get("backbone", "") + file,
    )


def _fingerprint(data: Result) -> str:
    """Of the images, and of whatever else decides how they are split."""
    splitting = [data[name] for name in ("groups", "test_images") if data.get(name)]
    return storage.digest([data["fingerprint"], *splitting]) if splitting else data["fingerprint"]


@functools.cache
def _is_partial_benchmark(counts: tuple[tuple[str, int], ...], classes: int | None) -> bool:
    """Data that was given by its path has not been compared with the benchmark whose domains it has."""
    benchmark = benchmarks.recognise(dict(counts))
    if benchmark is None:
        return False
    renamed = {benchmark.domain(name) or name: images for name, images in counts}
    return bool(benchmarks.differences(benchmark, renamed, classes or benchmark.class_count))
