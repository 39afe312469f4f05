"""Turns split lists and tables into rows: where the files are, and what their numbers and names mean."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from dgjax.data.folders import Place, places
from dgjax.data.listing import Files, Listing, Problem, Row, bullets, count, some
from dgjax.data.locate import Locator
from dgjax.data.names import class_key, clean, loose_key, part_of, spellings
from dgjax.data.tables import Entry, read_entries, to_text
from dgjax.errors import DataError

_RANK = {"train": 0, "full": 0, "validation": 1, "test": 2, "": 3}
_AGREEMENT = 0.8  # the share of lines on which a label and its folder must go together
_IDLE_WORDS = (
    "kfold",
    "list",
    "lists",
    "split",
    "labels",
    "label",
    "metadata",
    "annotations",
    "images",
    "all",
)


@dataclasses.dataclass(frozen=True)
class _List:
    file: str
    entries: list[Entry]
    names: list[str]  # each entry's file, as the store calls it


def read_lists(files: Sequence[str], starts: Sequence[str]) -> Listing:
    """The images that `files` name. Their paths start in or below one of the folders `starts`."""
    root, lists, problems = _locate(files, starts)
    place = places(name for one in lists for name in one.names)
    folder_classes = _classes_by_folder(lists, place)
    classes = folder_classes or _classes_by_number(lists)
    by_folder = bool(folder_classes) and any(domain for domain, _, _ in place.values())
    domains = [None] * len(lists) if by_folder else _domains_by_name(lists)
    parts: dict[tuple[str, str, str], str] = {}
    for one, class_of, domain in zip(lists, classes, domains, strict=True):
        for entry, row, fault in _rows(one, class_of, domain, place, bool(folder_classes)):
            usable = fault not in ("no label", "no domain")
            if reason := (_add(parts, row) if usable else "") or fault:
                reason, kind = f"{reason} ({one.file}, line {entry.line})", "note" if usable else "unusable"
                problems.append(Problem(os.path.join(root, row.name), reason, kind, row.domain))
    if not parts:
        raise DataError(f"No line of {some(files)} is complete:{bullets(problems)}")
    source = files[0] if len(files) == 1 else f"{count(len(files), 'list')} in {os.path.commonpath(files)}"
    layout = f"{source}, naming images in {root}{_numbering(classes)}"
    return Listing(layout, Files(root), _as_rows(parts), problems, _name_and_part(files[0])[0])


def _rows(
    one: _List, class_of: Mapping[str, str], domain: str | None, place: Mapping[str, Place], in_classes: bool
) -> Iterator[tuple[Entry, Row, str]]:
    """Each line's row, and any fault in it. With no column and no `domain`, the folders give the domain."""
    part = _name_and_part(one.file)[1]
    for entry, name in zip(one.entries, one.names, strict=True):
        folder = place[name.rpartition("/")[0]]
        label = class_of.get(entry.label, "") if class_of else folder.label
        own = entry.domain if entry.domain is not None else folder.domain if domain is None else domain
        fault = ""
        if not label or (not own and (entry.domain is not None or domain is None)):
            fault = "no domain" if label else "no label"
        elif in_classes and label != folder.label and class_key(label) != class_key(folder.label):
            fault = f"labelled {label!r}, unlike its folder; the label is followed"
        yield entry, Row(own, label, name, entry.part or part or folder.part), fault


def _locate(files: Sequence[str], starts: Sequence[str]) -> tuple[str, list[_List], list[Problem]]:
    locator, located, problems = Locator(), [], []
    for file in files:
        every = read_entries(file)
        problems += [Problem(file, f"left out: line {e.line} has no path") for e in every if not e.path]
        if entries := [entry for entry in every if entry.path]:
            hint = _name_and_part(file)[0] or os.path.basename(os.path.dirname(file))
            located.append((file, entries, *locator.resolve(file, [e.path for e in entries], starts, hint)))
    if not located:
        raise DataError(f"The column of paths in {some(files)} is empty.")
    root = os.path.commonpath([base for _, _, base, _ in located])
    lists = [_List(file, entries, _rebased(names, base, root)) for file, entries, base, names in located]
    return root, lists, problems


def _rebased(names: list[str], base: str, root: str) -> list[str]:
    prefix = os.path.relpath(base, root).replace(os.sep, "/")
    return names if base == root else [name if os.path.isabs(name) else f"{prefix}/{name}" for name in names]


def _name_and_part(file: str) -> tuple[str, str]:
    """("art_painting", "validation") for `art_painting_crossval_kfold.txt`."""
    words = re.findall(r"[\s_.-]*[^\s_.-]+", os.path.splitext(os.path.basename(file))[0])
    parts = [part_of(word) for word in words if part_of(word) not in ("", "full")]
    name = "".join(word for word in words if not part_of(word) and loose_key(word) not in _IDLE_WORDS)
    return clean(name.lstrip(" _.-")), parts[-1] if parts else ""


def _domains_by_name(lists: list[_List]) -> Sequence[str | None]:
    """Each list's domain, if the lists' names or else their folders' names differ."""
    names = [_name_and_part(one.file)[0] for one in lists]
    folders = [clean(os.path.basename(os.path.dirname(one.file))) for one in lists]
    domains = names if len(set(names)) > 1 or all(map(part_of, folders)) else folders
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


