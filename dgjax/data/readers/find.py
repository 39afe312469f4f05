"""Chooses the reader for whatever a path holds."""

import dataclasses
import glob
import os
from collections.abc import Sequence

from dgjax.data.benchmarks import BENCHMARKS, TERRA_INCOGNITA, Benchmark
from dgjax.data.manifest import Files, Manifest, strings
from dgjax.data.problems import Problem, bullets
from dgjax.data.readers import coco, combine, sides, tfds
from dgjax.data.readers.columns import Table
from dgjax.data.readers.folders import every_image
from dgjax.data.readers.lists import read_lists
from dgjax.data.readers.locate import Search, normal
from dgjax.data.readers.parquet import read_parquet
from dgjax.data.readers.survey import Survey, neighbours
from dgjax.data.readers.tables import read_table
from dgjax.data.readers.unpack import is_archive, mirror, unpack_archives
from dgjax.data.readers.walk import IMAGE_SUFFIXES, Tree, absolute, scan
from dgjax.data.request import NONE, Request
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


def find(path: str, request: Request) -> Manifest:
    if folders := _prepared(path, request):
        return _read_prepared(folders, request)
    given, path = path, _narrow(_local(path), request.benchmark)
    if folders := tfds.prepared_folders(path):
        return _read_prepared(folders, request)
    if not request.root and os.path.isdir(path):
        manifest = _read_folder(scan(path), request, near=[] if request.benchmark else neighbours(path))
        is_at_a_site = request.keeps_unlabelled and manifest.store == Files(path) and absolute(given) == path
        return manifest.replace(store=Files(path, os.path.expanduser(given))) if is_at_a_site else manifest
    if not request.root and (is_archive(path) or _is_parquet(path)):
        return _read_packed([path], [], [] if request.benchmark else neighbours(path), request)
    if request.lists:
        raise DataError(
            f"A table labels the images in one folder. Give that folder, and nothing else: {path} is extra."
        )
    folder = os.path.dirname(path)
    return _read_table(
        path, Search([_local(request.root)] if request.root else [folder, os.path.dirname(folder)]), request
    )


def _read_prepared(folders: Sequence[str], request: Request) -> Manifest:
    if unused := [*request.for_tables, *(["lists"] if request.lists else [])]:
        raise DataError(
            f"{folders[0]} is a prepared set, so {listed(unused)} would do nothing. Give that when preparing "
            "it."
        )
    return tfds.read_prepared(folders)


def _local(path: str) -> str:
    if storage.is_remote(path):
        return mirror(path)
    local = absolute(path)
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
    return glob.glob(absolute(pattern))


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
    tree: Tree, request: Request, given: Sequence[str] | None = None, near: Sequence[str] = ()
) -> Manifest:
    """For an unpacked archive, `given` has the other files of its folder. Those `near` lie outside that."""
    folders = None if request.lists else combine.class_folders(tree, request)
    has_domains = folders is not None and folders.has("domain").any()
    archives = [*filter(is_archive, tree.other_files)] if given is None else []
    packed = [*filter(_is_parquet, tree.other_files)] or archives
    if packed and not has_domains and tree.size < _PREVIEWS:
        rest = [file for file in (*(given or ()), *tree.other_files) if file not in packed]
        return _read_packed(packed, rest, near, request)
    if not (has_domains or request.lists or request.for_tables) and (
        terra := coco.read_terra(tree, request.benchmark == TERRA_INCOGNITA)
    ):
        return terra
    survey = Survey.of(tree, request, given or (), near)
    if request.lists:
        manifest = _read_given_lists(tree, survey.unrelated, request)
    elif request.labels == "ignored" and tree.images:
        manifest = every_image(tree)
    elif folders is None:
        manifest = combine.without_folders(survey)
    elif lists := _defining_lists(folders, survey):
        manifest = read_lists([sides.whole(table, request) for table in lists], Search([tree.root]), request)
    else:
        manifest = combine.folders_and_tables(folders, survey)
    manifest = _with_sides(manifest, survey)
    if request.lists or request.labels == "ignored":
        return manifest
    unused = [each for each in (*survey.doubts, *survey.notes) if each.path not in manifest.tables]
    return manifest.noting(problems=[Problem(each.path, f"not used: {each.reason}") for each in unused])


def _defining_lists(folders: Manifest, survey: Survey) -> list[Table]:
    """The lists that outrank class folders: an official split's, or those that define a benchmark."""
    request = survey.request
    if request.official and not folders.has("split").any():
        parent, name = os.path.split(survey.tree.root)
        places = (
            os.path.join(parent, other) for other in (f"{name}_lists", f"{name}_splits", *_LIST_FOLDERS)
        )
        beside = (Survey.of(scan(place), request).lists for place in places if os.path.isdir(place))
        return survey.lists or next(beside, [])
    return survey.lists if request.benchmark and request.benchmark.defined_by_lists else []


