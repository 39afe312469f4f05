"""What a search or a grid tried: every candidate with its settings and scores, and whether it was in vain."""

from collections.abc import Iterator, Sequence
from typing import Any

from dgjax.experiments.report.blocks import Best, Grid, percent
from dgjax.experiments.report.summary import Row, Table
from dgjax.experiments.results import Run
from dgjax.experiments.selection import group, varied_settings

NEAR = 0.05  # in source validation accuracy
SCORES = {"source": "source validation", "leave-one-out": "mean over folds", "oracle": "oracle's score"}


def candidates(row: Row) -> list[Run]:
    """Those of a row that had a choice. DomainBed's are left out, since each checkpoint is one."""
    runs = [run for cell in row.cells.values() for run in cell.runs if run.stage and not run.adapted]
    choices = group(runs, lambda run: (run.target, run.seed))
    return runs if any(len(rivals) > 1 for rivals in choices.values()) else []


def grids(table: Table) -> Iterator[Grid]:
    for row in table.rows:
        if candidates(row):
            yield _grid(row, table.rule)


def _grid(row: Row, rule: str) -> Grid:
    """A line for each seed and candidate, since targets share their draws and seeds do not."""
    runs = candidates(row)
    names = varied_settings(runs)
    searched = any(run.drawn for run in runs)
    lines = [["candidate", *names, *row.cells]]
    in_order = sorted(runs, key=lambda run: run.seed)
    for alike in group(in_order, lambda run: (run.seed, *(str(run.settings.get(n)) for n in names))).values():
        first = alike[0]
        by_target = {run.target: run for run in alike}
        name = f"seed {first.seed}, {_origin(first)}" if searched else f"seed {first.seed}"
        settings = [_written(first.settings.get(name, "default")) for name in names]
        lines.append([name, *settings, *(_scores(by_target.get(t), row, rule) for t in row.cells)])
    caption = f"Every candidate of {row.name}: {SCORES[rule]} / accuracy on the unseen domain, %."
    return Grid(caption, lines, ["* marks the one that was chosen, by the first figure alone."])


def _origin(run: Run) -> str:
    if not run.drawn:
        return "default"
    return f"draw {run.trial}" if run.trial else "a draw"  # early records do not number them


def _written(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _scores(run: Run | None, row: Row, rule: str) -> str:
    if run is None:
        return "not run"
    if run.status != "finished":
        return run.status
    text = f"{percent(run.scores.get(rule))} / {percent(run.accuracy)}"
    return Best(f"* {text}") if run in row.chosen else text


def warnings(table: Table) -> Iterator[str]:
    """For each method whose draws mostly fall far short of the settings that the search started from."""
    for row in table.rows:
        scored = [run for run in candidates(row) if run.validation_accuracy is not None]
        searches = [
            (_validation(runs, drawn=False), _validation(runs, drawn=True))
            for runs in group(scored, lambda run: (run.target, run.seed, run.point)).values()
        ]
        searches = [(default, draws) for default, draws in searches if default and draws]
        in_vain = [(default, draws) for default, draws in searches if max(draws) < max(default) - NEAR]
        if not in_vain or 2 * len(in_vain) < len(searches):
            continue
        defaults = [score for default, _ in in_vain for score in default]
        draws = [score for _, draws in in_vain for score in draws]
        where = "" if in_vain == searches else f" in {len(in_vain)} of its {len(searches)} searches"
        yield (
            f"Warning: no draw of {row.name} comes near its default{where}. On source validation, "
            f"draws scored {_span(draws)} against {_span(defaults)}. "
            "The ranges do not suit this setup, so try a --grid around the default."
        )


def _validation(runs: Sequence[Run], drawn: bool) -> list[float]:
    return [run.validation_accuracy or 0.0 for run in runs if run.drawn == drawn]


def _span(shares: Sequence[float]) -> str:
    low = percent(min(shares))
    high = percent(max(shares))
    return f"{low}%" if low == high else f"{low} to {high}%"
