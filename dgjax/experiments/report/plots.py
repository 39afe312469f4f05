"""The plots of a report's page."""

import base64
import io
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from dgjax.experiments.report import searches
from dgjax.experiments.report.ranking import ranked
from dgjax.experiments.report.selection import varied_settings
from dgjax.experiments.report.summary import Report, stage_folder
from dgjax.runtime.console import log
from dgjax.runtime.words import one_line
from dgjax.scoring.paired import Difference

# Names are shown as they are: the browser draws the text, and a dollar sign starts no formula.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dgjax",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
VERDICTS = {"better": "#1b7837", "worse": "#b2182b", "cannot tell": "#666666"}
INTERVALS = (
    "Paired differences have 95% intervals: green is better, red worse, grey cannot tell. "
    "A hollow point rests on one seed."
)
CURVES = {"validation/accuracy": "source validation accuracy", "loss": "training loss"}
MOST_POINTS = 150
PANELS_ACROSS = 4
History = list[dict[str, Any]]


class Picture(NamedTuple):
    caption: str
    uri: str


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture(caption: str, figure: Figure) -> Picture:
    out = io.BytesIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Picture(caption, data_uri(out.getvalue(), "svg+xml"))


def _panels(count: int, height: float, **shared: Any) -> tuple[Figure, list[Any]]:
    across = count if count <= PANELS_ACROSS + 1 else PANELS_ACROSS
    down = math.ceil(count / across)
    figure = Figure(figsize=(min(2 + 3 * across, 11), height * down), layout="constrained")
    axes = list(figure.subplots(down, across, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def _style(index: int) -> dict[str, Any]:
    """Ten strong colours, then ten pale ones, and then dashes."""
    colour = matplotlib.colormaps["tab20"]((2 * index + index // 10) % 20)
    return {"color": colour, "linestyle": "-" if index < 20 else "--"}


def _legend(figure: Figure, names: Sequence[str], title: str | None = None) -> None:
    lines = [Line2D([], [], **_style(index)) for index in range(len(names))]
    labels = [f" {one_line(name)}" for name in names]  # a legend drops what starts with "_"
    figure.legend(lines, labels, title=title, loc="outside lower center", ncols=6, frameon=False)


def _intervals(ax: Any, differences: Sequence[Difference | None]) -> None:
    ax.axvline(0, color="black", linewidth=0.7)
    for y, each in enumerate(differences):
        if each is None:
            continue
        colour = VERDICTS[each.verdict]
        firm = each.seeds > 1
        if each.low is not None and each.high is not None:
            ax.plot([100 * each.low, 100 * each.high], [y, y], "-" if firm else ":", color=colour)
        ax.plot(100 * each.mean, y, "o", color=colour, markerfacecolor=colour if firm else "white")
    ax.set_ylim(len(differences) - 0.5, -0.5)


def ranking(report: Report) -> Picture:
    rows = ranked(report) or list(report.rows.itertuples())
    gains = [row.difference for row in rows]
    figure = Figure(figsize=(10, 1.3 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots(1, 2 if any(gains) else 1, sharey=True, squeeze=False)[0]

    def dots(name: str, values: Sequence[float], **style: Any) -> None:
        if not all(map(math.isnan, values)):
            percents = [100 * value for value in values]
            axes[0].plot(percents, range(len(rows)), linestyle="", label=f" {one_line(name)}", **style)

    accuracies = report.cells.pivot(index="row", columns="target", values="accuracy")
    for i, (target, means) in enumerate(accuracies.loc[[row.row for row in rows]].items()):
        dots(target, means.tolist(), marker="os^v<>"[i % 6], markersize=4.5, alpha=0.8)
    if len(report.targets) > 1:
        dots("mean", [row.accuracy for row in rows], marker="D", color="black")
    guessing = [row.guessing_accuracy for row in rows]
    dots("always guessing", guessing, marker="|", markersize=14, color=VERDICTS["worse"])
    axes[0].set_yticks(range(len(rows)), [one_line(row.label) for row in rows])
    axes[0].set(xlabel="accuracy on the unseen domain, %", ylim=(len(rows) - 0.5, -0.5))
    axes[0].grid(axis="y", color="#eeeeee")
    figure.legend(loc="outside upper center", ncols=8, frameon=False)
    caption = "Accuracy on each unseen domain."
    if any(gains):
        _intervals(axes[1], gains)
        axes[1].set(xlabel="mean gain over ERM or its base, points")
        caption += f" {INTERVALS}"
    return _picture(caption, figure)


def learning(report: Report) -> Iterator[Picture]:
    """The curves that all methods have, and then each method's own."""
    targets = report.targets
    rows = report.rows.row.tolist()
    runs = report.chosen
    runs["history"] = [_history(run) for run in runs.itertuples()]
    if not any(runs.history):
        return
    for metric, label in CURVES.items():
        figure, axes = _panels(len(targets), 2.9 + 0.03 * len(rows), sharey=True)
        for run in runs.itertuples():
            _curve(axes[targets.index(run.target)], run.history, metric, rows.index(run.row))
        for ax, target in zip(axes, targets, strict=True):
            ax.set_title(one_line(f"Unseen domain: {target}"))
        axes[0].set_ylabel(label)
        _legend(figure, report.rows.title.tolist())
        caption = f"The {label} of each chosen run, one line a seed. A method's parents are not in its steps."
        if metric == "loss":
            caption += " Each method has its own loss, so compare shapes and not heights."
        yield _picture(caption, figure)
    for row in report.rows.itertuples():
        yield from _own_metrics(row.title, list(runs[runs.row == row.row].itertuples()), targets)


def _own_metrics(title: str, runs: Sequence[Any], targets: Sequence[str]) -> Iterator[Picture]:
    logged = dict.fromkeys(name for run in runs for entry in run.history for name in entry)
    names = [n for n in logged if n not in ("step", "time", "loss", "lr") and not n.startswith("validation/")]
    if not names:
        return
    figure, axes = _panels(len(names), 2.6)
    for ax, name in zip(axes, names, strict=True):
        for run in runs:
            _curve(ax, run.history, name, targets.index(run.target))
        ax.set_title(one_line(f"{title}: {name}"))
    _legend(figure, targets, "Unseen domain")
    yield _picture(f"What {title} itself logs in training, for each chosen run.", figure)


def _curve(ax: Any, history: History, metric: str, index: int) -> None:
    entries = [entry for entry in history if metric in entry]
    entries = entries[:: math.ceil(len(entries) / MOST_POINTS) or 1]
    steps = [entry["step"] for entry in entries]
    values = [entry[metric] for entry in entries]
    ax.plot(steps, values, linewidth=1, alpha=0.8, marker="." if len(entries) < 15 else "", **_style(index))
    ax.set_xlabel("step")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _history(run: Any) -> History:
    folder = stage_folder(run)
    try:
        return [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())] if folder else []
    except FileNotFoundError:  # results may be copied without their stages
        return []
    except (OSError, ValueError) as error:
        log.warning("The curves in %s are left out: %s", folder, error)
        return []


def candidates(report: Report) -> Iterator[Picture]:
    """For each method that had a choice: source validation against each number that varied."""
    for title, runs in searches.candidates(report):
        runs = runs[runs.validation_accuracy.notna()]
        settings = {name: [each.get(name) for each in runs.settings] for name in varied_settings(runs)}
        numbers = {name: values for name, values in settings.items() if {*map(type, values)} <= {int, float}}
        if not numbers:
            continue
        colours = [_style(report.targets.index(target))["color"] for target in runs.target]
        fills = ["none" if draw else colour for draw, colour in zip(runs.draw, colours, strict=True)]
        figure, axes = _panels(len(numbers), 2.6, sharey=True)
        for ax, (name, values) in zip(axes, numbers.items(), strict=True):
            ax.scatter(values, 100 * runs.validation_accuracy, s=20, edgecolors=colours, facecolors=fills)
            _scale(ax, values)
            ax.set_xlabel(one_line(name))
        axes[0].set_ylabel("source validation, %")
        _legend(figure, report.targets, "Unseen domain")
        hollow = " A hollow point is a random draw." if runs.draw.any() else ""
        yield _picture(f"Every finished candidate of {title}.{hollow}", figure)


def _scale(ax: Any, values: Sequence[float]) -> None:
    """Logarithmic for values of many magnitudes, with room for a zero."""
    sizes = [abs(value) for value in values if value]
    if not sizes or max(sizes) <= 20 * min(sizes):
        ax.locator_params(axis="x", nbins=4)
    elif min(values) > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(min(sizes))))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