def _read_given_lists(tree: Tree, keyed: Sequence[Table], request: Request) -> Manifest:
    """At a site, they label some of the folder's images. Elsewhere, they say which images to use."""
    tables = [table for path in request.list_paths for table in _tables_at(_local(path), keyed, request)]
    if request.labels != "site":
        return read_lists(tables, Search([tree.root]), request)
    starts = [tree.root, *(os.path.dirname(table.file) for table in tables), absolute(os.curdir)]
    manifest = read_lists(tables, Search([tree.root], starts, is_strict=True), request)
    real = os.path.realpath(tree.root)
    manifest = manifest.renaming("path", lambda path: _within(path, tree.root, real, manifest.tables))
    return combine.with_unlisted(manifest.replace(store=Files(tree.root)), tree)


def _within(path: str, root: str, real: str, tables: Sequence[str]) -> str:
    if path.startswith(f"{root}/"):
        return path
    if not (found := os.path.realpath(path)).startswith(f"{real}/"):
        raise DataError(
            f"{listed(tables)}: {path} is not among the images in {root}. Give the folder that the table was "
            "made for, or remove the row."
        )
    return root + found.removeprefix(real)


def _tables_at(path: str, keyed: Sequence[Table], request: Request) -> list[Table]:
    if path.lower().endswith(_NOT_TABLES):
        raise DataError(
            f"{path} is not a data set that dgjax reads. Give a folder, zip, tar, parquet, table or list."
        )
    if not os.path.isdir(path):
        return [_complete(sides.joined_by_id(read_table(path, request), keyed, request), request)]
    survey = Survey.of(scan(path), request)
    if not survey.lists:
        reasons = bullets([*survey.doubts, *survey.notes]).rstrip()
        raise DataError(
            f"{path} holds no list or table of labelled images. To read images there, give no other "
            f"root.{reasons}"
        )
    return [sides.whole(table, request) for table in survey.lists]


def _complete(table: Table, request: Request) -> Table:
    needs_labels = request.label_column != NONE and request.labels != "ignored"
    if reason := table.lacks(["path", "label"] if needs_labels else ["path"], request):
        raise DataError(f"{table.file}: {reason}")
    return table


def _read_table(path: str, search: Search, request: Request) -> Manifest:
    """A table or a folder of lists, with what the tables beside it add."""
    if os.path.isdir(path) or path.lower().endswith(_NOT_TABLES):
        return read_lists(_tables_at(path, (), request), search, request)
    table = read_table(path, request)
    near = neighbours(path)
    paths = strings(table.cells("path")) if near and "path" in table.roles else []
    named = Tree(os.path.dirname(path), {"": [normal(each).rpartition("/")[2] for each in paths]}, [], [])
    survey = Survey.of(named, request, near=near)
    table = _complete(sides.joined_by_id(table, [*survey.tables, *survey.unrelated], request), request)
    survey.tables.insert(0, table)
    return _with_sides(read_lists([table], search, request), survey)


def _with_sides(manifest: Manifest, survey: Survey) -> Manifest:
    """Fills in what side tables know, and refuses an option that no table has used."""
    request = survey.request
    manifest = sides.filled_from(manifest, survey.tables, request)
    wanted = [*request.named, *(["split"] if request.split_names else [])]
    for role in wanted:
        if not manifest.has(role).any() and not any(role in table.roles for table in survey.tables):
            reasons = [f"{table.file}: {table.lacks([role], request)}" for table in survey.tables]
            nothing = (
                f"{survey.tree.root} holds no table of images, so {listed(request.for_tables)} would do "
                "nothing."
            )
            raise DataError(listed(reasons, 3, "\n") or nothing)
    return manifest


def _read_packed(
    files: Sequence[str], given: Sequence[str], near: Sequence[str], request: Request
) -> Manifest:
    if not _is_parquet(files[0]):
        return _read_archives(files, given, near, request)
    lists = Survey.of(Tree(os.path.commonpath(files), {}, [], []), request, given).lists
    if request.lists or (request.official and lists):
        tree = scan(read_parquet(files, Request()).store.root)
        return _read_given_lists(
            tree, (), dataclasses.replace(request, lists=request.lists or [each.file for each in lists])
        )
    unused = [Problem(table.file, "not used, since the parquet files give the labels") for table in lists]
    return read_parquet(files, request).noting(problems=unused)


def _read_archives(
    files: Sequence[str], given: Sequence[str], near: Sequence[str], request: Request
) -> Manifest:
    folder, left_out = unpack_archives(files)

    def shown(text: str) -> str:  # people know the archive, not the cache
        return text.replace(folder, os.path.commonpath(files))

    try:
        manifest = _read_folder(scan(folder), request, given, near)
    except DataError as error:
        raise type(error)(shown(str(error))) from error
    first, *rest = map(shown, manifest.layout)
    return manifest.replace(
        store=Files(manifest.store.root, shown(manifest.store.shown(f"{manifest.store.root}/")).rstrip("/")),
        layout=(f"{listed(map(os.path.basename, files))}, holding {first}", *rest),
        problems=(*left_out, *(Problem(*map(shown, problem)) for problem in manifest.problems)),
    )


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")
