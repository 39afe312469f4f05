"""What can be wrong with a data set."""

import itertools
from collections.abc import Callable, Iterable, Iterator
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


def merges(where: str, role: str, typed: Iterable[str], key: Callable[[str], str]) -> Iterator[Problem]:
    """A note wherever several spellings become one name."""
    for name, same in itertools.groupby(sorted(sorted(typed), key=key), key):
        spellings = list(map(repr, same))
        if name and len(spellings) > 1:
            yield Problem(
                where, f"{listed(spellings, 5, ' and ')} are taken as one {role}. If they differ, rename one"
            )
