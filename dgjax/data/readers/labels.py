"""What the labels in lists mean: themselves, their class folders, or lines of `classes.txt`."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence

from dgjax.data.listing import Notes
from dgjax.data.names import class_key, clean
from dgjax.data.readers.columns import NONE, TableOptions
from dgjax.data.readers.folders import Place
from dgjax.data.readers.tables import Entry
from dgjax.data.readers.text import read_text
from dgjax.errors import DataError
from dgjax.runtime.words import listed

AGREEMENT = 0.8  # the share of lines on which a label and its folder must go together


@dataclasses.dataclass(frozen=True)
class Located:
    """A list whose images have been looked for."""

    file: str
    entries: list[Entry]
    names: list[str]  # each entry's file, as the store calls it


def classes_by_folder(
    lists: list[Located], place: Mapping[str, Place], options: TableOptions, notes: Notes
) -> list[dict[str, str]]:
    """What each list's labels mean, if the images lie in class folders; if not, nothing.

    Each list is matched to the folders by itself, so neither its base nor its order of classes matters.
    """
    if options.label_column == NONE:
        notes.say("Each image's class is its folder")
        return [{} for _ in lists]
    votes = [_votes(one, place) for one in lists]
    matches = [_match_folders(own) for own in votes]
    agreed = [match for match in matches if match is not None]
    known = {name for match in agreed if len(match) > 1 for name in match.values()}
    domains = any(domain for domain, _, _ in place.values())
    for one, own, match in zip(lists, votes, matches, strict=True):
        folders = {folder for _, folder in own}
        numbered = all(_is_number(label) for label, _ in own) and len(folders) == len({n for n, _ in own})
        if match is None and numbered and len(folders) > 1 and folders <= known:
            raise DataError(
                f"The labels in {one.file} do not follow the class folders, as those of the other lists do. "
                "Correct that list, or leave the lists out to use the folders."
            )
    clash = _clash(lists, matches)
    # With one class in each list, only the domains' agreement shows that folders are classes.
    if len(agreed) == len(lists) and (known or domains or _only_paths(lists, place)):
        if clash:
            notes.warn(
                os.path.commonpath([one.file for one in lists]), f"{clash}. Each list follows its folders"
            )
        else:
            _note_numbers(collections.ChainMap(*agreed), "their folders", notes)
        if not all(agreed):
            notes.say("An image with no label takes the name of its folder")
        return agreed
    if clash:
        raise DataError(f"{clash}, and not every list has class folders. Write class names as labels.")
    return []


def _is_number(label: str) -> bool:
    return label.removeprefix("-").isdecimal()


def _clash(lists: list[Located], matches: Sequence[Mapping[str, str] | None]) -> str:
    """Words for the first number that two lists use for different class folders."""
    first: dict[str, tuple[str, str]] = {}
    for one, match in zip(lists, matches, strict=True):
        for label, name in sorted(match.items()) if match and len(match) > 1 else ():
            theirs, file = first.setdefault(label, (name, one.file))
            if class_key(theirs) != class_key(name):
                return f"Label {label} is {theirs!r} in {file} and {name!r} in {one.file}"
    return ""


def _note_numbers(class_of: Mapping[str, str], source: str, notes: Notes) -> None:
    named = sorted(
        (int(label), name) for label, name in class_of.items() if _is_number(label) and label != name
    )
    if named:
        notes.say(f"Numbered labels are named by {source}: {listed(f'{n} is {name}' for n, name in named)}")


def _only_paths(lists: list[Located], place: Mapping[str, Place]) -> bool:
    bare = not any(entry.label or entry.domain for one in lists for entry in one.entries)
    return bare and len({folder.label for folder in place.values()}) > 1


def _votes(one: Located, place: Mapping[str, Place]) -> collections.Counter[tuple[str, str]]:
    """How often each label meets each class folder."""
    folders = (place[name.rpartition("/")[0]].label for name in one.names)
    return collections.Counter(zip((entry.label for entry in one.entries), folders, strict=True))


def _match_folders(votes: collections.Counter[tuple[str, str]]) -> dict[str, str] | None:
    """The class of each label, if labels and folders pair off but for a few slips. Empty for bare paths."""
    labelled = [(label, folder, times) for (label, folder), times in votes.most_common() if label]
    class_of: dict[str, str] = {}
    for label, folder, _ in labelled:
        if not _is_number(label):
            class_of[label] = clean(label)
        elif label not in class_of and folder and folder not in class_of.values():
            class_of[label] = folder
    if any(label not in class_of for label, _, _ in labelled):
        return None
    agreeing = sum(n for label, folder, n in labelled if class_key(class_of[label]) == class_key(folder))
    return class_of if agreeing >= AGREEMENT * sum(n for _, _, n in labelled) else None


def classes_by_number(lists: list[Located], options: TableOptions, notes: Notes) -> list[dict[str, str]]:
    """Labels stand for themselves, unless they are numbers and a `classes.txt` beside the list names them."""
    labels = [{entry.label for entry in one.entries} for one in lists]
    numbers = [{int(label) for label in own if _is_number(label)} for own in labels]
    files = [os.path.join(os.path.dirname(one.file), "classes.txt") for one in lists]
    present = list(filter(os.path.isfile, dict.fromkeys(files)))
    numbered = any(numbers) and all(_is_number(label) for label in set().union(*labels) - {""})
    _require_one_sign(lists)
    if not (numbered and present):
        _require_one_base(lists, numbers)
        return [{label: clean(label) for label in own} for own in labels]
    lines = {file: _class_names(file, options) for file in present}
    if len(set(lines.values())) == 1:
        files = [present[0]] * len(lists)
    names = {}
    for file in dict.fromkeys(files):
        if file not in lines:
            raise DataError(
                f"{listed(present)} differ, and {file} does not exist. Write class names as labels."
            )
        own = [i for i, its in enumerate(files) if its == file]
        if len(lines[file]) <= max(n for i in own for n in [0, *numbers[i]]):
            _require_one_base([lists[i] for i in own], [numbers[i] for i in own])
        names[file] = _numbered(file, lines[file], {n for i in own for n in numbers[i]})
        _note_numbers(names[file], file, notes)
    return [names[file] for file in files]


def _require_one_base(lists: list[Located], numbers: list[set[int]]) -> None:
    """Refuses a list that has no 0, and goes one past the largest label of the lists that do."""
    from_zero = {max(own): one for one, own in zip(lists, numbers, strict=True) if 0 in own and len(own) > 1}
    for other, theirs in zip(lists, numbers, strict=True):
        if from_zero and len(theirs) > 1 and 0 not in theirs and max(theirs) == max(from_zero) + 1:
            raise _two_bases(from_zero[max(from_zero)].file, 0, other.file, 1)


def _require_one_sign(lists: list[Located]) -> None:
    """Refuses -1, 0, 1 beside 0, 1, 2, and -1, 1 beside 0, 1, in two lists or in two domains of one."""
    numbers = collections.defaultdict(set)
    for one in lists:
        for domain, label in {(entry.domain, entry.label) for entry in one.entries}:
            if _is_number(label):
                numbers[f"{one.file} for {domain}" if domain else one.file].add(int(label))
    negative = {where: own for where, own in numbers.items() if min(own) < 0}
    known = set().union(*negative.values())
    for where, own in numbers.items():
        if negative and where not in negative and not own <= known:
            raise _two_bases(next(iter(negative)), min(known), where, min(own))


def _two_bases(first: str, low: int, other: str, start: int) -> DataError:
    return DataError(
        f"{first} counts labels from {low} and {other} from {start}, it seems, and no class folders show "
        "whether they mean the same classes. Number them alike, write class names, or name every number in "
        "a classes.txt."
    )


def _class_names(file: str, options: TableOptions) -> tuple[str, ...]:
    lines = read_text(file, options.encoding).removeprefix("\ufeff").splitlines()
    return tuple(clean(line) for line in lines if line.strip())


def _numbered(file: str, names: Sequence[str], numbers: set[int]) -> dict[str, str]:
    low, high = min(numbers, default=0), max(numbers, default=0)
    bases = [base for base in (0, 1) if low >= base and high < len(names) + base]
    if len(bases) != 1:
        raise DataError(
            f"Labels run from {low} to {high}, which fits the {len(names)} names in {file} "
            f"counted from {'either 0 or 1' if bases else 'neither 0 nor 1'}. Write class names as labels."
        )
    return {str(i): name for i, name in enumerate(names, bases[0])}
