"""Decides between the labels that folders give and those in the tables that lie among them."""

import collections
import os

import numpy as np

from dgjax.data import benchmarks
from dgjax.data.manifest import Manifest, first_filled, strings
from dgjax.data.names import class_key, is_filler, part_of, similar
from dgjax.data.problems import WRITE_A_MANIFEST, LayoutError, NoLabels, Problem, bullets
from dgjax.data.readers import sides
from dgjax.data.readers.columns import Table
from dgjax.data.readers.folders import every_image, read_folders
from dgjax.data.readers.lists import read_lists
from dgjax.data.readers.locate import Search
from dgjax.data.readers.survey import Survey
from dgjax.data.readers.walk import Tree, unread_pictures
from dgjax.data.request import NONE, Request, option
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed


def class_folders(tree: Tree, request: Request) -> Manifest | None:
    """The images as their folders label them, if they do."""
    if not tree.images or request.labels == "ignored":
        return None
    if request.labels == "site":
        return read_folders(tree, request) if _look_like_classes(tree, request) else None
    try:
        return read_folders(tree, request)
    except LayoutError:
        return None


def _look_like_classes(tree: Tree, request: Request) -> bool:
    """A site's folders may as well be days or cameras, such as `day1`."""
    known = [*request.classes, *request.renames]
    levels = {name for folder in tree.images for name in folder.split("/")}
    names = {name for folder in tree.images if (name := os.path.basename(folder)) and not is_filler(name)}
    if not set(map(class_key, levels)).isdisjoint(map(class_key, known)) or any(
        similar(name, known) for name in names
    ):
        return True
    is_numbered = any(not name.isdecimal() and any(map(str.isdecimal, name)) for name in names)
    return len(names) == len(request.classes) and not is_numbered and not any(map(part_of, names))


def from_tables(survey: Survey) -> Manifest:
    """The images that the surveyed tables label, and then the others."""
    tree = survey.tree
    starts = [tree.root] if tree.images else [tree.root, os.path.dirname(tree.root)]
    tables = [sides.whole(table, survey.request) for table in survey.lists]
    return with_unlisted(read_lists(tables, Search(starts), survey.request), tree)


def with_unlisted(tabled: Manifest, tree: Tree) -> Manifest:
    every = every_image(tree)
    return tabled.plus(every.where(~every.among("path", tabled["path"])))


def without_folders(survey: Survey) -> Manifest:
    tree, request = survey.tree, survey.request
    if survey.lists:
        return from_tables(survey)
    doubts = [doubt for doubt in survey.doubts if request.labels != "site" or doubt.path not in survey.near]
    if not tree.images and (unread_pictures(tree) or not doubts):
        raise DataError(_nothing_in(tree))
    if doubts:
        reasons = listed((f"{doubt.path}: {doubt.reason}" for doubt in doubts), 3, "\n")
        raise LayoutError(f"{reasons}\n{WRITE_A_MANIFEST}")
    beside = [
        Problem(table.file, "it lies outside the folder. To use it, give its path")
        for table in survey.labelling
    ]
    survey.notes += beside
    if request.labels == "site":
        names = sorted({os.path.basename(folder) for folder in tree.images} - {""})
        reason = (
            f"the folders {listed(names)} are not read as labels, since the model's classes are "
            f"{listed(request.classes)}"
        )
        return every_image(tree).noting(problems=[Problem(tree.root, reason)] if names else [])
    try:
        return read_folders(tree, request)  # which says what is wrong with them
    except LayoutError as error:
        if request.labels == "optional" and isinstance(error, NoLabels):
            return every_image(tree)
        raise LayoutError(f"{error}{bullets(survey.notes).rstrip()}") from error


def _nothing_in(tree: Tree) -> str:
    for path, kind in unread_pictures(tree).items():
        return (
            f"{tree.root} holds {kind} files, such as {path}, which dgjax does not read. Convert them to PNG "
            "or JPEG, in the same folders."
        )
    holds = f"It holds {listed(tree.others, 3)}." if tree.others else "It has no files."
    return (
        f"Found no images in {tree.root}. {holds} Expected <domain>/<class>/<image>, an archive, parquet "
        "files or a CSV."
    )


