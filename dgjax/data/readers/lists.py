"""Reads split lists and tables together: where the files are, and the domain, class and split of each."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from dgjax.data.manifest import Manifest, Store, first_filled, mapped
from dgjax.data.names import class_key, clean, list_name, part_of
from dgjax.data.problems import Problem
from dgjax.data.readers import labels
from dgjax.data.readers.columns import Table
from dgjax.data.readers.folders import what_folders_say
from dgjax.data.readers.locate import locate
from dgjax.data.readers.rows import rows_of, with_faults
from dgjax.data.readers.walk import absolute
from dgjax.data.request import NONE, Request
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed

_RANK = {"train": 0, "validation": 1, "test": 2, "": 3}

Lists = Mapping[str, Manifest]  # the rows of each file


def read_lists(given: Sequence[Table], root: str, request: Request, may_be_above: bool = False) -> Manifest:
    """The images that some tables name, which are below `root` or, if they `may_be_above`, near it."""
    tables = {table.file: table for table in given}
    lists = {file: rows_of(table, request) for file, table in tables.items()}
    starts = {file: _starts(file, root, request, may_be_above) for file in lists if len(lists[file])}
    lists = {file: locate(lists[file], file, starts[file], root, request.labels == "site") for file in starts}
    if not lists:
        raise DataError(f"{listed(tables)} names no images. Expected lines of `path label`, or such a table.")
    files = list(lists)
    if may_be_above:
        root = os.path.commonpath([rows.store.root for rows in lists.values()])
    is_manifest = all(table.is_manifest for table in given)
    if not is_manifest and request.labels != "ignored":
        lists = _completed(lists, tables, root, request)
    has_domains = any(rows.has("domain").any() for rows in lists.values())
    lists = {file: with_faults(rows, tables[file], request, has_domains) for file, rows in lists.items()}

    source = files[0] if len(files) == 1 else f"{count(len(files), 'list')} in {os.path.commonpath(files)}"
    whole = Manifest.of(f"{source}, naming images in {root}", Store(root), []).plus(*lists.values())
    whole = whole.replace(holder=list_name(files[0])[0], tables=tuple(files), has_final_groups=is_manifest)
    if is_manifest and len(whole.distinct("domain")) == 1:  # as it is written for data without domains
        whole = whole.replace(holder=whole.distinct("domain")[0], domain="")
    whole = whole.renaming("split", {"full": "train"})
    return _once_each(whole, np.repeat(np.array(files, object), list(map(len, lists.values()))), request)


def _starts(file: str, root: str, request: Request, may_be_above: bool) -> list[str]:
    """`pick` writes paths as they were typed, so a site's may also start in the working directory."""
    own = os.path.dirname(file)
    if request.labels == "site":
        return [root, own, absolute(os.curdir)]
    starts = [own, root] if own.startswith(f"{root}/") else [root]
    return [*starts, os.path.dirname(root)] if may_be_above else starts


def _completed(lists: Lists, tables: Mapping[str, Table], root: str, request: Request) -> dict[str, Manifest]:
    """With what the tables leave to the images' folders and to their own names."""
    first, *rest = lists.values()
    said = what_folders_say(first.plus(*rest), root, request)
    ends = itertools.accumulate(map(len, lists.values()))
    folders = {
        file: said.replace(table=said.table[end - len(lists[file]) : end])
        for file, end in zip(lists, ends, strict=True)
    }
    by_folder = _labelled_by_folders(lists, folders, said, request)
    result = by_folder or labels.named_by_files(lists, request.encoding)
    lacking = [file for file in lists if "domain" not in tables[file].roles]
    if by_folder and said.has("domain").any():
        domains, source = {file: folders[file]["domain"] for file in lacking}, "the folders in the paths"
    else:
        domains = {} if request.labels == "site" else _domains_by_name(list(lists), lacking)
        source = "the names of the lists or of their folders"
    for file, domain in domains.items():
        result[file] = result[file].replace(domain=domain).noting(f"Domains are taken from {source}")
    return {file: _with_split(rows, file, folders[file]) for file, rows in result.items()}


