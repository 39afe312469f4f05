"""The numbers of a report: for each setup, a table of methods with their means and paired differences."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from dgjax.errors import StorageError
from dgjax.experiments import results
from dgjax.experiments.records import Outcomes
from dgjax.experiments.report import domainbed, statistics
from dgjax.experiments.report.blocks import traits, with_traits
from dgjax.experiments.report.statistics import Difference, Estimate, Pair
from dgjax.experiments.results import Run, Setup
from dgjax.experiments.selection import Cell, as_ablation, group, select, varied_settings
from dgjax.runtime import storage
from dgjax.scoring import metrics

Rows = Mapping[str, Mapping[str, Cell]]  # by name and target
CLASS_SCORES = ("balanced_accuracy", "guessing_accuracy")
TIE = 1e-9


@dataclass(frozen=True)
class Row:
    name: str
    cells: Mapping[str, Cell]  # by target, like the next two
    accuracy: Mapping[str, Estimate]
    differences: Mapping[str, Difference]
    against: str  # what the differences are taken from
    average: Estimate | None  # over the table's targets, if the row has them all
    average_difference: Difference | None
    against_another_table: bool = False

    @property
    def chosen(self) -> list[Run]:
        return [run for cell in self.cells.values() for run in cell.chosen.values()]

    @property
    def worst(self) -> str | None:
        return min(self.accuracy, key=lambda target: self.accuracy[target].mean) if self.average else None

    @property
    def new_domain(self) -> tuple[float, float] | None:
        means = [each.mean for each in self.accuracy.values()]
        images = [self.on(target, "effective_images") for target in self.accuracy]
        return metrics.new_domain_interval(means, images) if self.average and len(means) > 1 else None

    @property
    def no_better_than_guessing(self) -> list[str]:
        """Those targets. On one with a single class, guessing is perfect and says nothing."""
        levels = {target: self.on(target, "guessing_accuracy") or 1 for target in self.accuracy}
        return [t for t, level in levels.items() if level < 1 and self.accuracy[t].mean <= level + TIE]

    def on(self, target: str, field: str) -> float | None:
        return mean_of([*self.cells[target].chosen.values()], field)

    def over_targets(self, field: str) -> float | None:
        values: list[Any] = [self.on(target, field) for target in self.accuracy]
        return float(np.mean(values)) if self.average and None not in values else None


@dataclass(frozen=True)
class Table:
    setup: Setup
    rule: str
    targets: Sequence[str]
    rows: Sequence[Row]


def read_folder(path: storage.PathLike) -> list[Run]:
    """The runs of a dgjax work folder or of a DomainBed sweep."""
    folder = storage.resolve(path)
    if not storage.exists(folder) or not folder.is_dir():
        raise StorageError(f"There is no folder {folder}. Give the --workdir that training used.")
    runs = [*results.read_runs(folder), *domainbed.read_runs(folder)]
    if runs:
        return runs
    raise StorageError(
        f"{folder} holds no run that was scored on a target. Give the --workdir of a sweep or of a run with "
        "a data.target, or a DomainBed sweep folder, whose subfolders hold results.jsonl."
    )


def summarise(runs: Sequence[Run], rule: str, ablation: bool = False) -> list[Table]:
    runs = list(as_ablation(runs)) if ablation else runs
    trained = {(run.stage, run.target, run.setup.fingerprint): run for run in runs if run.path}
    outcomes = functools.lru_cache(maxsize=256)(results.outcomes)

    def pair(run: Run, erm: Run | None) -> Pair | None:
        if run.base_stage is None and run.base_accuracy is None:
            return _pair(run, erm, outcomes) if erm else None
        base = trained.get((run.base_stage, run.target, run.setup.fingerprint))
        if base:
            return _pair(run, base, outcomes)
        return None if run.base_accuracy is None else Pair((run.accuracy or 0) - run.base_accuracy)

    selected = {setup: select(own, rule) for setup, own in group(runs, lambda run: run.setup).items()}
    return [_table(setup, selected, rule, pair) for setup in sorted(selected)]


def _pair(run: Run, baseline: Run, outcomes: Callable[[Run], Outcomes | None]) -> Pair:
    """On the images that both scored."""
    ours = outcomes(run)
    theirs = outcomes(baseline)
    difference = (run.accuracy or 0) - (baseline.accuracy or 0)
    if ours is None or theirs is None:
        return Pair(difference)
    if ours.fingerprint == theirs.fingerprint and len(ours.correct) == len(theirs.correct):
        return Pair(difference, ours.groups, ours.correct.astype(np.int8) - theirs.correct)
    if ours.ids is None or theirs.ids is None:
        return Pair(difference)
    _, here, there = np.intersect1d(ours.ids, theirs.ids, return_indices=True)
    gains = ours.correct[here].astype(np.int8) - theirs.correct[there]
    return Pair(float(gains.mean()), ours.groups[here], gains) if len(gains) else Pair(difference)


def _table(setup: Setup, selected: Mapping[Setup, Rows], rule: str, pair: Callable[..., Any]) -> Table:
    targets = sorted({target for cells in selected[setup].values() for target in cells})
    rows = []
    for name, unordered in selected[setup].items():
        cells = {target: unordered[target] for target in targets if target in unordered}
        home, erm_name = _baseline(_first(cells), selected)
        erm = selected[home].get(erm_name, {})
        pairs: dict[str, dict[int, Pair]] = {target: {} for target in cells}
        for run in (run for cell in cells.values() for run in cell.chosen.values() if run.method != "erm"):
            found = pair(run, erm[run.target].chosen.get(run.seed) if run.target in erm else None)
            if found:
                pairs[run.target][run.seed] = found
        row = _row(name, cells, pairs, targets)
        if row.against == "erm":
            against = with_traits(erm_name, home, [setup])
            row = dataclasses.replace(row, against=against, against_another_table=home != setup)
        rows.append(row)
    return Table(setup, rule, targets, rows)


def _first(cells: Mapping[str, Cell]) -> Run:
    return next(iter(cells.values())).runs[0]


def _baseline(run: Run, selected: Mapping[Setup, Rows]) -> tuple[Setup, str]:
    """The table and row of the nearest ERM with the same sources and test images."""
    own = run.setup
    rows = [
        (setup, name, cells)
        for setup in sorted(selected)
        if (setup.test_images, setup.sources) == (own.test_images, own.sources)
        for name, cells in selected[setup].items()
        if _first(cells).method == "erm"
    ]

    def likeness(row: tuple[Setup, str, Mapping[str, Cell]]) -> tuple[int, ...]:
        setup, _, cells = row
        settings = {f"{name.rpartition('base.')[2]}={value}" for name, value in run.settings.items()}
        shared = traits(setup).items() & traits(own).items()
        return setup == own, len(shared), len(settings.intersection(_first(cells).variant))

    return max(rows, key=likeness)[:2] if rows else (own, "erm")


def _row(
    name: str, cells: Mapping[str, Cell], pairs: Mapping[str, Mapping[int, Pair]], targets: Sequence[str]
) -> Row:
    values = {
        t: {seed: run.accuracy or 0.0 for seed, run in cell.chosen.items()} for t, cell in cells.items()
    }
    paired_on_all = sorted(set.intersection(*(set(pairs.get(target, ())) for target in targets)))
    post_hoc = any(run.base_stage or run.base_accuracy is not None for c in cells.values() for run in c.runs)
    return Row(
        name,
        cells,
        accuracy={t: statistics.estimate([*each.values()]) for t, each in values.items() if each},
        differences={t: statistics.difference([[*each.values()]]) for t, each in pairs.items() if each},
        against=f"its {_first(cells).method.partition(':')[2] or 'erm'}" if post_hoc else "erm",
        average=_average([values.get(target, {}) for target in targets]),
        average_difference=statistics.difference(
            [[pairs[t][seed] for seed in paired_on_all] for t in targets]
        )
        if paired_on_all
        else None,
    )


def _average(targets: Sequence[Mapping[int, float]]) -> Estimate | None:
    """The mean of the targets' means. It has an error only if every target has the same seeds."""
    if not all(targets):
        return None
    if all(each.keys() == targets[0].keys() for each in targets):
        return statistics.estimate([float(np.mean([each[seed] for each in targets])) for seed in targets[0]])
    return Estimate(
        float(np.mean([np.mean([*each.values()]) for each in targets])), None, min(map(len, targets))
    )


