"""Turns split lists and tables into rows: where the files are, and which domain, class and part each has."""

import collections
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from dgjax.data.listing import Files, Listing, Notes, Problem, Row, bullets, merges
from dgjax.data.names import class_key, clean, loose_key, part_of, spellings
from dgjax.data.readers.columns import SKIP, TableOptions, parts_of
from dgjax.data.readers.folders import Place, places
from dgjax.data.readers.labels import AGREEMENT, Located, classes_by_folder, classes_by_number
from dgjax.data.readers.locate import Clues, Locator
from dgjax.data.readers.tables import Entry, read_entries
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed

_RANK = {"train": 0, "full": 0, "validation": 1, "test": 2, "": 3}
_GAPS = ("no label", "no domain", "no group")
_IDLE_WORDS = "kfold list lists split labels label metadata annotations classes images all"

_Rows = dict[tuple[str, str, str], Row]  # by domain, label and name


def read_lists(files: Sequence[str], starts: Sequence[str], options: TableOptions) -> Listing:
    """The images that `files` name. Their paths start in or below one of the folders `starts`."""
    notes = Notes()
    root, lists = _locate(_read(files, options, notes), starts, notes)
    place = places(name for one in lists for name in one.names)
    folder_classes = classes_by_folder(lists, place, options, notes)
    classes = folder_classes or classes_by_number(lists, options, notes)
    by_folder = bool(folder_classes) and any(domain for domain, _, _ in place.values())
    domains = [None] * len(lists) if by_folder else _domains_by_name(lists)
    _require_agreement(lists, classes)
    _note_domains(lists, domains, notes)
    rows: _Rows = {}
    for one, class_of, domain in zip(lists, classes, domains, strict=True):
        for entry, row, fault in _rows(one, class_of, domain, place, bool(folder_classes)):
            if entry.group == "" and options.group_column and fault not in _GAPS:
                fault = "no group"
            fault = entry.fault or fault
            usable = fault not in _GAPS and not entry.fault
            if reason := (_add(rows, row) if usable else "") or fault:
                reason, kind = f"{reason} ({one.file}, line {entry.line})", "note" if usable else "unusable"
                notes.problems.append(Problem(os.path.join(root, row.name), reason, kind, row.domain))
    if not rows:
        raise DataError(f"No line of {listed(files)} is complete:{bullets(notes.problems)}")
    if any(row.part for row in rows.values()) and not any(e.split for one in lists for e in one.entries):
        notes.say("The split is taken from the names of the lists or of the folders")
    where = os.path.commonpath(files)
    source = files[0] if len(files) == 1 else f"{count(len(files), 'list')} in {where}"
    layout = f"{source}, naming images in {root}"
    named = (
        [f"Lists: {listed((os.path.relpath(file, where) for file in files), 12)}"] if len(files) > 1 else []
    )
    listing = Listing(layout, Files(root), _spelled(rows, where, notes), [], _name_and_part(files[0])[0])
    return notes.add_to(listing.noting(*named))


def _rows(
    one: Located,
    class_of: Mapping[str, str],
    domain: str | None,
    place: Mapping[str, Place],
    in_classes: bool,
) -> Iterator[tuple[Entry, Row, str]]:
    """Each line's row, and any fault in it. With no column and no `domain`, the folders give the domain."""
    part, beside = _name_and_part(one.file)[1], part_of(os.path.basename(os.path.dirname(one.file)))
    for entry, name in zip(one.entries, one.names, strict=True):
        folder = place[name.rpartition("/")[0]]
        label = class_of.get(entry.label, "") if class_of or not in_classes else folder.label
        own = entry.domain if entry.domain is not None else folder.domain if domain is None else domain
        fault = ""
        if not label or (not own and (entry.domain is not None or domain is None)):
            fault = "no domain" if label else "no label"
        elif in_classes and label != folder.label and class_key(label) != class_key(folder.label):
            fault = f"labelled {label!r}, unlike its folder; the label is followed"
        yield (
            entry,
            Row(own, label, name, entry.split or part or folder.part or beside, entry.group or ""),
            fault,
        )


def _read(files: Sequence[str], options: TableOptions, notes: Notes) -> dict[str, list[Entry]]:
    """Each file's entries that have a path and are wanted, with the part that their split stands for."""
    tables = {file: read_entries(file, options, notes) for file in files}
    values = collections.Counter(entry.split for entries in tables.values() for entry in entries)
    parts = parts_of(values, options, os.path.commonpath(files), notes)
    several = _joined_labels({entry.label for entries in tables.values() for entry in entries})
    for file, entries in tables.items():
        entries = [
            e._replace(label="", fault=f"several labels: {e.label}") if e.label in several else e
            for e in entries
        ]
        notes.problems += [
            Problem(file, f"left out: line {e.line} has no path") for e in entries if not e.path
        ]
        wanted = (entry for entry in entries if entry.path and parts[entry.split] != SKIP)
        tables[file] = [
            entry._replace(split=parts[entry.split]) if entry.split else entry for entry in wanted
        ]
    if not any(tables.values()):
        raise DataError(f"The column of paths in {listed(files)} is empty, or every row is skipped.")
    return {file: entries for file, entries in tables.items() if entries}


def _joined_labels(labels: set[str]) -> set[str]:
    """Those such as `cat|dog`, where `cat` and `dog` are labels too."""
    pieces = {label: re.split(r"\s*[,;|]\s*", label) for label in labels}
    return {label for label, own in pieces.items() if len(own) > 1 and labels.issuperset(own)}


