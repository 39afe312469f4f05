"""Finds the files that a table names, although it was written on another machine or for another folder.

A path means the file that it leads to. If there is none, it means the image whose path ends most like it.
"""

import collections
import functools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Sequence

from dgjax.data.manifest import Manifest, Store, strings
from dgjax.data.names import class_key, is_filler, list_name, part_of
from dgjax.data.readers.walk import absolute, scan, stem
from dgjax.errors import DataError
from dgjax.runtime.words import listed

UPLOAD_HASH = re.compile(r"^[0-9a-f]{8}-")  # what Label Studio puts before the name of an uploaded file
_UPLOADS = re.compile(r"^.*/upload(/\d+)?$")  # and its own folder


class NotFound(DataError):
    """A table whose images are not where they were looked for."""


def normal(path: str) -> str:
    """A path with forward slashes. Of a web address or a labelling tool's link, the file that it serves."""
    path = path.strip().replace("\\", "/")
    if "?d=" in path:
        return urllib.parse.unquote(path.partition("?d=")[2])
    return urllib.parse.unquote(re.sub(r"^.*?://[^/]*|\?.*", "", path)) if "://" in path else path


def locate(rows: Manifest, file: str, starts: Sequence[str], root: str, is_strict: bool = False) -> Manifest:
    """The rows of the table `file` with absolute paths, whether or not each file exists.

    The paths lead from one of `starts`, or else to images below `root`. If the folder above `root` is among
    `starts`, they may also be beside `root`. With `is_strict`, no path may name another folder.
    """
    typed = strings(rows["path"])
    sample = typed[:: len(typed) // 100 + 1]
    listing = functools.cache(_listing)

    def exact(start: str, path: str) -> str:
        head, slash, name = path.rpartition("/")
        folder, names = listing(start, head + slash)
        if name in names:  # which may itself hold a backslash
            return folder + names[name]
        return exact(start, normal(path)) if normal(path) != path else ""

    hits = {start: sum(bool(exact(start, path)) for path in sample) for start in starts}
    start = max(starts, key=hits.__getitem__)
    found = [exact(start, path) for path in typed] if hits[start] else [""] * len(typed)
    if all(found):
        return rows.replace(path=found, store=Store(start))
    if any(found):
        below = (
            start if start.startswith(root) else os.path.commonpath(map(os.path.dirname, filter(None, found)))
        )
        return _Search(file, below).locate(rows, found, is_strict).replace(store=Store(start))
    located = _Search(file, root).locate(rows, found, is_strict)
    if not located.store.root and (parent := os.path.dirname(root)) in starts and not is_strict:
        names = [name for name in listing(parent, "")[1] if os.path.isdir(f"{parent}/{name}")]
        near = [name for name in names if is_filler(name) or exact(f"{parent}/{name}", typed[0])]
        located = _Search(file, parent, near).locate(rows, found, is_strict)
    if not located.store.root:
        raise NotFound(
            f"The images that {file} names, such as {typed[0]}, are not in or below {root}. Set data.root to "
            "the folder of images, and data.lists to the list (or give --lists)."
        )
    return located


def _listing(start: str, folder: str) -> tuple[str, dict[str, str]]:
    """A folder's absolute path, and its files by each name that they go by."""
    whole = posixpath.join(absolute(os.path.join(start, folder)), "")
    try:
        names = os.listdir(whole)
    except (OSError, ValueError):
        names = []
    return whole, _by_name(names)


def _by_name(names: Sequence[str]) -> dict[str, str]:
    """An image also goes by its name without the extension, unless another has that too."""
    stems = list(map(stem, names))
    counts = collections.Counter(stems)
    unique = {own: name for own, name in zip(stems, names, strict=True) if counts[own] == 1}
    return unique | {name: name for name in names}


def _levels(folder: str) -> tuple[str, ...]:
    return tuple(class_key(name) for name in _UPLOADS.sub("", folder).split("/") if name.strip("."))


def _telling(folder: str) -> list[str]:
    """The levels that may tell one set of images from another, the innermost first."""
    return [name for name in reversed(_levels(folder)) if not is_filler(name) and not part_of(name)]


def _preferring(folders: set[str], hints: Sequence[str]) -> set[str]:
    """Those with a level that each hint names, where there are any."""
    for key in (class_key(hint) for hint in hints if hint and len(folders) > 1):
        named = {each for each in folders if any(key in (name, part_of(name)) for name in _levels(each))}
        folders = named or folders
    return folders


class _Search:
    """Looks for a table's images in some `subfolders` of `root`, in any letter case."""

    def __init__(self, file: str, root: str, subfolders: Sequence[str] = ("",)) -> None:
        self.file, self.root = file, root
        self.files: dict[str, dict[str, str]] = {}  # in each folder, by the names that they go by
        self.endings: dict[tuple[str, ...], set[str]] = collections.defaultdict(set, {(): set()})
        for top in subfolders:
            for inner, names in scan(os.path.join(root, top)).images.items():
                folder = f"{top}/{inner}".strip("/")
                self.files[folder] = _by_name(names)
                levels = tuple(map(class_key, f"{root}/{folder}".strip("/").split("/")))
                for first in range(len(levels) + 1):
                    self.endings[levels[first:]].add(folder)
        self.fitting = functools.cache(self._fitting)

    @functools.cached_property
    def homes(self) -> dict[str, list[tuple[str, str]]]:
        """The folders and files that go by each name, however it is spelled."""
        homes = collections.defaultdict(list)
        for folder, files in self.files.items():
            for alias, name in files.items():
                homes[class_key(alias)].append((folder, name))
        return homes

    def locate(self, rows: Manifest, found: Sequence[str], is_strict: bool) -> Manifest:
        """Those that were not `found` before. If it finds any, the result's store is at `root`."""
        paths = list(found)
        moves: dict[str, str] = {}
        for i, (typed, *hints) in enumerate(rows.rows("path", "domain", "split", "label")):
            if not paths[i]:
                written, _, name = normal(typed).rpartition("/")
                image = self._image(written, name, hints)
                paths[i] = (
                    f"{self.root}/{image}" if image else absolute(os.path.join(self.root, normal(typed)))
                )
                if image and written not in moves:
                    moves[written] = posixpath.dirname(image)
        for written, folder in moves.items():
            rows = self._checked_move(rows, written, folder, is_strict).replace(store=Store(self.root))
        return rows.replace(path=paths)

    def _fitting(self, written: str) -> set[str]:
        """The folders that end most like a written one, and that the table's name and place point to."""
        levels = _levels(written)
        ending = next(levels[first:] for first in range(len(levels) + 1) if levels[first:] in self.endings)
        beside = os.path.relpath(os.path.dirname(self.file), self.root).split(os.sep)
        domain, split = list_name(self.file)
        own = _preferring(self.endings[()], [domain]) if ending == levels else self.endings[()]
        return _preferring(self.endings[ending] & own, [*beside, domain, split])

    def _image(self, written: str, name: str, hints: Sequence[str]) -> str:
        fitting = self.fitting(written)
        if len(fitting) == 1 and (own := self.files[min(fitting)].get(name)):  # as nearly always
            return posixpath.join(min(fitting), own)
        homes = dict(
            self.homes.get(class_key(name)) or self.homes.get(class_key(UPLOAD_HASH.sub("", name)), [])
        )
        folders = _preferring(homes.keys() & fitting, hints)
        images = sorted(posixpath.join(folder, homes[folder]) for folder in folders)
        if len(images) > 1:
            raise DataError(f"{self.file}: {name} may be {listed(images, 2, ' or ')}. Write whole paths.")
        return "".join(images)

    def _checked_move(self, rows: Manifest, written: str, folder: str, is_strict: bool) -> Manifest:
        """Sites often number their files alike, so finding `cat/0.jpg` in some other folder proves little."""
        theirs, ours = _telling(written), _telling(f"{self.root}/{folder}")
        shared = len(os.path.commonprefix([theirs, ours]))  # noqa: RUF071
        depth = len(_telling(folder))
        domain = class_key(list_name(self.file)[0])
        names_another = shared < len(theirs) and shared <= depth
        is_moved = names_another and (is_strict or shared < 2 or theirs[shared] == domain)
        is_a_sibling = not re.match(r"/|\.\.|\w:", written) and not self.file.startswith(f"{self.root}/")
        if is_moved and (is_strict or shared < depth or is_a_sibling):
            raise NotFound(
                f"{self.file} names {written}/, which does not exist. {self.root}/{folder} has files of the "
                "same names, but each may be another image. Give the folder that the table was made for or, "
                "if that has only been renamed, correct the paths."
            )
        if is_moved or (written and shared < min(depth, 2) and domain and domain not in ours):
            return rows.warning(self.file, f"its images are read from {self.root}/{folder}")
        return rows
