"""Fills the templates. A page needs no other file, script or network, and names no folder above the data."""

import base64
import contextlib
import io
import itertools
import os
import pathlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from dgjax import __version__
from dgjax.analysis import drawing
from dgjax.analysis.page import charts, gallery
from dgjax.analysis.run import check_outside
from dgjax.errors import ConfigError
from dgjax.inference import comparison
from dgjax.inference.comparison import Compared
from dgjax.model import Model
from dgjax.runtime import outputs, storage, words
from dgjax.runtime.console import log, printable, progress
from dgjax.scoring.metrics import Score
from dgjax.site.monitoring import Batch


def check_out(
    verb: str, out: str, models: Sequence[str], inputs: Sequence[str | None], overwrite: bool, pictures: int
) -> None:
    """Raises unless the page may go to `out`. An earlier page of that verb may be replaced."""
    if pictures < 0:
        raise ConfigError(f"--pictures must be at least 0, not {pictures}.")
    if not out.lower().endswith((".html", ".htm")):
        raise ConfigError(f"--out writes a web page, so end {out!r} with .html. For data, use --json.")
    check_outside(storage.resolve(out).parent, models)

    def is_own(file: Any) -> bool:
        return f'<meta name="generator" content="dgjax {verb}">'.encode() in outputs.first_bytes(file)

    outputs.check_output(out, "page", is_own=is_own, inputs=filter(None, inputs), overwrite=overwrite)


def write_evaluation(compared: Compared, out: str, pictures: int) -> None:
    evaluations = [*compared.values()]
    worst, suspects = gallery.choose([each.table for each in evaluations], pictures)
    shown = progress(dict.fromkeys(itertools.chain(*worst, suspects)), desc="heat maps", unit="image")
    exhibits = {row: gallery.exhibit(evaluations, row) for row in shown}
    with _drawing():
        _write(
            "evaluate",
            out,
            compared=compared,
            first=evaluations[0],
            unit=comparison.unit(evaluations[0].scores),
            Score=Score,
            table=comparison.side_by_side([each.scores for each in evaluations]),
            by_class={name: comparison.by_class(each.scores) for name, each in compared.items()},
            verdicts=[*comparison.verdicts(compared)],
            caveats=[*comparison.caveats(compared)],
            confusions={name: charts.confusion(each.table) for name, each in compared.items()},
            curves={name: charts.curves(each) for name, each in compared.items()},
            calibration=charts.calibration(compared),
            coverage=charts.coverage(compared),
            worst=[[exhibits[row] for row in rows] for rows in worst],
            suspects=[exhibits[row] for row in suspects],
            folder=_shared_folder([row["path"] for row in evaluations[0].rows]),
        )


def write_monitoring(model: Model, batches: Sequence[Batch], out: str, pictures: int) -> None:
    """The pictures are shared between the batches whose images have changed, or else between all."""
    rows = [batch.row for batch in batches]
    names = [row["batch"].rstrip(os.sep) for row in rows]
    names = [name.removeprefix(_shared_folder(names)) for name in names]
    named = list(zip(names, batches, strict=True))
    changed = [(name, batch) for name, batch in named if batch.row["change"] == "images"] or named
    shown = []
    for (name, batch), places in zip(changed, np.array_split(np.arange(pictures), len(changed)), strict=True):
        for i in gallery.most_unfamiliar(batch.table, len(places)):
            file = os.path.basename(batch.images.path(i))
            shown.append((gallery.picture(model, batch.images, i), name, file, batch.table.predicted[i]))
    with _drawing():
        _write(
            "monitor",
            out,
            model=comparison.model_name(model),
            adapted="adapted" in model.card,
            rows=list(zip(names, rows, strict=True)),
            shares={key: title for key, title in charts.SHARES.items() if key in rows[0]},
            chart=charts.batches(rows, names),
            pictures=shown,
        )


def _shared_folder(paths: Sequence[str]) -> str:
    return os.path.commonprefix(paths).rpartition(os.sep)[0] + os.sep  # noqa: RUF071 (it is cut at a folder)


@contextlib.contextmanager
def _drawing() -> Iterator[None]:
    with drawing.style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        yield


def _write(verb: str, out: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(pathlib.Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
    )
    environment.filters.update(
        percent=comparison.percent,
        interval=comparison.interval,
        counted=comparison.counted,
        count=words.count,
        listed=words.listed,
        jpeg=_jpeg,
        svg=_svg,
    )
    page = environment.get_template(f"{verb}.html").render(verb=verb, version=__version__, **values)
    storage.write_bytes(out, page.encode(errors="backslashreplace"))
    log.info("Wrote %s", out)


def _visible(value: Any) -> Any:
    """A name's control characters are written out, so that none can reverse the text around it."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _svg(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _jpeg(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