def _locate(
    tables: Mapping[str, list[Entry]], starts: Sequence[str], notes: Notes
) -> tuple[str, list[Located]]:
    locator, found = Locator(), {}
    for file, entries in tables.items():
        name, part = _name_and_part(file)
        column = {entry.domain or "" for entry in entries}
        clues = Clues(file, {name, *(column if len(column) == 1 else ())} - {""}, part)
        found[file] = locator.resolve([entry.path for entry in entries], starts, clues, notes)
    root = os.path.commonpath([base for base, _ in found.values()])
    return root, [
        Located(file, tables[file], _rebased(names, base, root)) for file, (base, names) in found.items()
    ]


def _rebased(names: list[str], base: str, root: str) -> list[str]:
    prefix = os.path.relpath(base, root).replace(os.sep, "/")
    return names if base == root else [name if os.path.isabs(name) else f"{prefix}/{name}" for name in names]


def _name_and_part(file: str) -> tuple[str, str]:
    """("art_painting", "validation") for `art_painting_crossval_kfold.txt`."""
    words = re.findall(r"[\s_.-]*[^\s_.-]+", os.path.splitext(os.path.basename(file))[0])
    parts = [part_of(word) for word in words if part_of(word) not in ("", "full")]
    name = "".join(word for word in words if not part_of(word) and loose_key(word) not in _IDLE_WORDS.split())
    return clean(name.lstrip(" _.-")), parts[-1] if parts else ""


def _domains_by_name(lists: list[Located]) -> Sequence[str | None]:
    """Each list's domain, if the lists' names or else their folders' names differ."""
    names = [_name_and_part(one.file)[0] for one in lists]
    folders = [_holder(one.file) for one in lists]
    domains = names if len(set(names)) > 1 else folders
    has_column = [one.entries[0].domain is not None for one in lists]
    if all(has_column) or (len(set(domains)) == 1 and not any(has_column)):
        return [""] * len(lists)
    owners: dict[str, int] = {}
    for i, one in enumerate(lists):
        shared = next((name for name in one.names if domains[owners.setdefault(name, i)] != domains[i]), None)
        if shared or not (domains[i] or has_column[i]):
            why = f"{lists[owners[shared]].file} also names {shared}" if shared else "its name holds none"
            raise DataError(
                f"Cannot tell which domain {one.file} describes: {why}. Set data.lists to the one list to "
                "use, name each list <domain>_<split>, or add a domain column."
            )
    return domains


def _holder(file: str) -> str:
    """The name of a list's folder, or of the one above `train/`."""
    above, name = os.path.split(os.path.dirname(file))
    return clean(os.path.basename(above) if part_of(name) else name)


def _note_domains(lists: list[Located], domains: Sequence[str | None], notes: Notes) -> None:
    for one, domain in zip(lists, domains, strict=True):
        if one.entries[0].domain is None and domain != "":
            source = (
                "the folders in the paths" if domain is None else "the names of the lists or of their folders"
            )
            notes.say(f"Domains are taken from {source}")


def _require_agreement(lists: list[Located], classes: Sequence[Mapping[str, str]]) -> None:
    """Two files that label an image differently cannot both be true. The parts of a split may have slips."""
    if len(lists) < 2:
        return
    first: dict[str, tuple[int, str]] = {}
    for i, (one, class_of) in enumerate(zip(lists, classes, strict=True)):
        shared: collections.Counter[int] = collections.Counter()
        differing = collections.defaultdict(list)
        for entry, name in zip(one.entries, one.names, strict=True):
            if label := class_of.get(entry.label):
                owner, theirs = first.setdefault(name, (i, label))
                if owner != i:
                    shared[owner] += 1
                    if class_key(theirs) != class_key(label):
                        differing[owner].append(f"{name} ({theirs!r} and {label!r})")
        for owner, images in differing.items():
            parts = {_name_and_part(each.file)[1] for each in (lists[owner], one)} - {""}
            if len(parts) < 2 or len(images) > (1 - AGREEMENT) * shared[owner]:
                raise DataError(
                    f"{lists[owner].file} and {one.file} disagree on {count(len(images), 'label')}: "
                    f"{listed(images, 3)}. Set data.lists (or --lists) to the one to use, "
                    "or correct the other."
                )


def _add(rows: _Rows, row: Row) -> str:
    """Adds an image once, and says so if it was there. PACS's test lists repeat its other two by design."""
    earlier = rows.get(row[:3])
    if earlier is None or _RANK[row.part] < _RANK[earlier.part]:
        rows[row[:3]] = row
    if earlier is None:
        return ""
    if earlier.part == row.part:
        return "duplicate: listed again, and used once"
    both = {earlier.part, row.part} == {"train", "validation"}
    return "duplicate: listed for training and for validation, and used for training" if both else ""


def _spelled(rows: _Rows, where: str, notes: Notes) -> list[Row]:
    """The rows with one spelling for each domain, and a note wherever that merges two."""
    domain_of = spellings([[domain] for domain in {domain for domain, _, _ in rows}])
    domain_of = {typed: clean(domain) for typed, domain in domain_of.items()}
    label_of = {label: clean(label) for label in {label for _, label, _ in rows}}
    for role, noun, name_of in (("domain", "domain", domain_of), ("label", "class", label_of)):
        cells = notes.typed[role]
        spelled = {value: name_of[value] for value in name_of.keys() - set(cells.values())}
        spelled |= {typed: name_of[value] for typed, value in cells.items() if value in name_of}
        notes.problems += merges(where, noun, spelled)
    for key, (domain, label, name, part, group) in rows.items():  # in place: there may be a million
        rows[key] = Row(domain_of[domain], label_of[label], name, "train" if part == "full" else part, group)
    return list(rows.values())
