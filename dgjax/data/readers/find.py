"""Chooses the reader for whatever a path holds."""

import os
from collections.abc import Sequence

from dgjax.data.benchmarks import BENCHMARKS, TERRA_INCOGNITA, Benchmark
from dgjax.data.manifest import Manifest, Store, strings
from dgjax.data.problems import WRITE_A_MANIFEST, LayoutError, NoLabels, Problem, bullets
from dgjax.data.readers import coco, sides, tfds
from dgjax.data.readers.columns import Table
from dgjax.data.readers.combine import folders_and_tables
from dgjax.data.readers.folders import class_folders, every_image, read_folders, with_unlisted
from dgjax.data.readers.lists import read_lists
from dgjax.data.readers.parquet import read_parquet
from dgjax.data.readers.survey import Survey, neighbours
from dgjax.data.readers.tables import read_table
from dgjax.data.readers.unpack import is_archive, mirror, unpack_archives
from dgjax.data.readers.walk import Tree, absolute, is_image, nothing_in, scan, unread_pictures
from dgjax.data.request import NONE, Request
from dgjax.errors import DataError, unknown
from dgjax.runtime import storage
from dgjax.runtime.words import listed

_LIST_FOLDERS = ("splits", "lists", "image_list", "txt")
_NOT_TABLES = (".rar", ".7z", ".gz", ".xml", ".numbers", ".npz", ".h5", ".hdf5", ".pt", ".pkl")
_PREVIEWS = 10  # pictures for a README, which do not make a folder of archives a folder of images


def find(given: str, request: Request) -> Manifest:
    if prepared := tfds.folders_named(given, request.root):
        return tfds.read_prepared(prepared, request)
    path = _narrow(_local(given), request.benchmark)
    if prepared := tfds.prepared_folders(path):
        return tfds.read_prepared(prepared, request)
    near = [] if request.benchmark else neighbours(path)
    if not request.root and os.path.isdir(path):
        manifest = _read_folder(scan(path), request, near=near)
        is_as_typed = request.keeps_unlabelled and manifest.store == Store(absolute(given))
        return manifest.replace(store=Store(path, os.path.expanduser(given))) if is_as_typed else manifest
    if not request.root and (is_archive(path) or _is_parquet(path)):
        return _read_packed([path], [], near, request)
    if request.lists:
        raise DataError(f"Beside a table, give only the folder of its images. {path} is extra.")
    glances = sides.glances([path, *near], request)
    root = _local(request.root) if request.root else os.path.dirname(path)
    manifest = read_lists(_tables_at(path, glances, request), root, request, may_be_above=not request.root)
    return sides.filled_from(manifest, glances, request)


def _local(path: str) -> str:
    if storage.is_remote(path):
        return mirror(path)
    if not os.path.exists(absolute(path)):
        names = [*(benchmark.name for benchmark in BENCHMARKS), "demo"]
        hint = unknown("data set", path, names) if path.replace("_", "").isalnum() else "Check the path."
        raise DataError(f"{absolute(path)} does not exist. {hint}")
    return absolute(path)


def _narrow(path: str, benchmark: Benchmark | None) -> str:
    """The benchmark's own folder or archive, if `path` holds several data sets, as DomainBed's does."""
    if not benchmark or not os.path.isdir(path) or not os.access(path, os.R_OK):
        return path
    own = [entry.path for entry in os.scandir(path) if benchmark.is_called(entry.name.split(".")[0])]
    unpacked = [*filter(os.path.isdir, own)] or [*filter(is_archive, own)]
    if len(unpacked) > 1:
        raise DataError(f"{path} holds {listed(sorted(unpacked))}. Set data.root to one of them.")
    has_lists = any(name in _LIST_FOLDERS or name.endswith("_train.txt") for name in os.listdir(path))
    return unpacked[0] if unpacked and not has_lists else path


def _read_folder(
    tree: Tree, request: Request, given: Sequence[str] | None = None, near: Sequence[str] = ()
) -> Manifest:
    """For an unpacked archive, `given` has the other files of its folder. Those `near` lie outside that."""
    files = [*(given or ()), *tree.other_files]
    folders = None if request.lists else class_folders(tree, request)
    if not (folders and folders.has("domain").any()):
        archives = [*filter(is_archive, files)] if given is None else []
        packed = sorted(filter(_is_parquet, tree.other_files)) or sorted(archives)
        if packed and tree.size < _PREVIEWS:
            return _read_packed(packed, [file for file in files if file not in packed], near, request)
        if not request.for_tables and (terra := coco.read_terra(tree, request.benchmark == TERRA_INCOGNITA)):
            return terra
    if request.lists or (request.labels == "ignored" and tree.images):
        glances = sides.glances([*map(_local, request.list_paths), *files, *near], request)
        manifest = _read_given_lists(tree, glances, request) if request.lists else every_image(tree)
        return sides.filled_from(manifest, glances, request)
    survey = Survey(tree, request, given or (), near)
    if lists := _defining_lists(folders, survey):
        manifest = read_lists(lists, tree.root, request)
    else:
        manifest = folders_and_tables(folders, survey) if folders else _without_folders(survey)
    manifest = sides.filled_from(manifest, survey.glances, request)
    unused = [
        each
        for each in (*survey.doubts, *survey.notes)
        if not any(each.path in line for line in manifest.layout)
    ]
    return manifest.noting(problems=[Problem(each.path, f"not used: {each.reason}") for each in unused])


