"""Which of a folder's images a file means, when it gives their paths, names or ids."""

import functools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Sequence

from dgjax.data.readers.walk import Tree, is_image

UPLOAD_HASH = re.compile(r"^[0-9a-f]{8}-")  # what Label Studio puts before the name of an uploaded file


def normal(path: str) -> str:
    """A path with forward slashes. Of a web address or a labelling tool's link, the file that it serves."""
    path = path.replace("\\", "/")
    if "?d=" in path:
        path = urllib.parse.unquote(path.partition("?d=")[2])
    elif "://" in path:
        path = urllib.parse.unquote(re.sub(r"^.*?://[^/]*|\?.*", "", path))
    return posixpath.normpath(path) if "./" in path or "//" in path else path


class Mentions:
    """Knows an image by the end of its path, in any case and with or without its extension."""

    def __init__(self, tree: Tree, name: str | None = None) -> None:
        self.tree = tree
        self.name = os.path.basename(tree.root) if name is None else name  # as files outside it call the tree
        self.count = sum(map(len, tree.images.values()))
        self._fitting = functools.cache(self._find_folders)

    @functools.cached_property
    def _names(self) -> dict[str, dict[str, str]]:
        return {folder: {_stem(name): name for name in names} for folder, names in self.tree.images.items()}

    @functools.cached_property
    def _home(self) -> dict[str, str | None]:
        """The folder that holds each name, or None if several do."""
        home: dict[str, str | None] = {}
        for folder, names in self._names.items():
            for stem in names:
                home[stem] = None if stem in home else folder
        return home

    @functools.cached_property
    def words(self) -> set[str]:
        """The names of the images' folders, and the words in those names."""
        levels = {level for folder in (self.name, *self.tree.images) for level in folder.split("/")}
        return levels | {word for level in levels for word in level.split()}

    def _key(self, path: str) -> str:
        stem = _stem(path.rpartition("/")[2])
        return stem if stem in self._home else UPLOAD_HASH.sub("", stem)

    def _is_inside(self, file: str) -> bool:
        return not self.name or file.startswith(os.path.join(self.tree.root, ""))

    def knows(self, path: str) -> bool:
        """Whether any image has this file name."""
        return self._key(path) in self._home

    def are_meant(self, path: str, file: str) -> bool:
        """A file outside the tree may be about other images, so there the name is not enough."""
        return self.knows(path) and (self._is_inside(file) or len(self.find(path, file)) == 1)

    def find(self, path: str, file: str, hints: Sequence[str] = ()) -> list[str]:
        """The images that `path`, written in `file`, may be. `hints` name folders that decide a tie."""
        folder, _, name = path.rpartition("/")
        stem = self._key(name)
        if stem not in self._home:
            return []
        inside = self._is_inside(file)
        folders = [self._home[stem]]
        if folders == [None] or (folder and not inside and not UPLOAD_HASH.match(name)):
            fitting = self._fitting(folder, os.path.dirname(file), inside)
            folders = [each for each in fitting if stem in self._names[each]]
        found = [f"{each}/{self._names[each][stem]}".lstrip("/") for each in folders if each is not None]
        for hint in hints:
            found = [each for each in found if hint in each.split("/")] or found
        return found

    def _find_folders(self, folder: str, beside: str, inside: bool) -> list[str]:
        """From outside the tree, a longer path must name the tree too, or it may mean another data set."""
        exact = os.path.relpath(os.path.join(beside, folder), self.tree.root).replace(os.sep, "/")
        if exact.removesuffix(".") in self.tree.images:
            return [exact.removesuffix(".")]
        written = _ending(folder.lstrip("./"))
        top = "" if inside else self.name
        return [
            each
            for each in self.tree.images
            if _ending(self.tree.root, each).endswith(written) or written.endswith(_ending(top, each))
        ]


def _ending(*levels: str) -> str:
    return "".join(f"/{level}" for level in levels if level).replace(os.sep, "/").casefold() + "/"


def _stem(name: str) -> str:
    return (os.path.splitext(name)[0] if is_image(name) else name).casefold()
