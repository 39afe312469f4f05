"""Reads a DomainBed sweep folder. Every checkpoint of every run is a candidate, as in DomainBed."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from dgjax import algorithms
from dgjax.data import benchmarks
from dgjax.errors import StorageError
from dgjax.experiments.results import Setup, table
from dgjax.runtime.console import log

Record = dict[str, Any]
PROTOCOL = "DomainBed's own"
NAMES = {cls: name for name, cls in algorithms.CLASSES.items()}
MNIST = {"ColoredMNIST": ("+90%", "+80%", "-90%"), "RotatedMNIST": ("0", "15", "30", "45", "60", "75")}
UNFINISHED = "has runs with no `done` file, which count here as they do in DomainBed"


def read_runs(folder: epath.Path) -> pd.DataFrame:
    """Ties go to the highest hyper-parameter seed and then the earliest step, so that is their order."""
    trials: dict[tuple[Setup, str, int, int], list[Record]] = defaultdict(list)
    for path in sorted(folder.glob("*/results.jsonl")):
        done = (path.parent / "done").exists()
        try:
            records = list(_records(path))
            if records:
                args = records[0]["args"]
                key = (
                    _setup(records[0]),
                    args["algorithm"],
                    int(args["trial_seed"]),
                    int(args["hparams_seed"]),
                )
                trials[key] += [_checkpoint(record) | {"done": done} for record in records]
        except (KeyError, TypeError, IndexError, ValueError, OSError) as error:
            raise StorageError(
                f"{path} is not a DomainBed results file ({type(error).__name__}: {error}). Move it away."
            ) from error
    in_order = sorted(trials, key=lambda key: -key[3])
    return table(run for key in in_order for run in _candidates(*key, trials[key]))


def _records(path: epath.Path) -> Iterator[Record]:
    *lines, last = path.read_text().split("\n")
    yield from (json.loads(line) for line in lines if line.strip())
    try:
        if last.strip():
            yield json.loads(last)
    except json.JSONDecodeError:
        log.warning("%s ends in half a line, which is left out.", path)


def _environments(record: Record) -> range:
    return range(next(i for i in itertools.count() if f"env{i}_out_acc" not in record))


def _checkpoint(record: Record) -> Record:
    every = _environments(record)
    parts = {part: [float(record[f"env{i}_{part}_acc"]) for i in every] for part in ("in", "out")}
    held_out = frozenset(every[i] for i in record["args"]["test_envs"])
    return parts | {"step": int(record["step"]), "held_out": held_out, "step_time": record.get("step_time")}


def _setup(record: Record) -> Setup:
    args = record["args"]
    count = len(_environments(record))
    benchmark = benchmarks.named(args["dataset"])
    domains = tuple(sorted(benchmark.counts)) if benchmark else MNIST.get(args["dataset"], ())
    changes = []
    if args.get("holdout_fraction", 0.2) != 0.2:
        changes.append(f"holdout {args['holdout_fraction']}")
    if args.get("uda_holdout_fraction"):
        changes.append(f"UDA holdout {args['uda_holdout_fraction']}")
    return Setup(
        benchmark.name if benchmark else args["dataset"],
        PROTOCOL + (f" ({', '.join(changes)})" if changes else ""),
        "" if args["dataset"] in MNIST else _backbone(record.get("hparams") or {}),
        domains=domains if len(domains) == count else tuple(f"env{i}" for i in range(count)),
    )


def _backbone(hparams: Mapping[str, Any]) -> str:
    switched_on = [name for name in ("vit", "resnet50_augmix", "resnet18") if hparams.get(name)]
    return switched_on[0] if switched_on else "resnet50" if "resnet18" in hparams else ""


def _candidates(
    setup: Setup, title: str, seed: int, trial: int, records: Sequence[Record]
) -> Iterator[Record]:
    method = NAMES.get(title, title)
    shared = {"setup": setup, "method": method, "titles": {method: title}, "seed": seed}
    at = {(record["held_out"], record["step"]): record for record in records}
    for target, name in enumerate(setup.domains):
        own = sorted((r for r in records if r["held_out"] == {target}), key=lambda record: record["step"])
        sources = [i for i in range(len(setup.domains)) if i != target]
        times = [record["step_time"] for record in own if record["step_time"] is not None]
        seconds = statistics.fmean(times) * (own[-1]["step"] + 1) if times else None
        for record in own:
            pairs = {i: at.get((frozenset((target, i)), record["step"])) for i in sources}
            folds = [pair["in"][i] for i, pair in pairs.items() if pair]
            yield shared | {
                "target": name,
                "accuracy": record["in"][target],
                "validation_accuracy": _mean([record["out"][i] for i in sources]),
                "folds_accuracy": _mean(folds) if len(folds) == len(sources) else None,
                "oracle_accuracy": record["out"][target] if record is own[-1] else None,
                "settings": {"hparams_seed": trial, "step": record["step"]},
                "seconds": seconds,
                "caveat": None if record["done"] else UNFINISHED,
            }


def _mean(values: Sequence[float]) -> float | None:
    """NumPy's sum rounds as DomainBed's does, and so ties where that ties."""
    return float(np.add.reduce(values)) / len(values) if values else None
