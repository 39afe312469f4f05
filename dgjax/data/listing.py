"""What every reader returns: rows that name files, the store that holds them, and what was wrong."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from dgjax.errors import DataError


class Row(NamedTuple):
    domain: str  # "" if the data has no domain labels
    label: str
    name: str  # what the store calls the file
    part: str = ""  # "train", "validation" or "test", if the data came with a split


class Problem(NamedTuple):
    path: str
    reason: str
    # "unusable" stops a run unless it is told to skip; "duplicate" and "note" never do.
    kind: str = "note"
    domain: str = ""


class Store(Protocol):
    @property
    def root(self) -> str: ...

    def path(self, name: str) -> str:
        """Where the file is, for people."""

    def read(self, name: str) -> bytes:
        """Its content, from any thread. Raises OSError."""

    def stamp(self, name: str) -> str:
        """A text that changes whenever the content does, and is cheap to get. Raises OSError."""


@dataclasses.dataclass(frozen=True)
class Files:
    """Ordinary files, named relative to `root` or by absolute paths."""

    root: str
    shown: str = ""  # what people call `root`, if it is an unpacked copy

    def path(self, name: str) -> str:
        return os.path.join(self.shown or self.root, name)

    def read(self, name: str) -> bytes:
        with open(self._file(name), "rb") as file:
            return file.read()

    def stamp(self, name: str) -> str:
        status = os.stat(self._file(name))
        # Copying tools restore the modification time, but cannot restore the change time.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def _file(self, name: str) -> str:
        """os.path.join would cost half as much as the look-up itself."""
        return os.path.join(self.root, name) if name[:1] == "/" or ":" in name else f"{self.root}/{name}"


@dataclasses.dataclass(frozen=True)
class Listing:
    layout: str  # what was recognised, in words
    store: Store
    rows: list[Row]
    problems: list[Problem] = dataclasses.field(default_factory=list)
    holder: str = ""  # the folder that holds the classes, which names data that has no domain labels


class LayoutError(DataError):
    """Folders that do not say which images belong to which domain and class."""


def some(items: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few of many items, for a message."""
    items = list(items)
    more = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *more])


def bullets(problems: Sequence[Problem], limit: int = 5) -> str:
    return "\n  " + some((f"{problem.path}: {problem.reason}" for problem in problems), limit, "\n  ")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")
