"""The page's confusion table, and its charts of calibration and of error against coverage."""

import collections
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dgjax.analysis import drawing, mistakes
from dgjax.inference.comparison import Compared
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions

MOST_BINS = 8
IMAGES_PER_BIN = 15
MOST_POINTS = 400


class Confusion(NamedTuple):
    columns: list[str]  # the answers
    rows: dict[str, list[int]]  # by label, a count for each column, and last for all other answers
    cut: str  # says so, if some classes are left out
    commonest: tuple[str, str, int] | None  # the label, answer and count of the commonest mistake


def confusion(table: Predictions) -> Confusion:
    counts = collections.Counter(zip(table.labels.tolist(), table.predicted.tolist(), strict=True))
    sizes = collections.Counter(table.labels.tolist())
    columns, cut = mistakes.troubled(counts, {name for pair in counts for name in pair})
    rows = {label: [counts[label, answer] for answer in columns] for label in columns if sizes[label]}
    for label, cells in rows.items():
        cells.append(sizes[label] - sum(cells))
    wrong = ((label, answer, count) for (label, answer), count in counts.most_common() if label != answer)
    return Confusion(columns, rows, cut, next(wrong, None))


def calibration(compared: Compared) -> Figure:
    """Accuracy against confidence, in bins of about equal size, each with its interval."""
    figure, axes = _axes("stated probability", "share that is right")
    axes.plot([0, 1], [0, 1], color=drawing.GREY, ls="--")
    lines = []
    for evaluation in compared.values():
        table = evaluation.table
        count = np.clip(len(table) // IMAGES_PER_BIN, 1, MOST_BINS)
        bins = np.digitize(table.confidence, np.quantile(table.confidence, np.arange(1, count) / count))
        members = [bins == each for each in np.unique(bins)]
        stated = [table.confidence[own].mean() for own in members]
        right, low, high = np.array(
            [metrics.share(table.correct[own], table.groups[own])[:3] for own in members]
        ).T
        margins = [right - low, high - right]
        lines.append(axes.errorbar(stated, right, margins, marker="o", ms=4, elinewidth=0.7, clip_on=False))
    axes.set_ylim(0, 1)
    _legend(axes, lines, compared)
    return figure


def coverage(compared: Compared) -> Figure:
    """A dot marks where a model that can abstain does."""
    figure, axes = _axes("share answered, surest first", "wrong, of those answered")
    lines = []
    for evaluation in compared.values():
        table = evaluation.table
        _, counts, wrong = metrics.error_by_coverage(table.confidence, table.correct)
        answered = counts / len(table)
        errors = wrong / counts
        kept = np.linspace(len(answered) - 1, 0, min(len(answered), MOST_POINTS)).round().astype(int)
        (line,) = axes.plot(answered[kept], errors[kept], marker="|", markevery=[0], clip_on=False)
        lines.append(line)
        scores = evaluation.scores
        if scores.get("answered_error") is not None:
            axes.plot(
                scores["coverage"], scores["answered_error"], "o", color=line.get_color(), clip_on=False
            )
    axes.set_ylim(0, np.clip(axes.get_ylim()[1], 0.1, 1))
    _legend(axes, lines, compared)
    return figure


def _axes(across: str, up: str) -> tuple[Figure, Any]:
    figure = Figure((4.4, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel=up, xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid()
    return figure, axes


def _legend(axes: Any, lines: list[Any], compared: Compared) -> None:
    if len(compared) > 1:
        axes.legend(lines, [drawing.short(name, 30) for name in compared], loc="upper left")