def mean_of(runs: Sequence[Run], field: str) -> float | None:
    values = [getattr(run, field) for run in runs]
    return float(np.mean(values)) if values and None not in values else None


def as_json(tables: Sequence[Table]) -> list[dict[str, Any]]:
    """One entry for each cell that was run or planned."""
    return [_entry(table, row, target) for table in tables for row in table.rows for target in row.cells]


def _entry(table: Table, row: Row, target: str) -> dict[str, Any]:
    setup = table.setup
    cell = row.cells[target]
    chosen = list(cell.chosen.values())
    overall = _figures(row, row.average, row.average_difference) | {
        "worst_domain": row.worst,
        "new_domain": row.new_domain,
        **{field: row.over_targets(field) for field in CLASS_SCORES},
    }
    return {
        "dataset": setup.dataset,
        "algorithm": row.name,
        "target": target,
        **_figures(row, row.accuracy.get(target), row.differences.get(target)),
        **{status: len(cell.having(status)) for status in ("missing", "failed")},
        **{field: mean_of(chosen, field) for field in ("calibration_error", "seconds", *CLASS_SCORES)},
        "selection": table.rule,
        "caveats": sorted({run.caveat for run in cell.runs if run.caveat}),
        **{
            name: getattr(setup, name) for name in ("protocol", "backbone", "weights", "image_size", "resize")
        },
        "sources": list(setup.sources or (name for name in setup.domains if name != target)),
        "data": setup.fingerprint,
        "chosen": [_choice(run, cell) for run in chosen],
        "candidates": _candidates(cell, table.rule),
        "kept_out": max((run.kept_out for run in chosen), default=0),
        "over_targets": overall,
    }


