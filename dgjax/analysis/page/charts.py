"""The pages' confusion table and charts."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.metrics import precision_recall_curve, roc_curve

from dgjax.analysis import drawing, mistakes
from dgjax.inference.comparison import Compared
from dgjax.inference.evaluation import Evaluation
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions

MOST_BINS = 8
IMAGES_PER_BIN = 15
MOST_POINTS = 400
MOST_CURVES = 10
MOST_NAMED = 26  # batches along an axis
LEAST_P = 1e-8
RED = "#b2182b"
SHARES = {"confidence": "confidence", "unfamiliar": "unfamiliar", "abstain": "abstained"}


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
        kept = _thinned(len(answered))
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


def curves(evaluation: Evaluation) -> tuple[Figure, Figure]:
    """ROC and precision against recall, for the positive class or else for those with the lowest AUROC."""
    table = evaluation.table
    scores = {name: own for name, own in evaluation.scores["classes"].items() if "auroc" in own}
    names = sorted(sorted(scores, key=lambda name: scores[name]["auroc"]["value"])[:MOST_CURVES])
    names = [name for name in names if name == evaluation.scores.get("positive", name)]
    roc, left = _axes("share of other images taken for the class", "recall")
    precision_recall, right = _axes("recall", "precision")
    left.plot([0, 1], [0, 1], color=drawing.GREY, ls="--")
    lines = []
    for name, colour in drawing.colours(names).items():
        false_rate, recall, _ = roc_curve(table.labels == name, table.log_odds(name))
        kept = _thinned(len(recall))
        lines += left.plot(false_rate[kept], recall[kept], color=colour, lw=1.2, clip_on=False)
        precision, recall, _ = precision_recall_curve(table.labels == name, table.log_odds(name))
        kept = _thinned(len(recall) - 1)  # the last point is where nothing is taken for the class
        right.plot(recall[kept], precision[kept], color=colour, lw=1.2, clip_on=False, drawstyle="steps-pre")
        now = {key: score["value"] for key, score in scores[name].items()}
        left.plot(1 - now["specificity"], now["recall"], "o", color=colour, clip_on=False)
        right.plot(now["recall"], now.get("precision", np.nan), "o", color=colour, clip_on=False)
    left.legend(lines, map(drawing.short, names), loc="lower right", fontsize=8)
    left.set_ylim(0, 1)
    right.set_ylim(0, 1)
    return roc, precision_recall


def batches(rows: Sequence[dict[str, Any]], names: Sequence[str]) -> Figure:
    """Panels for the tests, for each share that the model can judge, and for the mix."""
    shown = [key for key in SHARES if key in rows[0]]
    figure = Figure((9, len(shown) + 4.2), layout="constrained")
    tests, *panels = figure.subplots(len(shown) + 2, sharex=True, height_ratios=[1.6, *[1] * len(shown), 1.6])
    _p_values(tests, rows)
    for axes, key in zip(panels, shown, strict=False):
        axes.plot([row[key] for row in rows], "o-", ms=4, color="black", lw=1, clip_on=False)
        axes.set_ylabel(SHARES[key])
    usual = np.array([row["usual_confidence"] for row in rows], float)
    panels[0].stairs(usual, np.arange(len(rows) + 1) - 0.5, baseline=None, color="grey", ls="--")
    _mix(panels[-1], rows)
    for axes in panels:
        axes.set(xlim=(-0.5, len(rows) - 0.5), ylim=(0, 1), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, place in itertools.product(
        [tests, *panels[:-1]], np.flatnonzero([row["drift"] for row in rows])
    ):
        axes.axvspan(place - 0.5, place + 0.5, color=RED, alpha=0.12, lw=0)
    step = len(rows) // MOST_NAMED + 1
    labels = map(drawing.short, names[::step])
    panels[-1].set_xticks(range(0, len(rows), step), labels, rotation=35, ha="right", rotation_mode="anchor")
    return figure


def _p_values(axes: Any, rows: Sequence[dict[str, Any]]) -> None:
    for test in dict.fromkeys(test for row in rows for test in row["p_values"]):
        values = [row["p_values"].get(test, np.nan) for row in rows]
        axes.plot(np.maximum(values, LEAST_P), "o-", ms=4, lw=1, label=test, clip_on=False)
    axes.set(yscale="log", ylim=(1, LEAST_P), ylabel="p-value")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def _mix(axes: Any, rows: Sequence[dict[str, Any]]) -> None:
    """The commonest classes, stacked. The others are the gap above them."""
    mixes = {name: np.array([row["mix"][name] for row in rows]) for name in rows[0]["mix"]}
    names = sorted(sorted(mixes, key=lambda name: -mixes[name].sum())[:MOST_CURVES])
    bottom = np.zeros(len(rows))
    bars = []
    for name, colour in drawing.colours(names).items():
        bars.append(axes.bar(range(len(rows)), mixes[name], 0.7, bottom, color=colour))
        bottom += mixes[name]
    axes.set_ylabel("mix of answers")
    axes.legend(
        bars[::-1], map(drawing.short, names[::-1]), loc="lower left", bbox_to_anchor=(1, 0), fontsize=8
    )


def _thinned(count: int) -> np.ndarray:
    """Evenly spaced rows, from the last to the first."""
    return np.linspace(count - 1, 0, min(count, MOST_POINTS)).round().astype(int)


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
