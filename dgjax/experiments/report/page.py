"""A report as one HTML page that needs no other file, no script and no network."""

import base64
import io
import json
import pathlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import matplotlib
from etils import epath
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dgjax import __version__
from dgjax.experiments.report import ranking
from dgjax.experiments.report.blocks import Best, Section, proper
from dgjax.experiments.report.statistics import Difference
from dgjax.experiments.report.summary import Table, stage_folder
from dgjax.experiments.results import Run
from dgjax.runtime.console import log
from dgjax.runtime.words import one_line
from dgjax.scoring.metrics import LEVEL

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
    f"Paired differences have {LEVEL:.0%} intervals: green is better, red worse, grey cannot tell. "
    "A hollow point rests on one seed."
)
CURVES = {"validation/accuracy": "source validation accuracy", "loss": "training loss"}
MOST_POINTS, PANELS_ACROSS = 150, 4


class Picture(NamedTuple):
    caption: str
    uri: str


def html(tables: Sequence[Table], sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(pathlib.Path(__file__).with_name("page.html").read_text("utf-8"))
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        parts: list[dict[str, Any]] = [
            {"section": ranking.section(each), "opening": [_ranking(each)], "plots": [], "analysis": []}
            for each in ranking.rankings(tables)
        ]
        for table, section in zip(tables, sections, strict=True):
            plots = [*_differences(table), *_curves(table)]
            parts.append({"section": section, "opening": [], "plots": plots, "analysis": _analysis(table)})
    return template.render(parts=parts, version=__version__, is_best=lambda cell: isinstance(cell, Best))


def _uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture(caption: str, figure: Figure) -> Picture:
    out = io.BytesIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Picture(caption, _uri(out.getvalue(), "svg+xml"))


def _panels(count: int, height: float, **shared: Any) -> tuple[Figure, list[Any]]:
    across = count if count <= PANELS_ACROSS + 1 else PANELS_ACROSS
    down = -(-count // across)
    figure = Figure(figsize=(min(2 + 3 * across, 11), height * down), layout="constrained")
    axes = list(figure.subplots(down, across, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def _intervals(ax: Any, differences: Sequence[Difference | None]) -> None:
    ax.axvline(0, color="black", linewidth=0.7)
    for y, each in ((y, each) for y, each in enumerate(differences) if each):
        colour, firm = VERDICTS[each.verdict], each.seeds > 1
        if each.low is not None and each.high is not None:
            ax.plot([100 * each.low, 100 * each.high], [y, y], "-" if firm else ":", color=colour)
        ax.plot(100 * each.mean, y, "o", color=colour, markerfacecolor=colour if firm else "white")
    ax.set_ylim(len(differences) - 0.5, -0.5)


def _ranking(order: ranking.Ranking) -> Picture:
    entrants = order.ranked or order.entrants
    rows = [each.row for each in entrants]
    gains = [row.average_difference for row in rows]
    figure = Figure(figsize=(10, 1.3 + 0.3 * len(rows)), layout="constrained")
    ax, *beside = figure.subplots(1, 1 + any(gains), sharey=True, squeeze=False).flat

    def dots(name: str, values: Sequence[float | None], **style: Any) -> None:
        if points := [(100 * value, y) for y, value in enumerate(values) if value is not None]:
            ax.plot(*zip(*points, strict=True), linestyle="", label=f" {one_line(name)}", **style)

    for i, target in enumerate(order.targets):
        means = [row.accuracy[target].mean if target in row.accuracy else None for row in rows]
        dots(target, means, marker="os^v<>"[i % 6], markersize=4.5, alpha=0.8)
    if len(order.targets) > 1:
        dots("mean", [row.average and row.average.mean for row in rows], marker="D", color="black")
    guessing = [row.over_targets("guessing_accuracy") for row in rows]
    dots("always guessing", guessing, marker="|", markersize=14, color=VERDICTS["worse"])
    ax.set_yticks(range(len(rows)), [one_line(proper(each.name)) for each in entrants])
    ax.set(xlabel="accuracy on the unseen domain, %", ylim=(len(rows) - 0.5, -0.5))
    ax.grid(axis="y", color="#eeeeee")
    figure.legend(loc="outside upper center", ncols=8, frameon=False)
    for other in beside:
        _intervals(other, gains)
        other.set(xlabel="mean gain over ERM or its base, points")
    return _picture("Accuracy on each unseen domain." + f" {INTERVALS}" * bool(beside), figure)


def _differences(table: Table) -> Iterator[Picture]:
    if not (rows := [row for row in table.rows if row.differences]):
        return
    panels = [(target, [row.differences.get(target) for row in rows]) for target in table.targets]
    panels += [("average", [row.average_difference for row in rows])] if len(table.targets) > 1 else []
    figure, axes = _panels(len(panels), 1.0 + 0.3 * len(rows), sharex=True, sharey=True)
    for ax, (title, differences) in zip(axes, panels, strict=True):
        _intervals(ax, differences)
        ax.set(title=one_line(title), xlabel="points")
    axes[0].set_yticks(range(len(rows)), [one_line(f"{row.name} − {row.against}") for row in rows])
    yield _picture(INTERVALS, figure)


def _curves(table: Table) -> Iterator[Picture]:
    histories = [(i, run.target, _history(run)) for i, row in enumerate(table.rows) for run in row.chosen]
    colours = [matplotlib.colormaps["tab20"]((2 * i + i // 10) % 20) for i in range(len(table.rows))]
    dashes: list[Any] = ["-" if i < 20 else "--" for i in range(len(table.rows))]
    for metric, label in CURVES.items() if any(history for *_, history in histories) else ():
        figure, axes = _panels(len(table.targets), 2.9 + 0.03 * len(table.rows), sharey=True)
        for i, target, history in histories:
            points = [(entry["step"], entry[metric]) for entry in history if metric in entry]
            steps, values = (
                zip(*points[:: -(-len(points) // MOST_POINTS)], strict=True) if points else ((), ())
            )
            style = dict(color=colours[i], linewidth=1, alpha=0.8, marker="." if len(points) < 15 else "")
            axes[table.targets.index(target)].plot(steps, values, linestyle=dashes[i], **style)
        for ax, target in zip(axes, table.targets, strict=True):
            ax.set(title=one_line(f"without {target}"), xlabel="step")
        axes[0].set_ylabel(label)
        lines = [Line2D([], [], color=c, linestyle=d) for c, d in zip(colours, dashes, strict=True)]
        names = [f" {one_line(row.name)}" for row in table.rows]  # a legend drops what starts with "_"
        figure.legend(lines, names, loc="outside lower center", ncols=min(len(names), 6), frameon=False)
        yield _picture(
            f"The {label} of each chosen run, one line a seed. A method's parents are not in its steps."
            + (
                " Each method has its own loss, so compare shapes and not heights."
                if metric == "loss"
                else ""
            ),
            figure,
        )


def _history(run: Run) -> list[dict[str, Any]]:
    folder = stage_folder(run)
    try:
        return [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())] if folder else []
    except FileNotFoundError:  # results may be copied without their stages
        return []
    except (OSError, ValueError) as error:
        log.warning("The curves in %s are left out: %s", folder, error)
        return []


def _analysis(table: Table) -> list[tuple[str, list[Picture]]]:
    """The figures that `dgjax analyze` has saved beside any of the table's models."""
    found = []
    for run in (run for row in table.rows for cell in row.cells.values() for run in cell.runs):
        stage = stage_folder(run)
        # Stored work folders have them inside the model's folder.
        places = (stage / "model-analysis", stage / "model" / "analysis") if stage else ()
        if folder := next((place for place in places if place.is_dir()), None):
            try:
                found.append((f"{run.method}, without {run.target}, seed {run.seed}", [*_saved(folder)]))
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("The figures in %s are left out: %s. Run `dgjax analyze` again.", folder, error)
    return found


def _saved(folder: epath.Path) -> Iterator[Picture]:
    for figure in json.loads((folder / "analysis.json").read_text())["figures"]:
        name = pathlib.PurePath(figure["name"]).name
        png = folder / f"{name}.png"
        path, kind = (png, "png") if png.exists() else (folder / f"{name}.svg", "svg+xml")
        caption = figure["title"] + (" (uses the target)" if figure["uses_target"] else "")
        yield Picture(caption, _uri(path.read_bytes(), kind))
