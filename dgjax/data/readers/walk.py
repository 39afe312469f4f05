"""Lists the files under a folder, without what operating systems and notebooks leave there."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dgjax.data.pixels.decode import format_of
from dgjax.data.problems import Problem
from dgjax.errors import DataError
from dgjax.runtime.console import progress
from dgjax.runtime.storage import PathLike
from dgjax.runtime.words import listed

IMAGE_SUFFIXES = (
    *(".jpg", ".png", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
)
IMAGE_ENDING = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
# Never opened to see whether they are images after all. Camera raw files would pass for TIFF.
_OTHER_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".xml", ".xmp", ".md", ".yaml", ".yml"),
    *(".py", ".ipynb", ".npy", ".mat"),
    *(".psd", ".cr2", ".nef", ".arw", ".dng", ".bak", ".tmp", ".part", ".crdownload", "~"),
)
_DICOM = (".dcm", ".dicom", ".ima")
_PICTURES_UNREAD = (
    *(".nii", ".nii.gz", ".svs", ".ndpi", ".svg", ".pdf", ".eps", ".psd"),
    *(".cr2", ".nef", ".arw", ".dng", ".exr", ".jxl"),
)
_JUNK = (
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "system volume information"),
    *("lost+found", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
)


class Tree(NamedTuple):
    """A folder's content. Paths are relative to `root` and use forward slashes."""

    root: str
    images: dict[str, list[str]]  # folder -> the names of the images directly in it, if there are any
    others: list[str]
    problems: list[Problem]

    def path(self, folder: str) -> str:
        """With a slash at its end."""
        return posixpath.join(self.root, folder, "")

    @property
    def size(self) -> int:
        return sum(map(len, self.images.values()))

    @property
    def other_files(self) -> list[str]:
        """The topmost first."""
        return [f"{self.root}/{path}" for path in sorted(self.others, key=lambda path: path.count("/"))]


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def absolute(path: PathLike) -> str:
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _JUNK or name.endswith("Zone.Identifier")


def scan(root: str) -> Tree:
    tree = Tree(root, {}, [], [])
    with progress(desc="Listing files", unit=" files") as bar:
        for folder, images, others in _walk(root, "", (os.path.realpath(root),), tree.problems):
            if images:
                tree.images[folder.rstrip("/")] = images
            tree.others.extend(folder + name for name in others)
            bar.update(len(images) + len(others))
    return tree


def find_images(paths: PathLike | Iterable[PathLike]) -> Iterator[str]:
    """The given files, and the images under the given folders in sorted order, one folder at a time."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    expanded = [os.path.expanduser(path) for path in given]
    for path in expanded:
        if not os.path.exists(path):
            raise DataError(f"{path} does not exist. Give image files, or folders that hold some.")
    return (image for path in expanded for image in _images_under(path))


def _images_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    else:
        for folder, images, _ in _walk(path, "", (os.path.realpath(path),), []):
            yield from (os.path.join(path, folder + name) for name in images)


def _walk(
    root: str, folder: str, above: tuple[str, ...], problems: list[Problem]
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields (folder, images, other files). `above` holds the real paths that led here, to stop at loops."""
    folders, images, others = _entries(os.path.join(root, folder), problems)
    yield folder, images, others
    for name in folders:
        path = os.path.join(root, folder, name)
        real = os.path.realpath(path) if os.path.islink(path) else os.path.join(above[-1], name)
        if any(os.path.join(visited, "").startswith(os.path.join(real, "")) for visited in above):
            problems.append(Problem(path, "left out: a link back to a folder above it"))
        elif (
            os.path.islink(path) and os.path.dirname(real) == above[-1] and os.path.basename(real) in folders
        ):
            problems.append(Problem(path, f"left out: another name for {os.path.basename(real)}"))
        else:
            yield from _walk(root, f"{folder}{name}/", (*above, real), problems)


def _entries(path: str, problems: list[Problem]) -> tuple[list[str], list[str], list[str]]:
    """The sorted names of the folders, images and other files in one folder."""
    try:
        with os.scandir(path) as listing:
            entries = [entry for entry in listing if not is_junk(entry.name)]
    except OSError as error:
        raise DataError(
            f"Cannot list {path}: {error.strerror}. Make it readable, or move it away."
        ) from error
    folders, images = [], []
    others: list[str] = []
    for entry in entries:
        named_as_image = is_image(entry.name)
        if entry.is_symlink() and not os.path.exists(entry):
            if named_as_image:
                images.append(entry.name)  # so that it is named with the other unreadable images
            else:
                problems.append(Problem(entry.path, "left out: a link to something that does not exist"))
        elif entry.is_dir():
            folders.append(entry.name)
        elif entry.is_file():
            (images if named_as_image or _starts_as_image(entry.path) else others).append(entry.name)
    return sorted(folders), sorted(images), sorted(others)


def _starts_as_image(path: str) -> bool:
    if path.lower().endswith(_OTHER_SUFFIXES):
        return False
    try:
        with open(path, "rb") as file:
            return format_of(file.read(16)) is not None
    except OSError:
        return False


def nothing_in(tree: Tree) -> str:
    for path, kind in unread_pictures(tree).items():
        return (
            f"{tree.root} holds {kind} files, such as {path}. Convert them to PNG or JPEG, in the same "
            "folders."
        )
    holds = f"It holds {listed(tree.others, 3)}." if tree.others else "It has no files."
    return (
        f"Found no images in {tree.root}. {holds} Expected <domain>/<class>/<image>, an archive or a table."
    )


def unread_pictures(tree: Tree) -> dict[str, str]:
    """The format of each file that a person may have meant as an example, unlike a note or an annotation."""
    kinds = {}
    for path in tree.others:
        if path.lower().endswith(_PICTURES_UNREAD):
            kinds[path] = os.path.splitext(path.removesuffix(".gz"))[1][1:].upper()
        elif path.lower().endswith(_DICOM) or _starts_as_dicom(os.path.join(tree.root, path)):
            kinds[path] = "DICOM"
    return kinds


def _starts_as_dicom(file: str) -> bool:
    """Scanners name these with no extension, or with numbers alone."""
    if os.path.splitext(file)[1][1:2].isalpha() or not os.access(file, os.R_OK):
        return False
    with open(file, "rb") as opened:
        return opened.read(132)[128:] == b"DICM"