def _figures(row: Row, accuracy: Estimate | None, difference: Difference | None) -> dict[str, Any]:
    figures = accuracy._asdict() if accuracy else {"mean": None, "stderr": None, "seeds": 0}
    paired = difference and difference._asdict() | {"against": row.against, "verdict": difference.verdict}
    return figures | {"difference": paired}


def _choice(run: Run, cell: Cell) -> dict[str, Any]:
    about = {"seed": run.seed, "accuracy": run.accuracy, "candidates": cell.candidates(run.seed)}
    folder = stage_folder(run)
    return about | (
        {"model": str(folder / "model"), "command": run.command} if folder else dict(run.settings)
    )


def _candidates(cell: Cell, rule: str) -> list[dict[str, Any]]:
    """With the settings in which they differ. DomainBed's are left out, since each checkpoint is one."""
    runs = [run for run in cell.runs if run.stage]
    names = varied_settings(runs)
    return [
        {
            "seed": run.seed,
            "drawn": run.drawn,
            "settings": {name: run.settings.get(name) for name in names},
            "status": run.status,
            "score": run.scores.get(rule),
            "accuracy": run.accuracy,
            "chosen": run in cell.chosen.values(),
        }
        for run in runs
    ]


def stage_folder(run: Run) -> epath.Path | None:
    """Found from where the result lies, so that a work folder can be moved."""
    if not (run.path and run.stage) or run.adapted:
        return None
    return run.path.parent.parent / "stages" / run.stage
