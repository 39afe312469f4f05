"""Joins side tables: to another table by an id, or to a manifest by the files that they name."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Sequence

import pyarrow.compute as pc

from dgjax.data.manifest import Manifest, mapped, strings
from dgjax.data.names import plain_value
from dgjax.data.readers.columns import Table, label_cell, table_of
from dgjax.data.readers.locate import NotFound, locate
from dgjax.data.readers.rows import rows_of
from dgjax.data.readers.tables import TABLE_SUFFIXES, parse, read_table
from dgjax.data.readers.text import read_text
from dgjax.data.request import NONE, Request, option
from dgjax.errors import DataError
from dgjax.runtime.words import listed

MAX_FILES = 500


def glances(files: Sequence[str], request: Request) -> list[Table]:
    """The start of each file that is a table with a header."""
    tables = []
    for file in [file for file in files if file.lower().endswith(TABLE_SUFFIXES)][:MAX_FILES]:
        with contextlib.suppress(DataError):
            tables.append(parse(read_text(file, request.encoding, 2**13), file, request))
    return [table for table in tables if table.has_header]


def joined_by_id(table: Table, others: Sequence[Table], request: Request) -> Table:
    """A table of paths, with the columns of those in its folder that have its missing labels or groups."""
    for other in others if table.has_header and "path" in table.roles else ():
        shared = (table.columns.keys() & other.columns.keys()) - {table.roles["path"]}
        keys = [name for name in sorted(shared) if other.roles.get("path", name) == name]
        offered = (other.roles.keys() - table.roles.keys()) & {"group", *request.named}
        is_beside = os.path.dirname(other.file) == os.path.dirname(table.file)
        if keys and is_beside and (offered or "label" not in table.roles):
            key = max(keys, key=lambda name: len(pc.unique(table.columns[name])))
            table = _joined(table, read_table(other.file, request), key, request)
    return table


def _joined(table: Table, other: Table, key: str, request: Request) -> Table:
    """The key must be unique in one of the two, and match most rows."""
    ours, theirs = (mapped(each.columns[key], plain_value) for each in (table, other))
    places = pc.index_in(ours, theirs)
    if all(len(pc.unique(ids)) < len(ids) for ids in (ours, theirs)) or 2 * places.null_count >= len(places):
        return table
    added = {name: cells.take(places).fill_null("") for name, cells in other.columns.items()}
    if "label" in other.roles:  # an image may have several rows there
        labels = collections.defaultdict(set)
        for own, label in zip(strings(theirs), strings(other.cells("label")), strict=True):
            labels[own].add(label.strip())
        added[other.roles["label"]] = mapped(ours, lambda own: label_cell(sorted(labels[own] - {""})))
    columns = table.columns | added | table.columns
    new = table_of(table.file, list(columns), list(columns.values()), table.lines, request)
    note = f"{os.path.basename(other.file)} is joined to {os.path.basename(table.file)} by {key!r}"
    return dataclasses.replace(new, notes=(*table.notes, note), joined=(*table.joined, other.file))


def located(table: Table, root: str, request: Request) -> Manifest:
    """A side table's rows, or none if they are not about the images in `root`."""
    rows = rows_of(table, request)
    try:
        return locate(rows, table.file, [os.path.dirname(table.file), root], root) if len(rows) else rows
    except DataError as error:
        if isinstance(error, NotFound) or not table.file.startswith(f"{root}/"):
            return rows.replace(table=rows.table[:0])
        raise DataError(
            f"{error} If it gives only groups, {option('group_column', NONE)} does without."
        ) from error


def filled_from(manifest: Manifest, others: Sequence[Table], request: Request) -> Manifest:
    """With the groups that side tables give, and any domains or split whose column the user named."""
    wanted = [role for role in ("domain", "split", "group") if role in request.named]
    wanted += [] if request.group_column or manifest.has_final_groups else ["group"]
    for glance in others:
        roles = [role for role in wanted if role in glance.roles and not manifest.has(role).all()]
        if roles and "path" in glance.roles and glance.file not in manifest.tables and not glance.is_manifest:
            rows = located(read_table(glance.file, request), manifest.store.root, request)
            for role in roles:
                new = manifest.filled(rows, role)
                if new.has(role).sum() > manifest.has(role).sum():
                    manifest = new.noting(
                        f"{role.title()}s are taken from {glance.roles[role]!r} in {glance.file}"
                    )
    _require_options_used(manifest, others, request)
    return manifest


def _require_options_used(manifest: Manifest, tables: Sequence[Table], request: Request) -> None:
    for role in [*request.named, *(["split"] if request.split_names else [])]:
        if not manifest.has(role).any() and not any(role in table.roles for table in tables):
            reasons = (f"{table.file}: {table.lacks([role], request)}" for table in tables)
            nothing = (
                f"No table with a header names these images, so {listed(request.for_tables)} would do "
                "nothing."
            )
            raise DataError(listed(reasons, 3, "\n") or nothing)