def folders_and_tables(folders: Manifest, survey: Survey) -> Manifest:
    """A table that knows more than the folders, or whose columns were named, gives the labels.

    Otherwise the folders do, if no file says otherwise. A table may then label the images outside them.
    """
    request = survey.request
    is_asked_for = bool(request.named.keys() - {"group"} or request.split_names)
    may_add = not folders.has("domain").any() or not folders.has("label").all()
    if survey.lists and (is_asked_for or may_add):
        tabled = from_tables(survey)
        if _outranks(tabled, folders, survey, is_asked_for):
            return _overruling(tabled, folders, survey)
        folders = _with_others_labelled(folders, tabled)
    if request.label_column != NONE and not benchmarks.recognise(folders.distinct("domain")):
        reasons = {table.file: _disagreement(table, folders, request) for table in survey.labelling}
        for path, reason, *_ in [*survey.doubts, *(pair for pair in reasons.items() if pair[1])]:
            raise LayoutError(
                f"{path}: {reason} If the classes are the folders ({listed(folders.distinct('label'))}), set "
                f"{option('label_column', NONE)}. {WRITE_A_MANIFEST}"
            )
    if unused := [
        os.path.basename(table.file) for table in survey.labelling if table.file not in folders.tables
    ]:
        return folders.noting(f"The labels come from the folders, not from {listed(unused)}")
    return folders


def _classes(manifest: Manifest) -> set[str]:
    return set(map(class_key, manifest.distinct("label")))


def _outranks(tabled: Manifest, folders: Manifest, survey: Survey, is_asked_for: bool) -> bool:
    adds_domains = tabled.has("domain").any() and not folders.has("domain").any()
    is_apart = not (
        tabled.has("label") & tabled.among("path", folders.where(folders.has("label"))["path"])
    ).any()
    if is_apart and _classes(folders) & _classes(tabled) and not adds_domains:
        return False
    if is_apart and not _classes(folders) & _classes(tabled) and np.all(folders.has("split")):
        raise LayoutError(
            f"The folders in {survey.tree.root} have the classes {listed(folders.distinct('label'))}, and "
            f"the table of the other images has {listed(tabled.distinct('label'))}. Write the same names in "
            "both, or give the table's own path."
        )
    is_guessed = any(table.is_guessed for table in survey.lists) and len(_classes(folders)) > 1
    knows_more = adds_domains or (
        not folders.has("domain").any() and not _classes(tabled) <= _classes(folders)
    )
    return is_asked_for or (knows_more and not is_guessed)


def _overruling(tabled: Manifest, folders: Manifest, survey: Survey) -> Manifest:
    """Says that folders which could be classes are not. If the user named the label column, they know."""
    known = _classes(tabled) | set(map(class_key, tabled.distinct("domain")))
    unused = [
        name for name in folders.distinct("label") if class_key(name) not in known and not is_filler(name)
    ]
    if len(unused) < 2 or survey.request.label_column:
        return tabled
    reason = f"the table gives the classes, and the folders ({listed(unused)}) do not. To use them, set "
    return tabled.noting(problems=[Problem(survey.tree.root, reason + option("label_column", NONE))])


def _with_others_labelled(folders: Manifest, tabled: Manifest) -> Manifest:
    """The images outside the class folders take their labels from the table, if it has the same classes."""
    others = folders.where(~folders.has("label")).filled(tabled, "label", "split", "group", "fault")
    if not others.has("label").any() or not _classes(folders) & _classes(tabled):
        return folders
    if folders.has("domain").any():
        others = others.filled(tabled, "domain")
        for path in strings(others.where(others.has("label") & ~others.has("domain"))["path"]):
            raise LayoutError(f"Cannot tell which domain {path} is from. Add a domain column to its table.")
    line = (
        f"{count(int(others.has('label').sum()), 'image')} outside the class folders are labelled by "
        f"{tabled.layout[0]}"
    )
    return folders.where(folders.has("label")).plus(others).noting(line)


def _disagreement(table: Table, folders: Manifest, request: Request) -> str:
    """How a table's labels differ from the folders'. Other names for the same classes do not."""
    rows = sides.located(table, folders.store.root, request)
    if not rows:
        return ""
    pairs = collections.defaultdict(list)
    columns = rows["path"], first_filled(rows["label"], rows["fault"]), rows.looked_up("label", folders)
    for path, label, folder in zip(*map(strings, columns), strict=True):
        if label and folder:
            pairs[label, class_key(folder)].append(path)
    classes = _classes(folders)
    class_of = {
        key: key for label, _ in pairs if (key := class_key(label)) in classes and not key.isdecimal()
    }
    differing = []
    for (label, folder), paths in sorted(pairs.items(), key=lambda pair: -len(pair[1])):
        if folder not in class_of.values():
            class_of.setdefault(class_key(label), folder)
        if class_of.get(class_key(label)) != folder:
            differing += [f"{path.removeprefix(f'{folders.store.root}/')} is {label!r}" for path in paths]
    examples = listed(differing, 2)
    reason = (
        f"it labels {count(len(differing), 'image')} otherwise than the folders do ({examples}). To use it, "
        "give its path."
    )
    return reason if differing else ""
