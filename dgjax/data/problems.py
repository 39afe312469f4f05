"""What can be wrong with a data set."""

from collections.abc import Iterable
from typing import NamedTuple

from dgjax.errors import DataError
from dgjax.runtime.words import listed

WRITE_A_MANIFEST = "`dgjax data PATH --manifest=FILE.csv` lists the images in a table that you can correct."


class Problem(NamedTuple):
    path: str
    reason: str
    # "unusable" stops a run unless it is told to skip, and "undecided" until a class map decides.
    # "note" and "duplicate" never do.
    kind: str = "note"
    domain: str = ""


class LayoutError(DataError):
    """A folder that does not plainly say which domain and class each image has."""


class NoLabels(LayoutError):
    """Images that lie in no class folders."""


def bullets(problems: Iterable[Problem], limit: int = 5) -> str:
    return "\n  " + listed((f"{problem.path}: {problem.reason}" for problem in problems), limit, "\n  ")