def _classes_by_folder(lists: list[_List], place: Mapping[str, Place]) -> list[dict[str, str]]:
    """What each list's labels mean, if the images lie in class folders; if not, nothing.

    Each list is matched to the folders by itself, so neither its base nor its order of classes matters.
    """
    votes = [_votes(one, place) for one in lists]
    matches = [_match_folders(own) for own in votes]
    agreed = [match for match in matches if match is not None]
    known = {name for match in agreed if len(match) > 1 for name in match.values()}
    domains = any(domain for domain, _, _ in place.values())
    for one, own, match in zip(lists, votes, matches, strict=True):
        folders = {folder for _, folder in own}
        numbered = all(label.isdecimal() for label, _ in own) and len(folders) == len({n for n, _ in own})
        if match is None and numbered and len(folders) > 1 and folders <= known:
            raise DataError(
                f"The labels in {one.file} do not follow the class folders, as those of the other lists do. "
                "Correct that list, or leave the lists out to use the folders."
            )
    # With one class in each list, only the domains' agreement shows that folders are classes.
    return agreed if len(agreed) == len(lists) and (known or domains or _only_paths(lists, place)) else []


def _only_paths(lists: list[_List], place: Mapping[str, Place]) -> bool:
    bare = not any(entry.label or entry.domain for one in lists for entry in one.entries)
    return bare and len({folder.label for folder in place.values()}) > 1


def _votes(one: _List, place: Mapping[str, Place]) -> collections.Counter[tuple[str, str]]:
    """How often each label meets each class folder."""
    folders = (place[name.rpartition("/")[0]].label for name in one.names)
    return collections.Counter(zip((entry.label for entry in one.entries), folders, strict=True))


def _match_folders(votes: collections.Counter[tuple[str, str]]) -> dict[str, str] | None:
    """The class of each label, if labels and folders pair off but for a few slips. Empty for bare paths."""
    labelled = [(label, folder, times) for (label, folder), times in votes.most_common() if label]
    class_of: dict[str, str] = {}
    for label, folder, _ in labelled:
        if not label.isdecimal():
            class_of[label] = clean(label)
        elif label not in class_of and folder and folder not in class_of.values():
            class_of[label] = folder
    if any(label not in class_of for label, _, _ in labelled):
        return None
    agreeing = sum(n for label, folder, n in labelled if class_key(class_of[label]) == class_key(folder))
    return class_of if agreeing >= _AGREEMENT * sum(n for _, _, n in labelled) else None


def _classes_by_number(lists: list[_List]) -> list[dict[str, str]]:
    """Labels stand for themselves, unless they are numbers and a `classes.txt` names them."""
    labels = [{entry.label for entry in one.entries} for one in lists]
    numbers = [sorted(int(label) for label in own if label.isdecimal()) for own in labels]
    for one, own in zip(lists, numbers, strict=True):
        for other, theirs in zip(lists, numbers, strict=True):
            if len(own) > 1 and own[0] == 0 and theirs == [number + 1 for number in own]:
                raise DataError(
                    f"{one.file} counts labels from 0 and {other.file} from 1, and no class folders show "
                    "whether they mean the same classes. Number them alike, or write class names."
                )
    every = set().union(*labels)
    file = os.path.join(os.path.dirname(lists[0].file), "classes.txt")
    numbered = all(label.isdecimal() for label in every - {""}) and any(numbers) and os.path.isfile(file)
    names = _class_file(file, {number for own in numbers for number in own}) if numbered else {}
    return [{label: names.get(label, clean(label)) for label in every}] * len(lists)


def _class_file(file: str, numbers: set[int]) -> dict[str, str]:
    with open(file, "rb") as opened:
        names = [clean(line) for line in to_text(opened.read()).splitlines() if line.strip()]
    bases = [base for base in (0, 1) if min(numbers) >= base and max(numbers) < len(names) + base]
    if len(bases) != 1:
        raise DataError(
            f"Labels run from {min(numbers)} to {max(numbers)}, which fits the {len(names)} names in {file} "
            f"counted from {'either 0 or 1' if bases else 'neither 0 nor 1'}. Write class names as labels."
        )
    return {str(i): name for i, name in enumerate(names, bases[0])}


def _add(parts: dict[tuple[str, str, str], str], row: Row) -> str:
    """Adds an image once, and says so if it was there. PACS's test lists repeat its other two by design."""
    earlier = parts.get(row[:3])
    parts[row[:3]] = row.part if earlier is None else min(earlier, row.part, key=_RANK.__getitem__)
    if earlier == row.part:
        return "duplicate: listed again, and used once"
    both = earlier is not None and {earlier, row.part} == {"train", "validation"}
    return "duplicate: listed for training and for validation, and used for training" if both else ""


def _as_rows(rows: Mapping[tuple[str, str, str], str]) -> list[Row]:
    domain_of = spellings([[domain] for domain in {domain for domain, _, _ in rows}])
    domain_of = {typed: clean(domain) for typed, domain in domain_of.items()}
    label_of = {label: clean(label) for label in {label for _, label, _ in rows}}
    return [
        Row(domain_of[domain], label_of[label], name, "train" if part == "full" else part)
        for (domain, label, name), part in rows.items()
    ]


def _numbering(classes: list[dict[str, str]]) -> str:
    numbers = [
        int(label) for own in classes for label, name in own.items() if label.isdecimal() and label != name
    ]
    return f", with labels counted from {min(numbers)}" if numbers else ""