def _defining_lists(folders: Manifest | None, survey: Survey) -> list[Table]:
    """The lists that outrank class folders: an official split's, or those that define a benchmark."""
    request = survey.request
    if folders and request.official and not folders.has("split").any():
        parent, name = os.path.split(survey.tree.root)
        places = (f"{parent}/{other}" for other in (f"{name}_lists", f"{name}_splits", *_LIST_FOLDERS))
        return survey.lists or next(
            (Survey(scan(place), request).lists for place in filter(os.path.isdir, places)), []
        )
    return survey.lists if folders and request.benchmark and request.benchmark.defined_by_lists else []


def _without_folders(survey: Survey) -> Manifest:
    tree, request = survey.tree, survey.request
    if survey.lists:
        return with_unlisted(read_lists(survey.lists, tree.root, request, may_be_above=not tree.images), tree)
    doubts = [doubt for doubt in survey.doubts if request.labels != "site" or doubt.path not in survey.near]
    if not tree.images and (unread_pictures(tree) or not doubts):
        raise DataError(nothing_in(tree))
    if doubts:
        raise LayoutError(f"Cannot read the labels in {tree.root}:{bullets(doubts, 3)}\n{WRITE_A_MANIFEST}")
    survey.notes += [Problem(table.file, "to use this table, give its path") for table in survey.labelling]
    if request.labels == "site":
        names = sorted({os.path.basename(folder) for folder in tree.images} - {""})
        reason = f"the folders {listed(names)} are not read as labels, since they are not the model's classes"
        return every_image(tree).noting(problems=[Problem(tree.root, reason)] if names else [])
    try:
        return read_folders(tree, request)  # which says what is wrong with them
    except LayoutError as error:
        if request.labels == "optional" and isinstance(error, NoLabels):
            return every_image(tree)
        raise LayoutError(f"{error}{bullets(survey.notes).rstrip()}") from error


def _read_given_lists(tree: Tree, glances: Sequence[Table], request: Request) -> Manifest:
    """At a site, they label some of the folder's images. Elsewhere, they say which images to use."""
    tables = [table for path in request.list_paths for table in _tables_at(_local(path), glances, request)]
    manifest = read_lists(tables, tree.root, request)
    if request.labels != "site":
        return manifest
    real = os.path.realpath(tree.root)
    paths = [
        os.path.realpath(path) if not path.startswith(f"{tree.root}/") else path
        for path in strings(manifest["path"])
    ]
    paths = [
        path.replace(f"{real}/", f"{tree.root}/", 1) if path.startswith(f"{real}/") else path
        for path in paths
    ]
    for path in (path for path in paths if not path.startswith(f"{tree.root}/")):
        raise DataError(
            f"{listed(manifest.tables)}: {path} is not among the images in {tree.root}. Give the folder that "
            "the table was made for, or remove the row."
        )
    return with_unlisted(manifest.replace(path=paths), tree)


def _tables_at(path: str, glances: Sequence[Table], request: Request) -> list[Table]:
    if os.path.isdir(path):
        survey = Survey(scan(path), request)
        if not survey.lists:
            reasons = bullets([*survey.doubts, *survey.notes]).rstrip()
            raise DataError(
                f"{path} holds no list of labelled images. If it holds images, give no other root.{reasons}"
            )
        return survey.lists
    if is_image(path) or path.lower().endswith(_NOT_TABLES):
        raise DataError(f"dgjax does not read {path}. Give a folder, zip, tar, parquet file, table or list.")
    table = sides.joined_by_id(read_table(path, request), glances, request)
    needs_labels = request.label_column != NONE and request.labels != "ignored"
    if reason := table.lacks(["path", "label"] if needs_labels else ["path"], request):
        raise DataError(f"{path}: {reason}")
    return [table]


def _read_packed(
    files: Sequence[str], given: Sequence[str], near: Sequence[str], request: Request
) -> Manifest:
    if not _is_parquet(files[0]):
        return _read_archives(files, given, near, request)
    lists = Survey(Tree(os.path.commonpath(files), {}, [], []), request, given).lists
    chosen = [table for path in request.list_paths for table in _tables_at(_local(path), (), request)]
    if chosen or (request.official and lists):
        return read_lists(chosen or lists, read_parquet(files, Request()).store.root, request)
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
        store=Store(manifest.store.root, shown(manifest.store.root)),
        layout=(f"{listed(map(os.path.basename, files))}, holding {first}", *rest),
        problems=(*left_out, *(Problem(*map(shown, problem)) for problem in manifest.problems)),
    )


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")
