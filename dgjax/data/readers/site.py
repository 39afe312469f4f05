"""A folder of images from one site, whatever its subfolders, of which tables may label some."""

import dataclasses
import filecmp
import os
from collections.abc import Sequence

from dgjax.data.listing import Files, Listing, Notes, Row
from dgjax.data.names import class_key
from dgjax.data.readers.columns import TableOptions
from dgjax.data.readers.groups import with_groups, with_tidy_groups
from dgjax.data.readers.mentions import Mentions, normal
from dgjax.data.readers.survey import neighbours, survey
from dgjax.data.readers.tables import read_entries
from dgjax.data.readers.walk import Tree
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed


def image_names(tree: Tree) -> list[str]:
    return [f"{folder}/{name}".lstrip("/") for folder, names in tree.images.items() for name in names]


def read_unlabelled(tree: Tree) -> Listing:
    """Every image, with the label ""."""
    rows = [Row("", "", name) for name in image_names(tree)]
    return Listing("images without labels", Files(tree.root), rows, tree.problems)


def read_labelled(tree: Tree, tables: Sequence[str], options: TableOptions) -> Listing:
    """The images that the tables label. Their patients may come from any table in or beside the folder."""
    images = Mentions(tree)
    of_groups = TableOptions(group_column=options.group_column, encoding=options.encoding)
    grouping = survey(images, of_groups, near=neighbours(tree.root)).grouping
    grouping = [file for file in grouping if file not in tables]
    if grouping:  # so the tables of labels need not have the column that was named
        options = dataclasses.replace(options, group_column="")

    notes = Notes()
    names = set(image_names(tree))
    rows: dict[str, Row] = {}
    blanks = 0
    for table in tables:
        for entry in read_entries(table, options, notes):
            where = f"{table}, line {entry.line}"
            if entry.fault:
                raise DataError(f"{where}: {entry.fault}. Give one class, or leave the cell blank.")
            if not entry.label:
                blanks += bool(entry.path)
                continue
            name = _find(entry.path, table, images, names, where)
            row = rows.setdefault(name, Row("", entry.label, name, group=entry.group or ""))
            if class_key(row.label) != class_key(entry.label):
                raise DataError(f"{where}: {name} is both {row.label!r} and {entry.label!r}. Correct one.")
    if blanks:
        notes.warn(
            listed(tables),
            f"the label is blank in {count(blanks, 'row')}. A blank does not confirm the "
            "suggestion, and if those images are the hard ones, the accuracy will seem too high",
        )
    layout = f"labels from the column {notes.columns.get('label', 2)!r} of {listed(tables)}"
    listing = Listing(layout, Files(tree.root), list(rows.values()), notes.problems)
    if "group" in notes.columns:
        listing = listing.noting(f"Groups are taken from {notes.columns['group']!r}")
    if not rows:
        return listing
    return with_tidy_groups(with_groups(listing, grouping, images, of_groups))


def _find(path: str, table: str, images: Mentions, names: set[str], where: str) -> str:
    """The image that a path leads to from the site, the table or here, or else whose path ends as it does."""
    root = images.tree.root
    path = normal(path)
    for start in (root, os.path.dirname(table), os.curdir):
        name = os.path.relpath(os.path.join(start, path), root).replace(os.sep, "/")
        if name in names:
            return name
    found = images.find(path, table) if path else []
    if len(found) > 1:
        raise DataError(f"{where}: {path} may be {listed(found, 2, ' or ')}. Write its whole path.")
    # The folder may have been renamed or copied.
    found = found or [name for name in names if path.endswith(f"/{name}")]
    if found:
        name = max(found, key=len)
        if _is_no_other_image(path, os.path.join(root, name), table):
            return name
    raise DataError(
        f"{where}: {path or 'an empty path'} is not among the images in {root}. Give the folder that the "
        "table was made for, or remove the row."
    )


def _is_no_other_image(path: str, file: str, table: str) -> bool:
    """Sites often number their files alike."""
    meant = [os.path.join(start, path) for start in (os.path.dirname(table), os.curdir)]
    return all(filecmp.cmp(each, file, shallow=False) for each in meant if os.path.isfile(each))
