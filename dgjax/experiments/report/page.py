"""A report as one HTML page that needs no other file, no script and no network."""

import json
import pathlib
import warnings
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib
from etils import epath

from dgjax import __version__
from dgjax.experiments import older
from dgjax.experiments.report import document, plots, ranking
from dgjax.experiments.report.blocks import Bold
from dgjax.experiments.report.plots import Picture, data_uri
from dgjax.experiments.report.summary import Report, stage_folder
from dgjax.runtime.console import log


def html(report: Report, with_published: bool) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(pathlib.Path(__file__).with_name("page.html").read_text("utf-8"))
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        parts: list[dict[str, Any]] = []
        for part, section in zip(ranking.rankings(report), ranking.sections(report), strict=True):
            parts.append({"section": section, "opening": [plots.ranking(part)], "plots": [], "analysis": []})
        for part, section in zip(report.by("setup"), document.sections(report, with_published), strict=True):
            pictures = [*plots.candidates(part), *plots.learning(part)]
            parts.append(
                {"section": section, "opening": [], "plots": pictures, "analysis": [*_analyses(part)]}
            )
    return template.render(parts=parts, version=__version__, is_bold=lambda cell: isinstance(cell, Bold))


def _analyses(report: Report) -> Iterator[tuple[str, list[Picture]]]:
    """The figures that `dgjax analyze` has saved beside any of the models."""
    for run in report.runs[report.runs.path.notna()].itertuples():
        stage = stage_folder(run)
        folders = (stage / "model-analysis", stage / older.ANALYSIS) if stage else ()
        if folder := next((each for each in folders if each.is_dir()), None):
            try:
                yield (
                    f"{report.title(run.method)} with {run.target} unseen, seed {run.seed}",
                    [*_saved(folder)],
                )
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("The figures in %s are left out: %s. Run `dgjax analyze` again.", folder, error)


def _saved(folder: epath.Path) -> Iterator[Picture]:
    for figure in json.loads((folder / "analysis.json").read_text())["figures"]:
        name = pathlib.PurePath(figure["name"]).name
        png = folder / f"{name}.png"
        path, kind = (png, "png") if png.exists() else (folder / f"{name}.svg", "svg+xml")
        caption = figure["title"] + (" (uses the target)" if figure["uses_target"] else "")
        yield Picture(caption, data_uri(path.read_bytes(), kind))
