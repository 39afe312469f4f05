"""Finds the files that a table names, although it was written on another machine or for another folder."""

import collections
import functools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dgjax.data.manifest import Files, Manifest, strings
from dgjax.data.names import class_key, is_filler, list_name, part_of
from dgjax.data.problems import Problem
from dgjax.data.readers.walk import absolute, is_image, is_junk, scan, stem
from dgjax.errors import DataError
from dgjax.runtime.words import listed

UPLOAD_HASH = re.compile(r"^[0-9a-f]{8}-")  # what Label Studio puts before the name of an uploaded file
_UPLOADS = re.compile(r"^.*/upload/(\d+/)?")  # and its own folder
_SAMPLE = 25
_SUBFOLDERS = 64  # more than these are classes or cases, not places to look in


class NotFound(DataError):
    """A table whose images are not where they were looked for."""


class Search(NamedTuple):
    """Where a table's paths may start."""

    below: Sequence[str]  # in the first or up to three levels down, or else in the second or one level down
    exactly: Sequence[str] = ()  # tried first, for the paths as they are
    is_strict: bool = False  # paths that name another folder are refused, whatever else is there


def normal(path: str) -> str:
    """A path with forward slashes. Of a web address or a labelling tool's link, the file that it serves."""
    path = path.strip().replace("\\", "/")
    if "?d=" in path:
        path = urllib.parse.unquote(path.partition("?d=")[2])
    elif "://" in path:
        path = urllib.parse.unquote(re.sub(r"^.*?://[^/]*|\?.*", "", path))
    return posixpath.normpath(path) if "./" in path or "//" in path else path


