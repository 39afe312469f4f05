"""Finds the files that a list names, although it was written on another machine or for another folder."""

import functools
import itertools
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence

from dgjax.data.names import class_key
from dgjax.data.walk import IMAGE_SUFFIXES, is_junk
from dgjax.errors import DataError

_SAMPLE = 25
_SUBFOLDERS = 64  # more than these are classes or cases, not places to look in


class Locator:
    """Matches paths to files through folder listings, forgiving what Windows and macOS forgive."""

    def __init__(self) -> None:
        self._names = functools.cache(_listed)
        self._forgiving = functools.cache(lambda folder: _by_loose_name(self._names(folder)))
        self._folder: Callable[[str, str], str] = functools.cache(self._find_folder)

    def resolve(
        self, file: str, paths: Sequence[str], starts: Sequence[str], hint: str
    ) -> tuple[str, list[str]]:
        """The folder that `paths` start from, and each one's name within it.

        The folder is in the first of `starts` or a few levels below it, or else in or just below the second.
        `hint` names the folder that wins among equals: the list's domain.
        """
        paths = [_normal(path) for path in paths]
        base, dropped = self._best_base(file, paths, starts, hint)
        return base, [self._locate(base, path[dropped:])[0] for path in paths]

    def _best_base(self, file: str, paths: list[str], starts: Sequence[str], hint: str) -> tuple[str, int]:
        sample = paths[:: max(1, len(paths) // _SAMPLE)]
        # Only folders that all paths have in common can be dropped, or two files could become one.
        first, last = min(paths), max(paths)
        cuts = [
            0,
            *(i + 1 for i, letter in enumerate(first) if letter == "/" and last.startswith(first[: i + 1])),
        ]
        for start, depth in zip(starts, (3, 1), strict=False):
            hits, bases, cut = max(self._fits(sample, cuts, start, depth, hint), key=lambda fit: fit[0])
            if hits:
                return _only(bases, file, paths[0]), cut
        raise DataError(
            f"The images that {file} names, such as {paths[0]}, are not in or below {' or '.join(starts)}. "
            "Set data.root to the folder of images, and data.lists to the list."
        )

    def _fits(
        self, sample: list[str], cuts: list[int], start: str, depth: int, hint: str
    ) -> Iterator[tuple[int, list[str], int]]:
        """(paths found, the folders that find so many, characters dropped), until one finds most paths."""
        for cut, bases in itertools.product(cuts, self._candidates(start, depth, hint)):
            hits = {base: sum(self._locate(base, path[cut:])[1] for path in sample) for base in bases}
            most = max(hits.values(), default=0)
            yield most, [base for base in bases if hits[base] == most], cut
            if 2 * most > len(sample):
                return

    def _candidates(self, start: str, depth: int, hint: str) -> Iterator[list[str]]:
        """Groups of equally likely folders, the likeliest first."""
        level = [start]
        for below in range(depth + 1):
            if below:
                level = [path for folder in level for path in self._subfolders(folder)]
            yield [folder for folder in level if class_key(os.path.basename(folder)) == class_key(hint)]
            if len(level) > _SUBFOLDERS:
                return
            yield level

    def _subfolders(self, folder: str) -> list[str]:
        names = (name for name in self._names(folder) if not name.lower().endswith(IMAGE_SUFFIXES))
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
        return name if name in self._names(folder) else self._forgiving(folder).get(class_key(name))


def _normal(path: str) -> str:
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path


def _listed(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder))
    except (OSError, ValueError):
        return frozenset()


def _by_loose_name(names: frozenset[str]) -> dict[str, str | None]:
    """Names in any case, and images without their extension. None where two would match."""
    matches: dict[str, str | None] = {}
    for name in names:
        stem = [os.path.splitext(name)[0]] if name.lower().endswith(IMAGE_SUFFIXES) else []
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
