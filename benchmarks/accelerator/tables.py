"""A record's parts as tables, each a header and rows of text."""

import pathlib
from collections.abc import Callable, Mapping
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.accelerator import agreement, speed
from dgjax.experiments.records import RESULTS, read_predictions, read_result
from dgjax.experiments.report.blocks import interval
from dgjax.runtime import storage
from dgjax.scoring.paired import Pair, difference

Table = list[list[str]]
Part = Mapping[str, Any]
ERRORS = ("logits", "float32 loss", "float32 update", "bfloat16 loss", "bfloat16 update")
CONTRASTS = {
    "dispel": [(method, "erm") for method in ("dispel", "dispel frozen", "dispel plain", "refit")],
    "lrdg": [("lrdg", "erm"), ("lrdg", "lrdg without penalties"), ("lrdg", "erm by domain")],
}


def of(record: Mapping[str, Any], folder: storage.PathLike) -> dict[str, Table]:
    """The tables of what has been measured so far. `folder` holds the results that the record names."""
    makers: dict[str, Callable[[Part], Table]] = {"agreement": errors, "speed": speeds, "memory": sizes}
    tables = {part: make(record[part]) for part, make in makers.items() if record.get(part)}
    for paper in CONTRASTS:
        named = [(name.partition(" "), job) for name, job in sorted(record.get("comparison", {}).items())]
        if jobs := {target: job for (kind, _, target), job in named if kind == paper}:
            tables[paper] = accuracies(jobs, CONTRASTS[paper], pathlib.Path(folder))
    return tables


def errors(cases: Part) -> Table:
    table = [["Relative error of", "Median", "Largest", "In", "Limit", "Over the limit"]]
    for kind in ERRORS:
        known = {name: case[kind] for name, case in sorted(cases.items()) if kind in case}
        if found := {name: np.inf if error is None else error for name, error in known.items()}:
            worst = max(found, key=found.__getitem__)
            limit = agreement.LIMITS.get(kind)
            over = ", ".join(name for name, error in found.items() if limit and error > limit)
            figures = f"{median(found.values()):.1e}", f"{found[worst]:.1e}"
            table.append([kind, *figures, worst, f"{limit:.0e}" if limit else "-", over or "none"])
    failed = [name for name, case in cases.items() if "error" in case]
    return [*table, ["failed to run", "", "", ", ".join(failed), "", ""]] if failed else table


def speeds(rows: Part) -> Table:
    """Pairs are dgjax's figure and then PyTorch's. Waiting is the share of a step that feeding adds."""
    table = [["Work", "Batch", "Images/s from files", "Ratio", "On one batch", "Ratio", "Waiting", "Peak GB"]]
    for name in (name for name in speed.ROWS if name in rows):
        images = rows[name]["images"]
        sides = [rows[name][s] for s in ("dgjax", "torch") if s in rows[name]]
        fed, resident = ([median(side[kind]) for side in sides] for kind in ("fed", "resident"))
        cells = [name, str(images)]
        for seconds in (fed, resident):
            cells.append(" / ".join(f"{images / each:,.0f}" for each in seconds))
            cells.append(f"{seconds[1] / seconds[0]:.2f}" if len(sides) > 1 else "-")
        cells.append(" / ".join(f"{max(1 - r / f, 0):.0%}" for r, f in zip(resident, fed, strict=True)))
        table.append([*cells, " / ".join(_gigabytes(side["peak_bytes"]) for side in sides)])
    return table


def sizes(stages: Part) -> Table:
    every = ("bfloat16", "float32", "bfloat16 with remat", "float32 with remat")
    kinds = [kind for kind in every if any(kind in stage for stage in stages.values())]
    rows = (
        [name.removesuffix(" parent"), stage["algorithm"], *(_gigabytes(stage.get(kind)) for kind in kinds)]
        for name, stage in stages.items()
    )
    return [["Config", "Stage", *(f"GB, {kind}" for kind in kinds)], *sorted(rows)]


def accuracies(jobs: Part, contrasts: list[tuple[str, str]], folder: pathlib.Path) -> Table:
    """In percent. With one seed, an interval allows for the test images alone."""
    table = [["", *jobs, "Mean", "95% interval", "Source validation"]]
    methods = next(iter(jobs.values()))["runs"]
    for method in methods:
        runs = [job["runs"][method] for job in jobs.values()]
        validation = mean(run["validation_accuracy"] for run in runs)
        table.append(
            [method, *_with_mean([run["accuracy"] for run in runs], ".1f"), "", f"{100 * validation:.1f}"]
        )
    for method, baseline in (pair for pair in contrasts if set(pair) <= set(methods)):
        pairs = [_pair(job["runs"][method], job["runs"][baseline], folder) for job in jobs.values()]
        gains = _with_mean([pair.difference for pair in pairs], "+.1f")
        overall = difference([[pair] for pair in pairs])
        table.append([f"{method} − {baseline}", *gains, interval(overall), ""])
    return table


def _pair(run: Part, baseline: Part, folder: pathlib.Path) -> Pair:
    def right(stage: str) -> np.ndarray:
        (file,) = storage.resolve(folder / RESULTS).glob(f"{stage}-*.json")
        table = read_predictions(file, read_result(file)["target"])
        return (table["label"].to_numpy() == table["predicted"].to_numpy()).astype(int)

    gains = right(run["stage"]) - right(baseline["stage"])
    return Pair(float(gains.mean()), np.arange(len(gains)), gains)


def _with_mean(fractions: list[float], style: str) -> list[str]:
    return [format(100 * each, style) for each in (*fractions, mean(fractions))]


def _gigabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e9:.1f}"
