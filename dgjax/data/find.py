"""Chooses the reader for whatever a path holds."""

import dataclasses
import functools
import glob
import os
from collections.abc import Sequence

from dgjax import storage
from dgjax.data import terra, tfds
from dgjax.data.benchmarks import BENCHMARKS, Benchmark
from dgjax.data.folders import read_folders
from dgjax.data.listing import Files, LayoutError, Listing, Problem, some
from dgjax.data.lists import read_lists
from dgjax.data.parquet import read_parquet
from dgjax.data.tables import TABLE_SUFFIXES, labels_images
from dgjax.data.unpack import is_archive, mirror, unpack_archives
from dgjax.data.walk import IMAGE_SUFFIXES, Tree, scan
from dgjax.errors import DataError, unknown

_LIST_FOLDERS = ("splits", "lists", "image_list", "txt")
_MAX_LISTS = 500
_PREVIEWS = 10  # pictures for a README, which do not make a folder of archives a folder of images


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user said besides the path."""

    benchmark: Benchmark | None = None
    lists: str = ""  # the lists that say which images to use
    root: str = ""  # where the images are, if the path is a table, or the folder of prepared sets
    official: bool = False  # whether the data's own split is wanted, so that lists outrank folders


def find(path: str, request: Request) -> Listing:
    if folders := _prepared(path, request):
        return _read_prepared(folders, request)
    path = _narrow(_local(path), request.benchmark)
    if folders := tfds.prepared_folders(path):
        return _read_prepared(folders, request)
    if request.root and not request.lists:
        return read_lists(_lists_at(path), [_local(request.root)])
    if os.path.isdir(path) and not request.root:
        if request.lists and not _holds_packed(path):  # no need to list every image first
            return read_lists(_lists_at(_local(request.lists)), [path])
        return _read_folder(scan(path), request)
    if (is_archive(path) or _is_parquet(path)) and not request.root:
        return _read_packed([path], [], request)
    if request.lists:
        raise DataError(f"With data.lists, give one path for the images, and nothing else. {path} is extra.")
    return read_lists(_lists_at(path), _around(os.path.dirname(path)))


def _read_prepared(folders: Sequence[str], request: Request) -> Listing:
    if request.lists:
        raise DataError(
            f"data.lists cannot choose among the records of {folders[0]}. Prepare it with --lists."
        )
    return tfds.read_prepared(folders)


def _local(path: str) -> str:
    if storage.is_remote(path):
        return mirror(path)
    local = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(local):
        names = [benchmark.name for benchmark in BENCHMARKS]
        hint = (
            unknown("data set", path, [*names, "demo"])
            if path.replace("_", "").isalnum()
            else "Check the path."
        )
        raise DataError(f"{local} does not exist. {hint}")
    return local


def _prepared(path: str, request: Request) -> list[str]:
    """The sets that a TFDS name or a pattern stands for, such as `domainnet/*`."""
    name = path.removeprefix("tfds:")
    if name == path and (os.path.exists(path) or not ("*" in path or _in_tfds_folder(path, request))):
        return []
    home = request.root or tfds.default_folder()
    in_home = name if storage.is_remote(name) else os.path.join(home, name)
    for pattern in [in_home] if name != path else [name, in_home]:
        if folders := {folder for match in _matches(pattern) for folder in tfds.prepared_folders(match)}:
            return sorted(folders)
    raise DataError(
        f"No prepared TensorFlow Datasets set matches {name}, here or in {home}. Set data.root or "
        "TFDS_DATA_DIR to the folder that holds it. For ordinary folders, give the one above the domains."
    )


def _matches(pattern: str) -> list[str]:
    if storage.is_remote(pattern):
        return [mirror(pattern.removesuffix("/*"))]
    return glob.glob(os.path.abspath(os.path.expanduser(pattern)))


def _in_tfds_folder(name: str, request: Request) -> bool:
    folder = os.path.expanduser(os.path.join(request.root or tfds.default_folder(), name))
    return not os.path.isabs(name) and bool(tfds.prepared_folders(folder))


def _narrow(path: str, benchmark: Benchmark | None) -> str:
    """The benchmark's own folder or archive, if `path` holds several data sets, as DomainBed's does."""
    if not benchmark or not os.path.isdir(path) or not os.access(path, os.R_OK):
        return path
    own = [entry for entry in os.scandir(path) if benchmark.is_called(entry.name.split(".")[0])]
    unpacked = [entry for entry in own if entry.is_dir()] or [
        entry for entry in own if is_archive(entry.name)
    ]
    if len(unpacked) > 1:
        raise DataError(
            f"{path} holds {some(sorted(e.name for e in unpacked))}. Set data.root to one of them."
        )
    has_lists = any(name in _LIST_FOLDERS or name.endswith("_train.txt") for name in os.listdir(path))
    return unpacked[0].path if unpacked and not has_lists else path


def _read_folder(
    tree: Tree, request: Request, outside: Sequence[str] = (), unpacked: bool = False
) -> Listing:
    """Folders of domains and classes outrank the other files there, unless lists are asked for."""
    folders = _try_folders(tree)
    lists = [*outside, *_lists_among(tree)]
    others = [os.path.join(tree.root, path) for path in tree.others]
    packed = [*filter(_is_parquet, others)] or ([] if unpacked else [*filter(is_archive, others)])
    if packed and not _has_domains(folders) and sum(map(len, tree.images.values())) < _PREVIEWS:
        return _read_packed(packed, lists, request)
    if request.lists:
        return read_lists(_lists_at(_local(request.lists)), [tree.root])
    if terra.has_annotations(tree) and not _has_domains(folders):
        return terra.read_terra(tree)
    if folders:
        return _folders_or_lists(folders, lists, request)
    if lists:
        return read_lists(lists, [tree.root] if tree.images else _around(tree.root))
    if not tree.images:
        raise DataError(_nothing_in(tree))
    return read_folders(tree)  # which says what is wrong with them


def _folders_or_lists(folders: Listing, lists: Sequence[str], request: Request) -> Listing:
    root = folders.store.root
    if request.official and not any(row.part for row in folders.rows):
        lists = lists or _lists_beside(root)
        return read_lists(lists, [root]) if lists else folders
    if lists and request.benchmark and request.benchmark.defined_by_lists:
        return read_lists(lists, [root])
    if lists and not _has_domains(folders):
        listed = read_lists(lists, [root])
        # A table that only repeats the folders' classes may be a file of predictions.
        if _has_domains(listed) or not {row.label for row in listed.rows} <= {
            row.label for row in folders.rows
        }:
            return listed
    reason = "not used, since the folders give the labels; give its path to use it"
    unused = [Problem(file, reason) for file in lists if not file.lower().endswith(".txt")]
    return dataclasses.replace(folders, problems=folders.problems + unused)


def _has_domains(listing: Listing | None) -> bool:
    return listing is not None and bool(listing.rows[0].domain)


def _try_folders(tree: Tree) -> Listing | None:
    try:
        return read_folders(tree) if tree.images else None
    except LayoutError:
        return None


def _nothing_in(tree: Tree) -> str:
    holds = f"It holds {some(tree.others, 3)}." if tree.others else "It has no files."
    return (
        f"Found no images in {tree.root}. {holds} Expected <domain>/<class>/<image>, an archive, "
        "parquet files or a CSV."
    )


def _read_packed(files: Sequence[str], lists: Sequence[str], request: Request) -> Listing:
    if not _is_parquet(files[0]):
        return _read_archives(files, lists, request)
    listing = read_parquet(files)
    given = _lists_at(_local(request.lists)) if request.lists else lists if request.official else []
    return read_lists(given, [listing.store.root]) if given else listing


def _read_archives(files: Sequence[str], lists: Sequence[str], request: Request) -> Listing:
    folder, left_out = unpack_archives(files)

    def shown(text: str) -> str:  # people know the archive, not the cache
        return text.replace(folder, os.path.commonpath(files))

    try:
        listing = _read_folder(scan(folder), request, lists, unpacked=True)
    except DataError as error:
        raise DataError(shown(str(error))) from error
    store = listing.store
    if isinstance(store, Files):
        store = Files(store.root, shown(store.shown or store.root))
    problems = [Problem(*map(shown, problem)) for problem in listing.problems]
    layout = f"{some(map(os.path.basename, files))}, holding {shown(listing.layout)}"
    return Listing(layout, store, listing.rows, left_out + problems, listing.holder)


def _holds_packed(folder: str) -> bool:
    paths = (path for pattern in ("*", "data/*") for path in glob.iglob(pattern, root_dir=folder))
    return any(is_archive(path) or _is_parquet(path) for path in paths)


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def _lists_among(tree: Tree) -> list[str]:
    @functools.cache
    def ids() -> set[str]:
        return {os.path.splitext(name)[0] for names in tree.images.values() for name in names}

    def is_caption(path: str) -> bool:  # or boxes: there may be one for every image
        return path.lower().endswith(".txt") and "/" in path and os.path.dirname(path) in tree.images

    tables = [path for path in tree.others if path.lower().endswith(TABLE_SUFFIXES) and not is_caption(path)]
    nearest = sorted(tables, key=lambda path: (path.count("/"), path))[:_MAX_LISTS]
    files = (os.path.join(tree.root, path) for path in nearest)
    return [file for file in files if labels_images(file, lambda path: os.path.basename(path) in ids())]


def _lists_beside(folder: str) -> list[str]:
    """Lists next to the folder of images: `splits/` beside `images/`, or `PACS_lists/` beside `PACS/`."""
    parent, name = os.path.split(folder)
    places = [os.path.join(parent, other) for other in (f"{name}_lists", f"{name}_splits", *_LIST_FOLDERS)]
    return next((_lists_among(scan(place)) for place in places if os.path.isdir(place)), [])


def _lists_at(path: str) -> list[str]:
    if os.path.isdir(path):
        if lists := _lists_among(scan(path)):
            return lists
        raise DataError(
            f"{path} holds no list or table of labelled images. To read images there, give no other root."
        )
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise DataError(f"{path} is a workbook. Save the sheet as CSV, and give that file.")
    if path.lower().endswith(
        (*IMAGE_SUFFIXES, ".rar", ".7z", ".gz", ".json", ".npz", ".h5", ".hdf5", ".pt", ".pkl")
    ):
        raise DataError(
            f"{path} is not a data set that dgjax reads. Give a folder, zip, tar, parquet, CSV or list."
        )
    return [path]


def _around(folder: str) -> list[str]:
    """Where the paths in a list may start: its own folder, or the one above."""
    return list(dict.fromkeys([folder, os.path.dirname(folder)]))
