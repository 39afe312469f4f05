"""Finds the files that a table names, although it was written on another machine or for another folder.

A path means the file that it leads to. If there is none, it means the image whose path ends most like it.
"""

import collections
import functools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Iterable, Sequence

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


def locate(
    rows: Manifest, file: str, starts: Sequence[str], below: Sequence[str], is_strict: bool = False
) -> Manifest:
    """The rows of the table `file` with absolute paths, whether or not each file exists.

    The paths lead from one of `starts`, or else to images anywhere in the first folder of `below` that has
    any. Paths that name another folder are refused if they may mean other images, or if it `is_strict`.
    """
    typed = strings(rows["path"])
    folder_at = functools.cache(_folder_at)

    def exact(start: str, path: str) -> str:  # a file's name may itself hold a backslash
        for head, slash, name in (path.rpartition("/"), normal(path).rpartition("/")):
            folder, names = folder_at(start, head + slash)
            if name in names:
                return folder + name
        return ""

    sample = typed[:: len(typed) // 100 + 1]
    start = max(starts, key=lambda start: sum(bool(exact(start, path)) for path in sample))
    found = [exact(start, path) for path in typed]
    if any(found):
        rows = rows.replace(store=Store(absolute(start)))
        return (
            rows.replace(path=found)
            if all(found)
            else _Search(rows, file, absolute(start), found).located(False)
        )
    for root in below:
        located = _Search(rows, file, root, found).located(is_strict)
        if located.store.root:
            return located
    raise NotFound(
        f"The images that {file} names, such as {typed[0]}, are not in or below {below[0]}. Set data.root to "
        "the folder of images, and data.lists to the list (or give --lists)."
    )


def _folder_at(start: str, folder: str) -> tuple[str, frozenset[str]]:
    whole = posixpath.join(absolute(os.path.join(start, folder)), "")
    try:
        return whole, frozenset(os.listdir(whole))
    except (OSError, ValueError):
        return whole, frozenset()


def _levels(folder: str) -> tuple[str, ...]:
    return tuple(class_key(name) for name in folder.split("/") if name.strip("."))


def _telling(levels: Iterable[str]) -> list[str]:
    """The folders that may tell one set of images from another."""
    return [name for name in levels if not is_filler(name) and not part_of(name)]


class _Search:
    """Looks for one table's images below `root`, in any letter case and with or without their extensions."""

    def __init__(self, rows: Manifest, file: str, root: str, found: Sequence[str]) -> None:
        self.rows, self.file, self.root, self.found = rows, file, root, found
        self.homes: dict[str, dict[str, str]] = collections.defaultdict(dict)  # name -> folder -> file
        self.endings: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
        for folder, names in scan(root).images.items():
            levels = _levels(f"{root}/{folder}")
            for first in range(len(levels) + 1):
                self.endings[levels[first:]].add(folder)
            for name in names:
                self.homes[class_key(stem(name))][folder] = name
        self.folders = functools.cache(self._folders)

    def located(self, is_strict: bool) -> Manifest:
        rows = self.rows
        moves = {}
        paths = []
        columns = (strings(rows[role]) for role in ("path", "domain", "split", "label"))
        for known, typed, *hints in zip(self.found, *columns, strict=True):
            written, _, name = normal(typed).rpartition("/")
            folder, own = (None, "") if known else self._image(written, name, hints)
            if own:
                moves[written] = folder
            paths.append(
                known
                or absolute(
                    posixpath.join(
                        self.root, *([folder, own or name] if folder is not None else [normal(typed)])
                    )
                )
            )
        for written, folder in moves.items():
            rows = self._checked_move(rows, written, folder or "", is_strict)
        return rows.replace(path=paths, store=Store(self.root) if moves else rows.store)

    def _folders(self, written: str) -> set[str]:
        """Those that end most like a written folder and, among those, the ones that the table points to."""
        levels = _levels(_UPLOADS.sub("", written))
        folders = next(
            (self.endings[levels[i:]] for i in range(len(levels) + 1) if levels[i:] in self.endings), set()
        )
        beside = os.path.relpath(os.path.dirname(self.file), self.root)
        for hint in (*beside.split(os.sep), *list_name(self.file)):
            folders = _preferring(folders, hint)
        return folders

    def _image(self, written: str, name: str, hints: Sequence[str]) -> tuple[str | None, str]:
        """The folder and the name of the image that a row means. The name is "" if there is none."""
        key = stem(name)
        homes = self.homes.get(class_key(key)) or self.homes.get(class_key(UPLOAD_HASH.sub("", key)), {})
        fitting = self.folders(written)
        folders = homes.keys() & fitting
        for hint in hints:
            folders = _preferring(folders, hint)
        if len(folders) > 1:
            meant = listed((f"{folder}/{homes[folder]}" for folder in sorted(folders)), 2, " or ")
            raise DataError(f"{self.file}: {name} may be {meant}. Write whole paths.")
        if not folders:
            return (min(fitting) if len(fitting) == 1 else None), ""
        return min(folders), homes[min(folders)]

    def _checked_move(self, rows: Manifest, written: str, folder: str, is_strict: bool) -> Manifest:
        """Sites often number their files alike, so finding `cat/0.jpg` in some other folder proves little."""
        theirs = _telling(_levels(_UPLOADS.sub("", written)))
        ours = _telling(_levels(f"{self.root}/{folder}"))
        shared = len(os.path.commonprefix([theirs[::-1], ours[::-1]]))  # noqa: RUF071
        depth = len(_telling(_levels(folder)))
        is_another_subfolder = shared < depth
        name = class_key(list_name(self.file)[0])
        is_moved = shared < min(len(theirs), depth + 1) and (
            is_strict or shared < 2 or name == theirs[-shared - 1]
        )
        is_a_sibling = not re.match(r"/|\.\.|\w:", written) and not self.file.startswith(f"{self.root}/")
        if is_moved and (is_strict or is_another_subfolder or is_a_sibling):
            raise NotFound(
                f"{self.file} names {written}/, which does not exist. {self.root}/{folder} has files of the "
                "same names, but each may be another image. Give the folder that the table was made for or, "
                "if that has only been renamed, correct the paths."
            )
        if is_moved or (is_another_subfolder and written and name and name not in ours):
            return rows.warning(self.file, f"its images are read from {self.root}/{folder}")
        return rows


def _preferring(folders: set[str], hint: str) -> set[str]:
    """Those with a level that the hint names, if there are any."""
    if len(folders) < 2 or not hint:
        return folders
    key = class_key(hint)
    return {
        each for each in folders if any(key in (name, part_of(name)) for name in _levels(each))
    } or folders
