"""Chooses the reader for whatever a path holds."""

import dataclasses
import glob
import os
from collections.abc import Sequence

from dgjax.data.benchmarks import BENCHMARKS, Benchmark
from dgjax.data.listing import Files, LayoutError, Listing, NoLabels, Problem, bullets
from dgjax.data.readers import coco, tfds
from dgjax.data.readers.columns import TableOptions
from dgjax.data.readers.combine import folders_and_tables, has_domains, no_table, with_unlisted
from dgjax.data.readers.folders import read_folders, unread_pictures
from dgjax.data.readers.groups import with_groups, with_tidy_groups
from dgjax.data.readers.lists import read_lists
from dgjax.data.readers.mentions import Mentions
from dgjax.data.readers.parquet import read_parquet
from dgjax.data.readers.site import read_unlabelled
from dgjax.data.readers.survey import Survey, neighbours, survey
from dgjax.data.readers.unpack import is_archive, mirror, unpack_archives
from dgjax.data.readers.walk import IMAGE_SUFFIXES, Tree, scan
from dgjax.errors import DataError, unknown
from dgjax.runtime import storage
from dgjax.runtime.words import listed

_LIST_FOLDERS = ("splits", "lists", "image_list", "txt")
_NOT_TABLES = (
    *IMAGE_SUFFIXES,
    ".rar",
    ".7z",
    ".gz",
    ".xml",
    ".numbers",
    ".npz",
    ".h5",
    ".hdf5",
    ".pt",
    ".pkl",
)
_PREVIEWS = 10  # pictures for a README, which do not make a folder of archives a folder of images


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user said besides the path."""

    benchmark: Benchmark | None = None
    lists: str = ""  # the lists that say which images to use
    root: str = ""  # where the images are, if the path is a table, or the folder of prepared sets
    official: bool = False  # whether the data's own split is wanted, so that lists outrank folders
    table: TableOptions = dataclasses.field(default_factory=TableOptions)
    unlabelled: bool = False  # whether images without labels will do


def find(path: str, request: Request) -> Listing:
    return with_tidy_groups(_find(path, request))


def _find(path: str, request: Request) -> Listing:
    if folders := _prepared(path, request):
        return _read_prepared(folders, request)
    path = _narrow(_local(path), request.benchmark)
    if folders := tfds.prepared_folders(path):
        return _read_prepared(folders, request)
    if request.root and not request.lists:
        return _read_given(path, [_local(request.root)], request)
    if os.path.isdir(path) and not request.root:
        return _read_folder(Mentions(scan(path)), request, near=neighbours(path))
    if (is_archive(path) or _is_parquet(path)) and not request.root:
        return _read_packed([path], [], neighbours(path), request)
    if request.lists:
        raise DataError(f"With data.lists, give one path for the images, and nothing else. {path} is extra.")
    return _read_given(path, _around(os.path.dirname(path)), request)


def _read_prepared(folders: Sequence[str], request: Request) -> Listing:
    if request.lists:
        raise DataError(
            f"data.lists cannot choose among the records of {folders[0]}. Prepare it with --lists."
        )
    if request.table.given:
        raise DataError(
            f"{folders[0]} is a prepared set and has no table, so {listed(request.table.given)} would do "
            "nothing. Give that when preparing it."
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
            f"{path} holds {listed(sorted(e.name for e in unpacked))}. Set data.root to one of them."
        )
    has_lists = any(name in _LIST_FOLDERS or name.endswith("_train.txt") for name in os.listdir(path))
    return unpacked[0].path if unpacked and not has_lists else path


def _read_folder(
    images: Mentions, request: Request, given: Sequence[str] | None = None, near: Sequence[str] = ()
) -> Listing:
    """For an unpacked archive, `given` has the other files of its folder. Those `near` lie outside that."""
    tree = images.tree
    folders = _try_folders(tree)
    archives = [*filter(is_archive, tree.other_files)] if given is None else []
    packed = [*filter(_is_parquet, tree.other_files)] or archives
    if packed and not has_domains(folders) and images.count < _PREVIEWS:
        rest = [file for file in (*(given or ()), *tree.other_files) if file not in packed]
        return _read_packed(packed, rest, near, request)
    tables = survey(images, request.table, given or (), () if request.benchmark else near)
    if request.lists:
        listing = _read_given(_local(request.lists), [tree.root], request)
    elif coco.is_terra(tree) and not has_domains(folders) and not request.table.given:
        return coco.read_terra(tree)
    elif folders:
        listing = _folders_or_lists(folders, tables, images, request)
    else:
        listing = _without_folders(tables, tree, request)
    return with_groups(listing, tables.grouping, images, request.table)


def _folders_or_lists(folders: Listing, tables: Survey, images: Mentions, request: Request) -> Listing:
    root = images.tree.root
    if request.official and not any(row.part for row in folders.rows):
        own = tables if tables.lists else _lists_beside(root, request) + tables
        if own.lists:
            return _read_surveyed(own, [root], request)
    if tables.lists and request.benchmark and request.benchmark.defined_by_lists:
        return _read_surveyed(tables, [root], request)
    return folders_and_tables(folders, tables, images, request.table)


def _without_folders(tables: Survey, tree: Tree, request: Request) -> Listing:
    if tables.lists:
        starts = [tree.root] if tree.images else _around(tree.root)
        return with_unlisted(_read_surveyed(tables, starts, request), tree)
    if not tree.images and (unread_pictures(tree) or not tables.unclear):
        raise DataError(_nothing_in(tree))
    if tables.unclear or request.table.given:
        raise no_table(tree, tables, request.table)
    try:
        return read_folders(tree)  # which says what is wrong with them
    except LayoutError as error:
        unused = [Problem(file, "to use this table, give its path") for file in tables.beside] + tables.unused
        if request.unlabelled and isinstance(error, NoLabels) and not tables.unread:
            return read_unlabelled(tree).noting(problems=unused)
        raise LayoutError(f"{error}{bullets(unused) if unused else ''}") from error


def _try_folders(tree: Tree) -> Listing | None:
    try:
        return read_folders(tree) if tree.images else None
    except LayoutError:
        return None


def _nothing_in(tree: Tree) -> str:
    if pictures := unread_pictures(tree):
        first = next(iter(pictures))
        return (
            f"{tree.root} holds {pictures[first]} files, such as {first}, which dgjax does not read. Convert "
            "them to PNG or JPEG, in the same folders."
        )
    holds = f"It holds {listed(tree.others, 3)}." if tree.others else "It has no files."
    return (
        f"Found no images in {tree.root}. {holds} Expected <domain>/<class>/<image>, an archive, "
        "parquet files or a CSV."
    )


def _read_packed(
    files: Sequence[str], given: Sequence[str], near: Sequence[str], request: Request
) -> Listing:
    if not _is_parquet(files[0]):
        return _read_archives(files, given, near, request)
    tables = survey(Mentions(Tree(os.path.commonpath(files), {}, [], [])), request.table, given)
    if request.lists:
        return _read_given(_local(request.lists), [read_parquet(files, TableOptions()).store.root], request)
    if request.official and tables.lists:
        return _read_surveyed(tables, [read_parquet(files, TableOptions()).store.root], request)
    unused = [Problem(file, "not used, since the parquet files give the labels") for file in tables.lists]
    return read_parquet(files, request.table).noting(problems=unused + tables.unused)


def _read_archives(
    files: Sequence[str], given: Sequence[str], near: Sequence[str], request: Request
) -> Listing:
    folder, left_out = unpack_archives(files)

    def shown(text: str) -> str:  # people know the archive, not the cache
        return text.replace(folder, os.path.commonpath(files))

    name = "" if given else os.path.basename(os.path.commonpath(files)).split(".")[0]
    try:
        listing = _read_folder(Mentions(scan(folder), name), request, given, near)
    except DataError as error:
        raise DataError(shown(str(error))) from error
    store = listing.store
    if isinstance(store, Files):
        store = Files(store.root, shown(store.shown or store.root))
    problems = [Problem(*map(shown, problem)) for problem in listing.problems]
    layout = f"{listed(map(os.path.basename, files))}, holding {shown(listing.layout)}"
    return Listing(layout, store, listing.rows, left_out + problems, listing.holder)


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def _lists_beside(folder: str, request: Request) -> Survey:
    """Lists next to the folder of images: `splits/` beside `images/`, or `PACS_lists/` beside `PACS/`."""
    parent, name = os.path.split(folder)
    places = [os.path.join(parent, other) for other in (f"{name}_lists", f"{name}_splits", *_LIST_FOLDERS)]
    return next(
        (survey(Mentions(scan(place)), request.table) for place in places if os.path.isdir(place)), Survey()
    )


def _read_surveyed(tables: Survey, starts: Sequence[str], request: Request) -> Listing:
    return read_lists(tables.lists, starts, request.table).noting(problems=tables.unused)


def _read_given(path: str, starts: Sequence[str], request: Request) -> Listing:
    return _read_surveyed(_lists_at(path, request), starts, request)


def _lists_at(path: str, request: Request) -> Survey:
    if os.path.isdir(path):
        if (tables := survey(Mentions(scan(path)), request.table)).lists:
            return tables
        raise DataError(
            f"{path} holds no list or table of labelled images. To read images there, give no other root."
            + (bullets(tables.unused) if tables.unused else "")
        )
    if path.lower().endswith(_NOT_TABLES):
        raise DataError(
            f"{path} is not a data set that dgjax reads. Give a folder, zip, tar, parquet, table or list."
        )
    return Survey([path])


def _around(folder: str) -> list[str]:
    """Where the paths in a list may start: its own folder, or the one above."""
    return list(dict.fromkeys([folder, os.path.dirname(folder)]))
