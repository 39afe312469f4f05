"""Gives images their patients, or other groups, from tables that did not give their labels."""

import dataclasses
import os
from collections.abc import Sequence

from dgjax.data.listing import Listing, Notes, Problem
from dgjax.data.names import class_key
from dgjax.data.readers.columns import NONE, TableOptions, option
from dgjax.data.readers.mentions import Mentions, normal
from dgjax.data.readers.tables import read_entries
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed


def with_groups(listing: Listing, files: Sequence[str], images: Mentions, options: TableOptions) -> Listing:
    if not files or all(row.group for row in listing.rows):
        return listing
    group_of: dict[str, str] = {}
    for file in files:
        notes = Notes()
        own = _groups_in(file, images, options, notes)
        if own:
            listing = listing.noting(f"Groups are taken from {notes.columns['group']!r} in {file}")
        group_of = own | group_of
    rows = [
        row._replace(group=row.group or group_of.get(_file(listing.store.root, row.name), ""))
        for row in listing.rows
    ]
    return dataclasses.replace(listing, rows=rows)


def _file(root: str, name: str) -> str:
    return os.path.normpath(os.path.join(root, name))


def _groups_in(file: str, images: Mentions, options: TableOptions, notes: Notes) -> dict[str, str]:
    group_of = {}
    for entry in read_entries(file, options, notes, labelled=False):
        if not entry.group:
            continue
        found = images.find(normal(entry.path), file, [entry.domain or "", entry.split, entry.label])
        if len(found) > 1:
            raise DataError(
                f"{file}, line {entry.line}: {entry.path} may be {listed(found, 2, ' or ')}, so its group is "
                f"unknown. Write whole paths, or set {option('group_column', NONE)}."
            )
        if found:
            group_of[_file(images.tree.root, found[0])] = entry.group
    return group_of


def with_tidy_groups(listing: Listing) -> Listing:
    """Makes `P01` and `p01` one group, and counts the images that have none."""
    typed = sorted({row.group for row in listing.rows})
    if typed == [""]:
        return listing
    spelling = {class_key(group): group for group in reversed(typed)}
    rows = [row._replace(group=spelling[class_key(row.group)]) for row in listing.rows]
    listing = dataclasses.replace(listing, rows=rows)
    blank = [row.name for row in rows if not row.group]
    if not blank:
        return listing
    reason = f"no group is given for {count(len(blank), 'image')} ({listed(blank, 3)}), so each is its own"
    return listing.noting(problems=[Problem(listing.store.path(""), reason)])
