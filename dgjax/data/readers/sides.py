"""Joins side tables: to another table by an id, or to a manifest by the files that they name."""

import collections
import dataclasses
import os
from collections.abc import Sequence

import pyarrow.compute as pc

from dgjax.data.manifest import Manifest, mapped, strings
from dgjax.data.names import plain_value
from dgjax.data.readers.columns import Table, label_cell, table_of
from dgjax.data.readers.locate import NotFound, Search, locate
from dgjax.data.readers.rows import rows_of
from dgjax.data.readers.tables import parse, read_table
from dgjax.data.request import NONE, Request, option
from dgjax.errors import DataError

_START = 2**18  # letters


def start_of(text: str, file: str, request: Request) -> Table:
    lines = text[:_START].rpartition("\n")[0] if len(text) > _START else text
    return dataclasses.replace(parse(lines or text, file, request), is_partial=True)


def whole(table: Table, request: Request) -> Table:
    return read_table(table.file, request) if table.is_partial else table


def joined_by_id(table: Table, others: Sequence[Table], request: Request) -> Table:
    """A table of paths, with the columns of those in its folder that have its missing labels or groups."""
    for other in others if table.has_header and "path" in table.roles else ():
        keys = [name for name in table.columns if name in other.columns and name != table.roles["path"]]
        keys = [name for name in keys if other.roles.get("path", name) == name]
        offered = other.roles.keys() - table.roles.keys() & {"group", *request.named}
        is_beside = os.path.dirname(other.file) == os.path.dirname(table.file)
        if keys and is_beside and (offered or "label" not in table.roles):
            table = _joined(whole(table, request), whole(other, request), keys, request)
    return table


def _joined(table: Table, other: Table, keys: Sequence[str], request: Request) -> Table:
    """By the key with the most values. It must be unique in one table, and match most rows."""
    key = max(keys, key=lambda name: len(pc.unique(table.columns[name])))
    ours, theirs = (mapped(each.columns[key], plain_value) for each in (table, other))
    is_unique = any(len(pc.unique(ids)) == len(ids) for ids in (ours, theirs))
    places = pc.index_in(ours, theirs)
    if not is_unique or 2 * places.null_count >= len(places):
        return table
    columns = {name: cells.take(places).fill_null("") for name, cells in other.columns.items()}
    if "label" in other.roles:  # an image may have several rows there
        labels = collections.defaultdict(set)
        for own, label in zip(strings(theirs), strings(other.cells("label")), strict=True):
            labels[own].add(label.strip())
        columns[other.roles["label"]] = mapped(ours, lambda own: label_cell(sorted(labels[own] - {""})))
    columns = table.columns | {name: cells for name, cells in columns.items() if name not in table.columns}
    note = f"{os.path.basename(other.file)} is joined to {os.path.basename(table.file)} by {key!r}"
    new = table_of(table.file, list(columns), list(columns.values()), table.lines, request)
    return dataclasses.replace(new, notes=(*table.notes, note), joined=(*table.joined, other.file))


def located(table: Table, root: str, request: Request) -> Manifest | None:
    """A side table's rows, or None if they are not about the images in `root`."""
    rows = rows_of(whole(table, request), request)
    is_outside = not table.file.startswith(f"{root}/")
    search = Search([root], exactly=[os.path.dirname(table.file)], is_strict=False)
    try:
        return locate(rows, table.file, search) if len(rows) else None
    except DataError as error:
        if is_outside or isinstance(error, NotFound):
            return None
        raise


def filled_from(manifest: Manifest, tables: Sequence[Table], request: Request) -> Manifest:
    """With the groups that side tables give, and any domains or split whose column the user named."""
    wanted: list[str] = [role for role in ("domain", "split") if role in request.named]
    wanted += [] if request.group_column == NONE or manifest.has_final_groups else ["group"]
    for table in (table for table in tables if table.file not in manifest.tables and "path" in table.roles):
        roles = [role for role in wanted if role in table.roles and not manifest.has(role).all()]
        try:
            rows = located(table, manifest.store.root, request) if roles and not table.is_manifest else None
        except DataError as error:
            raise DataError(
                f"{error} To do without that table, set {option(f'{roles[0]}_column', NONE)}."
            ) from error
        if not rows:
            continue
        for role in roles:
            new = manifest.filled(rows, role)
            if new.has(role).sum() > manifest.has(role).sum():
                manifest = new.noting(f"{role.title()}s are taken from {table.roles[role]!r} in {table.file}")
                manifest = manifest.replace(tables=(*manifest.tables, table.file))
    return manifest
