"""Finds the files that a list names, although it was written on another machine or for another folder."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dgjax.data.listing import Notes
from dgjax.data.names import class_key, is_filler, part_of
from dgjax.data.readers.mentions import UPLOAD_HASH, Mentions, normal
from dgjax.data.readers.walk import is_image, is_junk, scan
from dgjax.errors import DataError
from dgjax.runtime.words import listed

_SAMPLE = 25
_SUBFOLDERS = 64  # more than these are classes or cases, not places to look in
_UPLOADS = re.compile(r"^/data/upload/(\d+/)?")  # Label Studio's own folder
_SAY_WHERE = "Set data.root to the folder of images, and data.lists to the list (or give --lists)."


class Clues(NamedTuple):
    """What a list says of itself, besides its paths."""

    file: str
    domains: set[str]  # from its name and its domain column
    part: str

    def names(self, folder: str) -> bool:
        """Whether a folder is called as the list's images would be."""
        name = os.path.basename(folder)
        own = self.domains or [os.path.basename(os.path.dirname(self.file))]
        return class_key(name) in map(class_key, own) or part_of(name) == self.part != ""


class _Fit(NamedTuple):
    hits: int  # paths found
    bases: list[str]  # the folders that find so many


class Locator:
    """Matches paths to files through folder listings, forgiving what Windows and macOS forgive."""

    def __init__(self) -> None:
        self._names = functools.cache(_listed)
        self._forgiving = functools.cache(lambda folder: _by_loose_name(self._names(folder)))
        self._folder: Callable[[str, str], str] = functools.cache(self._find_folder)

    def resolve(
        self, paths: Sequence[str], starts: Sequence[str], clues: Clues, notes: Notes
    ) -> tuple[str, list[str]]:
        """The folder that `paths` start from, and each one's name within it.

        The folder is in the first of `starts` or a few levels below it, or else in or just below the second.
        """
        paths = [normal(path) for path in paths]
        sample = paths[:: max(1, len(paths) // _SAMPLE)]
        for start, depth in zip(starts, (3, 1), strict=False):
            for cut in _cuts(paths):
                fit = max(self._fits([path[cut:] for path in sample], start, depth, clues))
                if 0 < fit.hits < len(sample) and (found := _anywhere(paths, start, clues.file)):
                    return start, found
                if fit.hits:
                    base = _only(fit.bases, clues.file, paths[0])
                    _check_move(paths[0], cut, start, base, clues, notes)
                    return base, [self._locate(base, path[cut:])[0] for path in paths]
        raise DataError(
            f"The images that {clues.file} names, such as {paths[0]}, are not in or below "
            f"{' or '.join(starts)}. {_SAY_WHERE}"
        )

    def _fits(self, sample: list[str], start: str, depth: int, clues: Clues) -> Iterator[_Fit]:
        """Each fit that beats those before, until one finds most paths or the list's own folder finds any."""
        best = -1
        for bases, own in self._candidates(start, depth, clues):
            hits = {base: sum(self._locate(base, path)[1] for path in sample) for base in bases}
            if (most := max(hits.values(), default=0)) > best:
                best = most
                yield _Fit(most, [base for base in bases if hits[base] == most])
                if 2 * most > len(sample) or (own and most):
                    return

    def _candidates(self, start: str, depth: int, clues: Clues) -> Iterator[tuple[list[str], bool]]:
        """Groups of equally likely folders, the likeliest first, and whether the list points to them."""
        if (beside := os.path.dirname(clues.file)).startswith(os.path.join(start, "")):
            yield [beside], True
            near = self._subfolders(beside)
            yield (
                [folder for folder in near if clues.names(folder) or is_filler(os.path.basename(folder))],
                True,
            )
        level = [start]
        for below in range(depth + 1):
            if below:
                level = [path for folder in level for path in self._subfolders(folder)]
                yield [folder for folder in level if clues.names(folder)], True
            if len(level) > _SUBFOLDERS:
                return
            yield level, False

    def _subfolders(self, folder: str) -> list[str]:
        names = (name for name in self._names(folder) if not is_image(name))
        return sorted(
            filter(os.path.isdir, (os.path.join(folder, name) for name in names if not is_junk(name)))
        )

    def _locate(self, base: str, path: str) -> tuple[str, bool]:
        """The path as the disk spells it, and whether it is there."""
        head, slash, name = path.rpartition("/")
        folder = self._folder(base, head + slash)
        found = self._match(folder if os.path.isabs(folder) else f"{base}/{folder}", name)
        return folder + (found or name), found is not None

    def _find_folder(self, base: str, folder: str) -> str:
        if not folder or os.path.isdir(os.path.join(base, folder)):
            return folder
        return self._locate(base, folder.removesuffix("/"))[0] + "/"

    def _match(self, folder: str, name: str) -> str | None:
        if name in self._names(folder):
            return name
        loose = self._forgiving(folder)
        return loose.get(class_key(name)) or loose.get(class_key(UPLOAD_HASH.sub("", name)))


def _anywhere(paths: list[str], start: str, file: str) -> list[str]:
    """Where images that are given by name alone lie, if each name is that of just one image below `start`."""
    if any("/" in _UPLOADS.sub("", path) for path in paths):
        return []
    images = Mentions(scan(start), "")
    found = [images.find(os.path.basename(path), file) for path in paths]
    return [own[0] for own in found] if all(len(own) == 1 for own in found) else []


def _cuts(paths: list[str]) -> list[int]:
    """How much can be dropped from each path: only folders that all share, or two files could become one."""
    first, last = min(paths), max(paths)
    return [
        0,
        *(i + 1 for i, letter in enumerate(first) if letter == "/" and last.startswith(first[: i + 1])),
    ]


def _check_move(path: str, cut: int, start: str, base: str, clues: Clues, notes: Notes) -> None:
    """Domains often number their files alike, so finding `cat/0.jpg` in some folder proves little."""
    if os.path.isabs(path[cut:]):
        return
    dropped, kept, descended = (
        _levels(_UPLOADS.sub("", path[:cut])),
        _levels(path[cut:])[:-1],
        _levels(base[len(start) :]),
    )
    domains = set(map(class_key, clues.domains))
    lost = set(dropped) - set(_levels(base))
    unnamed = [level for level in descended if level not in dropped and not clues.names(level)]
    # A path that still has a domain and a class in it says enough by itself.
    vague = sum(not part_of(level) for level in kept) < 2 and domains.isdisjoint(kept)
    if lost and (vague or lost & domains):
        found = os.path.join(base, path[cut:])
        if unnamed:
            raise DataError(
                f"{clues.file} names {path}, which does not exist. {found} does, but may be another image. "
                f"Restore the missing files. If they have only moved, give {base} as the path or data.root, "
                "and the list as --lists or data.lists."
            )
        notes.warn(clues.file, f"it names {path}, which does not exist. {found} is read instead, and so on")
    elif cut:
        notes.say(f"Paths that start with {path[:cut]} are read from {base}")
    elif unnamed and vague and domains and domains.isdisjoint(_levels(base)):
        notes.warn(
            clues.file, f"it is about {listed(sorted(clues.domains))}, but its paths are read from {base}"
        )


def _levels(path: str) -> list[str]:
    """The names in a path that may tell one set of images from another."""
    names = path.replace(os.sep, "/").split("/")
    return [class_key(name) for name in names if name.strip(".") and not is_filler(name)]


def _listed(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder))
    except (OSError, ValueError):
        return frozenset()


def _by_loose_name(names: frozenset[str]) -> dict[str, str | None]:
    """Names in any case, and images without their extension. None where two would match."""
    matches: dict[str, str | None] = {}
    for name in names:
        stem = [os.path.splitext(name)[0]] if is_image(name) else []
        for key in map(class_key, [name, *stem]):
            matches[key] = None if key in matches else name
    return matches


def _only(bases: list[str], file: str, example: str) -> str:
    if len({os.path.realpath(base) for base in bases}) > 1:
        raise DataError(
            f"The paths in {file}, such as {example}, fit both {bases[0]} and {bases[1]}. Set data.root "
            "to the right one, and data.lists to the list."
        )
    return bases[0]
