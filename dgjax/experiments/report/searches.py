"""What a search or a grid tried: every candidate with its settings and scores."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dgjax.experiments.report.blocks import Bold, Grid, percent
from dgjax.experiments.report.selection import RULES, varied_settings
from dgjax.experiments.report.summary import Report

NEAR = 0.05  # in source validation accuracy
CHOSEN = "* marks the one that was chosen, by the first figure alone."
STOPPED = "Halving stopped some draws at the step shown, by their source validation there."


def candidates(report: Report) -> Iterator[tuple[str, pd.DataFrame]]:
    """The title and runs of each row that had a choice. DomainBed's checkpoints are too many to list."""
    titles = report.rows.set_index("row").title
    runs = report.runs[report.runs.stage.notna() & ~report.runs.adapted.astype(bool)]
    for row, own in runs.groupby("row"):
        if own.duplicated(["target", "seed"]).any():
            yield titles[row], own


def grids(report: Report) -> Iterator[Grid]:
    """A line for each seed and candidate, since targets share their draws and seeds do not."""
    for title, runs in candidates(report):
        names = varied_settings(runs)
        targets = sorted(set(runs.target))
        cells: dict[tuple[str, ...], dict[str, str]] = {}
        labels = {}
        searched = runs.draw.any()
        for run in runs.sort_values("seed", kind="stable").itertuples():
            settings = [run.settings.get(name, "default") for name in names]
            key = (run.seed, *map(str, settings))
            origin = {0: ", default", -1: ", a draw"}.get(run.draw, f", draw {run.draw}")
            labels[key] = [f"seed {run.seed}{origin if searched else ''}", *map(_written, settings)]
            cells.setdefault(key, {})[run.target] = _scores(run)
        lines = [[*labels[key], *(own.get(t, "not run") for t in targets)] for key, own in cells.items()]
        caption = (
            f"Every candidate of {title}: {RULES[report.rule].score} / accuracy on the unseen domain, %."
        )
        notes = [CHOSEN, STOPPED] if (runs.status == "stopped").any() else [CHOSEN]
        yield Grid(caption, [["candidate", *names, *targets], *lines], notes)


def _written(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _scores(run: Any) -> str:
    if run.status == "stopped":
        return f"stopped {run.reason}"
    if run.status != "finished":
        return run.status
    text = f"{percent(run.score)} / {percent(run.accuracy)}"
    return Bold(f"* {text}") if run.chosen else text


def warnings(report: Report) -> Iterator[str]:
    """For each method whose draws mostly fall far short of the settings that the search started from."""
    search = ["target", "seed", "search"]
    for title, runs in candidates(report):
        defaults = runs[runs.draw == 0].groupby(search).validation_accuracy.max().rename("default")
        draws = runs[runs.draw != 0].groupby(search).validation_accuracy.agg(["min", "max"])
        searches = draws.join(defaults).dropna()
        poor = searches[searches["max"] < searches.default - NEAR]
        if len(poor) and 2 * len(poor) >= len(searches):
            where = "" if len(poor) == len(searches) else f" in {len(poor)} of its {len(searches)} searches"
            yield (
                f"Warning: no draw of {title} comes near its default{where}. On source validation, "
                f"draws scored {_span(poor[['min', 'max']])} against {_span(poor[['default']])}. "
                "The ranges do not suit this setup, so try a --grid around the default."
            )


def _span(scores: pd.DataFrame) -> str:
    ends = percent(scores.min(axis=None)), percent(scores.max(axis=None))
    return " to ".join(dict.fromkeys(ends)) + "%"
