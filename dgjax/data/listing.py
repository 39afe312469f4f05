"""What every reader returns: rows that name files, the store that holds them, and what was wrong."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dgjax.errors import DataError
from dgjax.runtime.words import listed


class Row(NamedTuple):
    domain: str  # "" if the data has no domain labels
    label: str
    name: str  # what the store calls the file
    part: str = ""  # "train", "validation" or "test", if the data came with a split
    group: str = ""  # images of one group, such as a patient, stay on one side of a split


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
    layout: str  # what was recognised, in words, and then a line for each thing inferred
    store: Store
    rows: list[Row]
    problems: list[Problem] = dataclasses.field(default_factory=list)
    holder: str = ""  # the folder that holds the classes, which names data that has no domain labels

    def noting(self, *inferred: str, problems: Sequence[Problem] = ()) -> "Listing":
        layout = "\n  ".join([self.layout, *inferred])
        return dataclasses.replace(self, layout=layout, problems=[*self.problems, *problems])


class Notes:
    """What a reader inferred or left out, gathered while it reads."""

    def __init__(self) -> None:
        self.inferred: list[str] = []
        self.problems: list[Problem] = []
        self.columns: dict[str, str] = {}  # role -> the name of the column that fills it
        self.typed: dict[str, dict[str, str]] = collections.defaultdict(dict)  # role -> cell -> its value

    def say(self, line: str) -> None:
        if line not in self.inferred:
            self.inferred.append(line)

    def warn(self, path: str, reason: str) -> None:
        self.problems.append(Problem(path, reason))

    def add_to(self, listing: Listing) -> Listing:
        return listing.noting(*self.inferred, problems=self.problems)


def merges(where: str, role: str, names: Mapping[str, str]) -> list[Problem]:
    """A note for each name that several spellings become. `names` maps each spelling to its name."""
    spelled = collections.defaultdict(list)
    for typed, name in sorted(names.items()):
        spelled[name].append(repr(typed))
    return [
        Problem(
            where,
            f"{listed(typed, 5, ' and ')} are taken as one {role}, {name!r}. If they differ, rename one",
        )
        for name, typed in spelled.items()
        if len(typed) > 1
    ]


class LayoutError(DataError):
    """Folders that do not say which images belong to which domain and class."""


class NoLabels(LayoutError):
    """Images that lie in no class folders."""


def bullets(problems: Sequence[Problem], limit: int = 5) -> str:
    return "\n  " + listed((f"{problem.path}: {problem.reason}" for problem in problems), limit, "\n  ")