def locate(rows: Manifest, file: str, search: Search) -> Manifest:
    """The rows of the table `file` with absolute paths, whether or not each file exists."""
    disk = _Disk(file, rows.distinct("domain"))
    starts = [*search.exactly, *search.below]
    paths = [disk.spelled(path, starts) for path in strings(rows["path"])]
    sample = paths[:: max(1, len(paths) // _SAMPLE)]
    for start in search.exactly:
        if 2 * disk.hits(start, sample) > len(sample):
            return rows.replace(path=[disk.find(start, path)[0] for path in paths], store=Files(start))

    start, cut, bases = disk.likeliest(sample, _cuts(paths), search.below)
    found = [disk.find(bases[0], path[cut:]) for path in paths] if len(bases) == 1 else []
    is_plain = found and all(exists for _, exists in found) and len(set(paths)) == len(paths)
    are_names = not any("/" in _UPLOADS.sub("", path) for path in sample)
    if are_names and not is_plain and (by_name := _by_name(rows, paths, file, start, len(bases) == 1)):
        return rows.replace(path=by_name, store=Files(start))
    if not bases:
        raise NotFound(
            f"The images that {file} names, such as {paths[0]}, are not in or below "
            f"{' or '.join(search.below)}. Set data.root to the folder of images, and data.lists to the list "
            "(or give --lists)."
        )
    if len(bases) > 1:
        raise DataError(
            f"The paths in {file}, such as {paths[0]}, fit both {bases[0]} and {bases[1]}. Set data.root to "
            "the right one, and data.lists to the list."
        )
    rows = rows.replace(path=[path for path, _ in found], store=Files(bases[0]))
    return _checked_move(rows, disk, paths[0], cut, start, search.is_strict)


def _cuts(paths: list[str]) -> list[int]:
    """How much can be dropped from each path: only folders that all share, or two files could become one."""
    shared = os.path.commonprefix([min(paths), max(paths)])  # noqa: RUF071
    return [0, *(i + 1 for i, letter in enumerate(shared) if letter == "/")]


def _by_name(rows: Manifest, paths: list[str], file: str, start: str, may_tie: bool) -> list[str]:
    """Images given by name alone, wherever they lie. A row's domain, split and label decide a tie."""
    homes = collections.defaultdict(list)
    for folder, names in scan(start).images.items():
        for name in names:
            homes[stem(name).casefold()].append(f"{folder}/{name}".lstrip("/"))
    found = []
    for path, *hints in zip(
        paths, *(strings(rows[role]) for role in ("domain", "split", "label")), strict=True
    ):
        name = stem(path.rpartition("/")[2]).casefold()
        own = homes.get(name) or homes.get(UPLOAD_HASH.sub("", name), [])
        for hint in hints:
            own = [each for each in own if hint in each.split("/")] or own
        if len(own) > 1 and may_tie:
            return []
        if len(own) > 1:
            raise DataError(f"{file}: {path} may be {listed(own, 2, ' or ')}. Write whole paths.")
        found.append(own[0] if own else "")
    return [f"{start}/{own or path}" for own, path in zip(found, paths, strict=True)] if any(found) else []


def _checked_move(
    rows: Manifest, disk: "_Disk", path: str, cut: int, start: str, is_strict: bool
) -> Manifest:
    """Sites often number their files alike, so finding `cat/0.jpg` in some folder proves little."""
    base = rows.store.root
    dropped = _telling_levels(_UPLOADS.sub("", path[:cut]))
    kept = _telling_levels(posixpath.dirname(path[cut:]))
    is_a_guess = any(
        not disk.is_named(level) and level not in dropped for level in _telling_levels(base[len(start) :])
    )
    is_moved = bool(dropped) and dropped[-1:] != _telling_levels(base)[-1:]
    is_vague = len(kept) < 2 and not any(map(disk.is_named, kept))  # a domain and a class say enough
    is_a_sibling = not re.match(r"/|\.\.|\w:", path) and not disk.file.startswith(f"{base}/")
    if is_moved and (is_strict or (is_vague and (is_a_guess or is_a_sibling))):
        raise NotFound(
            f"{disk.file} names {path}, which does not exist. {base}/{path[cut:]} does, but may be another "
            f"image. Give the folder that the table was made for or, if that has only been renamed, remove "
            f"{path[:cut]} from its paths."
        )
    if is_vague and not os.path.isabs(path[cut:]) and (is_moved or (is_a_guess and disk.names)):
        return rows.noting(problems=[Problem(disk.file, f"{path} is read from {base}, and so on")])
    return rows.noting(f"Paths that start with {path[:cut]} are read from {base}") if cut else rows


def _telling_levels(path: str) -> list[str]:
    """The folders in a path that may tell one set of images from another."""
    return [
        class_key(name)
        for name in path.split("/")
        if name.strip(".") and not is_filler(name) and not part_of(name)
    ]


class _Disk:
    """Matches one table's paths to files, forgiving what Windows and macOS forgive."""

    def __init__(self, file: str, domains: Sequence[str]) -> None:
        name, self.part = list_name(file)
        self.file = file
        self.names = {class_key(each) for each in [name, *(domains if len(domains) == 1 else ())] if each}
        self._listing = functools.cache(_listing)
        self._loose = functools.cache(lambda folder: _by_loose_name(self._listing(folder)))
        self._folder = functools.cache(self._find_folder)

    def is_named(self, folder: str) -> bool:
        """Whether a folder is called as the table's images would be."""
        name = os.path.basename(folder)
        own = self.names or {class_key(os.path.basename(os.path.dirname(self.file)))}
        return class_key(name) in own or part_of(name) == self.part != ""

    def spelled(self, path: str, starts: Sequence[str]) -> str:
        """A file's name may itself hold a backslash or end in a space."""
        tidy = normal(path)
        folder, _, name = path.rpartition("/")
        is_literal = tidy != path and any(
            name in self._listing(os.path.join(each, folder)) for each in starts
        )
        return path if is_literal and not path.startswith("./") else tidy

    def find(self, base: str, path: str) -> tuple[str, bool]:
        """The absolute path as the disk spells it, and whether it is there."""
        head, slash, name = path.rpartition("/")
        folder = self._folder(base, head + slash)
        if name in self._listing(folder):
            return folder + name, True
        loose = self._loose(folder)
        found = loose.get(class_key(name)) or loose.get(class_key(UPLOAD_HASH.sub("", name)))
        return folder + (found or name), found is not None

    def _find_folder(self, base: str, folder: str) -> str:
        whole = os.path.join(base, folder)
        is_plain = folder in ("", "/") or os.path.isdir(whole)
        return (absolute(whole) if is_plain else self.find(base, folder[:-1])[0]).rstrip("/") + "/"

    def hits(self, base: str, paths: Sequence[str]) -> int:
        return sum(self.find(base, path)[1] for path in paths)

    def likeliest(
        self, sample: list[str], cuts: list[int], below: Sequence[str]
    ) -> tuple[str, int, list[str]]:
        """Which of `below` holds the images, how much to cut from each path, and the best folders."""
        for start, depth in zip(below, (3, 1), strict=False):
            for cut in cuts:
                most, best = 0, []
                for bases, is_named in self._candidates(start, depth):
                    hits = {base: self.hits(base, [path[cut:] for path in sample]) for base in bases}
                    if max(hits.values(), default=0) > most:
                        most = max(hits.values())
                        best = [base for base in bases if hits[base] == most]
                        if 2 * most > len(sample) or is_named:
                            break
                if best:
                    return start, cut, list({os.path.realpath(base): base for base in best}.values())
        return below[0], 0, []

    def _candidates(self, start: str, depth: int) -> Iterator[tuple[list[str], bool]]:
        """Groups of equally likely folders, the likeliest first, and whether the table points to them."""
        if (beside := os.path.dirname(self.file)).startswith(os.path.join(start, "")):
            yield [beside], True
            near = self._subfolders(beside)
            yield [each for each in near if self.is_named(each) or is_filler(os.path.basename(each))], True
        level = [start]
        yield level, False
        for _ in range(depth):
            level = [path for folder in level for path in self._subfolders(folder)]
            yield list(filter(self.is_named, level)), True
            if len(level) > _SUBFOLDERS:
                return
            yield level, False

    def _subfolders(self, folder: str) -> list[str]:
        names = (name for name in self._listing(folder) if not is_image(name) and not is_junk(name))
        return sorted(filter(os.path.isdir, (posixpath.join(folder, name) for name in names)))


def _listing(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder))
    except (OSError, ValueError):
        return frozenset()


def _by_loose_name(names: frozenset[str]) -> dict[str, str | None]:
    """Names in any case, and images without their extension. None where two would match."""
    matches: dict[str, str | None] = {}
    for name in names:
        for key in {class_key(name), class_key(stem(name))}:
            matches[key] = None if key in matches else name
    return matches
