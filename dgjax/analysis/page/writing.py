"""Fills the template. The page needs no other file, script or network, and names no folder above the data."""

import base64
import io
import os
import pathlib
import warnings
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from dgjax import __version__
from dgjax.analysis import drawing
from dgjax.analysis.page import charts, gallery
from dgjax.analysis.run import check_outside
from dgjax.errors import ConfigError
from dgjax.inference import comparison
from dgjax.inference.comparison import Compared
from dgjax.runtime import outputs, storage, words
from dgjax.runtime.console import printable, progress
from dgjax.scoring.metrics import Score

MARK = b'<meta name="generator" content="dgjax evaluate">'


def check_out(out: str, models: Sequence[str], inputs: Sequence[str], overwrite: bool) -> None:
    """Raises unless the page may go to `out`. An earlier page may be replaced."""
    if not out.lower().endswith((".html", ".htm")):
        raise ConfigError(
            f"--out writes a web page, so end {out!r} with .html. For data, use --json or --csv."
        )
    check_outside(storage.resolve(out).parent, models)
    outputs.check_output(
        out, "page", is_own=lambda file: MARK in outputs.first_bytes(file), inputs=inputs, overwrite=overwrite
    )


def write(compared: Compared, out: storage.PathLike, pictures: int) -> None:
    storage.write_bytes(out, html(compared, pictures).encode(errors="backslashreplace"))


def html(compared: Compared, pictures: int) -> str:
    evaluations = [*compared.values()]
    worst, suspects = gallery.choose([each.table for each in evaluations], pictures)
    shown = progress(worst + suspects, desc="heat maps", unit="image")
    exhibits = {row: gallery.exhibit(evaluations, row) for row in shown}
    with drawing.style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        calibration = _svg(charts.calibration(compared))
        coverage = _svg(charts.coverage(compared))
    shared = os.path.commonprefix([row["path"] for row in evaluations[0].rows])  # noqa: RUF071 (cut below)
    return _template().render(
        compared=compared,
        first=evaluations[0],
        Score=Score,
        table=comparison.side_by_side([each.scores for each in evaluations]),
        verdicts=[*comparison.verdicts(compared)],
        caveats=[*comparison.caveats(compared)],
        confusions={name: charts.confusion(each.table) for name, each in compared.items()},
        calibration=calibration,
        coverage=coverage,
        worst=[exhibits[row] for row in worst],
        suspects=[exhibits[row] for row in suspects],
        folder=shared.rpartition(os.sep)[0] + os.sep,
        version=__version__,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_visible
    )
    environment.filters.update(
        percent=comparison.percent,
        interval=comparison.interval,
        counted=comparison.counted,
        count=words.count,
        listed=words.listed,
        jpeg=_jpeg,
    )
    return environment.from_string(pathlib.Path(__file__).with_name("page.html").read_text("utf-8"))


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
