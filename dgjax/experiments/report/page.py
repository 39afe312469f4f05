"""A report as one HTML page that needs no other file, no script and no network."""

import json
import pathlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import matplotlib
from etils import epath

from dgjax import __version__
from dgjax.experiments.report import plots, ranking
from dgjax.experiments.report.blocks import Best, Section
from dgjax.experiments.report.plots import Picture, data_uri
from dgjax.experiments.report.summary import Table, stage_folder
from dgjax.runtime.console import log


def html(tables: Sequence[Table], sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(pathlib.Path(__file__).with_name("page.html").read_text("utf-8"))
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        parts: list[dict[str, Any]] = [
            {"section": ranking.section(each), "opening": [plots.ranking(each)], "plots": [], "analysis": []}
            for each in ranking.rankings(tables)
        ]
        for table, section in zip(tables, sections, strict=True):
            pictures = [*plots.candidates(table), *plots.differences(table), *plots.learning(table)]
            parts.append({"section": section, "opening": [], "plots": pictures, "analysis": _analysis(table)})
    return template.render(parts=parts, version=__version__, is_best=lambda cell: isinstance(cell, Best))


def _analysis(table: Table) -> list[tuple[str, list[Picture]]]:
    """The figures that `dgjax analyze` has saved beside any of the table's models."""
    found = []
    for run in (run for row in table.rows for cell in row.cells.values() for run in cell.runs):
        stage = stage_folder(run)
        # Stored work folders have them inside the model's folder.
        places = (stage / "model-analysis", stage / "model" / "analysis") if stage else ()
        folder = next((place for place in places if place.is_dir()), None)
        if folder:
            try:
                found.append((f"{run.method} with {run.target} unseen, seed {run.seed}", [*_saved(folder)]))
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("The figures in %s are left out: %s. Run `dgjax analyze` again.", folder, error)
    return found


def _saved(folder: epath.Path) -> Iterator[Picture]:
    for figure in json.loads((folder / "analysis.json").read_text())["figures"]:
        name = pathlib.PurePath(figure["name"]).name
        png = folder / f"{name}.png"
        path, kind = (png, "png") if png.exists() else (folder / f"{name}.svg", "svg+xml")
        caption = figure["title"] + (" (uses the target)" if figure["uses_target"] else "")
        yield Picture(caption, data_uri(path.read_bytes(), kind))
