"""What the figures share: a style, names that fit, and the label on those that use a target."""

import collections
import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.figure import Figure

from dgjax.runtime import words
from dgjax.runtime.console import log

FORMATS = ("png", "svg")
GREY = "#b8b8b8"
STYLE = {
    "text.parse_math": False,  # a class may be called "$5 and $10"
    "svg.fonttype": "none",  # text stays text, in whatever script the viewer has a font for
    "svg.hashsalt": "dgjax",  # the same figure is the same file
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "savefig.dpi": 120,
}


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Matplotlib's settings for the time of drawing. Those of the calling program come back afterwards."""
    with matplotlib.style.context(["default", STYLE]):
        yield


def canvas(width: float, height: float) -> Figure:
    """A figure that pyplot does not know, so it needs no display. Sizes are inches, without the titles."""
    return Figure((max(width, 6.5), height + 0.8), layout="constrained")


def short(name: str, length: int = 24) -> str:
    """A name on one line. A long one loses its middle, since such names often differ at the end."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"


def listed(names: Sequence[str]) -> str:
    return words.listed(map(short, names), 3)


def commonest(names: Iterable[str], count: int) -> list[str]:
    """The `count` most frequent names, in alphabetical order."""
    return sorted(name for name, _ in collections.Counter(sorted(map(str, names))).most_common(count))


def colours(names: Sequence[str]) -> dict[str, Any]:
    """A colour for each name: ten strong ones, then ten pale ones, then the same again."""
    pairs = matplotlib.colormaps["tab20"]
    return {name: pairs(2 * (i % 10) + i // 10 % 2) for i, name in enumerate(names)}


def render(figure: Figure, title: str, targets: Sequence[str]) -> dict[str, bytes]:
    """The figure's file in each of the `FORMATS`, under its title and over a label if it used `targets`."""
    letters = int(11 * figure.get_figwidth())
    figure.suptitle(textwrap.fill(title, letters), fontsize=11)
    if targets:
        label = f"Uses the target ({listed(targets)}). Do not choose a model or a setting by it."
        figure.supxlabel(textwrap.fill(label, letters + 15), fontsize=9, color="#a31515")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        files = {kind: _file(figure, kind) for kind in FORMATS}
    lacking = "the font lacks some letters of a name. The SVG and analysis.json have the name in full."
    for message in sorted({lacking if "Glyph" in str(w.message) else str(w.message) for w in caught}):
        log.warning("%s: %s", title, message)
    return files


def _file(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata={"Date": None} if kind == "svg" else None)
    figure.set_layout_engine("none")  # the layout is the slow part, and holds for the next format
    return file.getvalue()