def _labelled_by_folders(
    lists: Lists, folders: Lists, said: Manifest, request: Request
) -> dict[str, Manifest]:
    """Nothing, unless the images lie in class folders.

    Each list is matched to the folders by itself, so neither its base nor its order of classes matters.
    """
    if request.label_column == NONE:
        return {file: _following(rows, file, folders[file], {}) for file, rows in lists.items()}
    matches = {
        file: labels.match_folders(rows["label"], folders[file]["label"]) for file, rows in lists.items()
    }
    if None in matches.values():
        labels.require_one_meaning(matches)
        return {}
    typed = {label for match in matches.values() for label in match or ()}
    # With one class in each list, only the domains' agreement shows that folders are classes.
    is_plain = (
        any(len(match or ()) > 1 for match in matches.values()) if typed else len(said.distinct("label")) > 1
    )
    are_the_models = bool(request.classes) and typed <= set(request.classes)
    if not said.has("domain").any() and (are_the_models or not is_plain):
        return {}
    return {file: _following(rows, file, folders[file], matches[file] or {}) for file, rows in lists.items()}


def _following(rows: Manifest, file: str, folders: Manifest, class_of: Mapping[str, str]) -> Manifest:
    if not class_of:
        return rows.replace(label=folders["label"]).noting("Each image's class is its folder")
    rows = labels.named(rows, class_of, "their folders")
    differs = pc.not_equal(mapped(rows["label"], class_key), mapped(folders["label"], class_key))
    slips = rows.where(np.asarray(differs) & rows.has("label")).table.to_pylist()
    reason = "labelled {label!r}, unlike its folder; the label is followed ({file}, line {line})"
    return rows.noting(problems=[Problem(row["path"], reason.format(file=file, **row)) for row in slips])


def _domains_by_name(files: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """The domain of each `wanted` list, if the lists' names or else their folders' names differ."""
    domains = {file: list_name(file)[0] for file in files}
    if len(set(domains.values())) == 1:
        domains = {file: _holder(file) for file in files}
    if len(set(domains.values())) == 1 and len(wanted) == len(files):
        return {}
    for file in (file for file in wanted if not domains[file]):
        raise DataError(
            f"Cannot tell which domain {file} describes, since its name holds none. Set data.lists to the "
            "one list to use, name each list <domain>_<split>, or add a domain column."
        )
    return {file: domains[file] for file in wanted}


def _holder(file: str) -> str:
    """The name of a list's folder, or of the one above `train/`."""
    above, name = os.path.split(os.path.dirname(file))
    return clean(os.path.basename(above) if part_of(name) else name)


def _with_split(rows: Manifest, file: str, folders: Manifest) -> Manifest:
    beside = part_of(os.path.basename(os.path.dirname(file)))
    new = rows.replace(
        split=functools.reduce(first_filled, [rows["split"], list_name(file)[1], folders["split"], beside])
    )
    is_inferred = new.has("split").any() and not rows.has("split").any()
    return new.noting("The split is taken from the names of the lists or folders") if is_inferred else new


def _once_each(whole: Manifest, files: np.ndarray, request: Request) -> Manifest:
    """Keeps one row for each image and label. PACS's test lists repeat its other two by design."""
    counts = pc.value_counts(whole["path"])
    repeated = whole.among("path", counts.field("values").filter(pc.greater(counts.field("counts"), 1)))
    places = np.flatnonzero(repeated & ~whole.has("fault"))
    rows = zip(places.tolist(), whole.table.take(places).to_pylist(), strict=True)
    kept = np.ones(len(whole), bool)
    first: dict[str, tuple[int, dict[str, str]]] = {}
    problems = []
    for i, row in sorted(rows, key=lambda pair: (not pair[1]["label"], _RANK[pair[1]["split"]])):
        j, earlier = first.setdefault(row["path"], (i, row))
        splits = {row["split"], earlier["split"]}
        conflict = row["label"] and _conflict(earlier, row)
        if conflict and (request.labels == "site" or (files[i] != files[j] and len(splits - {""}) < 2)):
            raise DataError(
                f"{listed(dict.fromkeys([files[j], files[i]]), 2, ' and ')}: {row['path']} is both "
                f"{conflict}. Correct one, or set data.lists (or --lists) to the table to use."
            )
        kept[i] = i == j or bool(conflict)
        if not kept[i] and row["label"] and (len(splits) == 1 or splits == {"train", "validation"}):
            problems.append(Problem(row["path"], f"listed again in {files[i]}, and used once"))
    return whole.where(kept).noting(problems=problems)


def _conflict(one: Mapping[str, str], other: Mapping[str, str]) -> str:
    for role in ("label", "domain"):
        if class_key(one[role]) != class_key(other[role]):
            return f"{one[role]!r} and {other[role]!r}"
    return ""
