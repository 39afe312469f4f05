"""What numbered labels stand for: their class folders, the lines of a file of names, or themselves."""

import collections
import os
from collections.abc import Mapping, Sequence

import pyarrow as pa

from dgjax.data.manifest import Manifest, strings
from dgjax.data.names import class_key, clean, is_number
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import IMAGE_ENDING
from dgjax.errors import DataError
from dgjax.runtime.words import listed

AGREEMENT = 0.8  # the share of lines on which a label and its folder must go together
_NAME_FILES = ("classes.txt", "synsets.txt", "class_names.txt", "classnames.txt", "labels.txt", "obj.names")


def match_folders(labels: pa.Array, folders: pa.Array) -> dict[str, str] | None:
    """The class of each label, if labels and folders pair off but for a few rows. Empty for bare paths."""
    pairs = pa.table([labels, folders], ["label", "folder"]).group_by(["label", "folder"], use_threads=False)
    counts = pairs.aggregate([([], "count_all")]).sort_by([("count_all", "descending")]).to_pylist()
    votes = [tuple(row.values()) for row in counts if row["label"]]
    class_of: dict[str, str] = {}
    for label, folder, _ in votes:
        if not is_number(label):
            class_of[label] = label
        elif label not in class_of and folder and folder not in class_of.values():
            class_of[label] = folder
    if any(label not in class_of for label, _, _ in votes):
        return None
    agreeing = sum(times for label, folder, times in votes if class_key(class_of[label]) == class_key(folder))
    return class_of if agreeing >= AGREEMENT * sum(times for _, _, times in votes) else None


def require_one_meaning(matches: Mapping[str, Mapping[str, str] | None]) -> None:
    """Refuses lists that use one number for different class folders, where others have only numbers."""
    first: dict[str, tuple[str, str]] = {}
    for file, match in matches.items():
        for label, name in sorted(match.items()) if match and len(match) > 1 else ():
            theirs, other = first.setdefault(label, (name, file))
            if class_key(theirs) != class_key(name):
                raise DataError(
                    f"Label {label} is {theirs!r} in {other} and {name!r} in {file}, and not every list has "
                    "class folders. Write class names as labels."
                )


def named(rows: Manifest, class_of: Mapping[str, str], source: str) -> Manifest:
    numbers = sorted(int(label) for label, name in class_of.items() if is_number(label) and label != name)
    meanings = listed(f"{number} is {class_of[str(number)]}" for number in numbers)
    rows = rows.noting(f"Numbered labels are named by {source}: {meanings}") if numbers else rows
    return rows.renaming("label", class_of)


def named_by_files(lists: Mapping[str, Manifest], encoding: str) -> dict[str, Manifest]:
    """Labels stand for themselves, unless all are numbers and a file beside the lists names them."""
    labels = [label for rows in lists.values() for label in rows.distinct("label")]
    files = {file: _name_file(os.path.dirname(file), encoding) for file in lists}
    present = dict(filter(None, files.values()))
    if not labels or not all(map(is_number, labels)) or not present:
        _require_one_base(lists)
        return dict(lists)
    if len(set(present.values())) == 1:
        files = dict.fromkeys(lists, next(iter(present.items())))
    result = {}
    for file, rows in lists.items():
        if not (own := files[file]):
            raise DataError(f"{listed(present)} differ, and {file} has none. Write class names as labels.")
        sharing = {other: each for other, each in lists.items() if files[other] == own}
        result[file] = named(rows, _numbered(*own, sharing), own[0])
    return result


def _name_file(folder: str, encoding: str) -> tuple[str, tuple[str, ...]] | None:
    """A file with one class on each line, and those classes."""
    for file in filter(os.path.isfile, (os.path.join(folder, name) for name in _NAME_FILES)):
        if not IMAGE_ENDING.search(read_text(file, encoding, 2**12)):
            return file, tuple(filter(None, map(clean, read_text(file, encoding).splitlines())))
    return None


def _numbered(file: str, names: Sequence[str], lists: Mapping[str, Manifest]) -> dict[str, str]:
    numbers = [int(label) for rows in lists.values() for label in rows.distinct("label")] or [0]
    bases = [base for base in (0, 1) if min(numbers) >= base and max(numbers) < len(names) + base]
    if len(bases) != 1:
        raise DataError(
            f"Labels run from {min(numbers)} to {max(numbers)}, which fits the {len(names)} names in {file} "
            f"counted from {'either 0 or 1' if bases else 'neither 0 nor 1'}. Write class names as labels."
        )
    return {str(number): name for number, name in enumerate(names, bases[0])}


def _require_one_base(lists: Mapping[str, Manifest]) -> None:
    """Refuses 0, 1, 2 beside 1, 2, 3 in two lists, and -1, 1 beside 0, 1 in two lists or domains."""
    numbers = collections.defaultdict(set)
    for file, rows in lists.items():
        pairs = rows.table.group_by(["domain", "label"]).aggregate([])
        has_negatives = any(label.startswith("-") for label in rows.distinct("label"))
        for domain, label in zip(strings(pairs["domain"]), strings(pairs["label"]), strict=True):
            if is_number(label):
                numbers[f"{file} for {domain}" if domain and has_negatives else file].add(int(label))
    lowest = min(map(min, numbers.values()), default=1)
    first = {where: own for where, own in numbers.items() if min(own) == lowest and len(own) > 1}
    known = set().union(*first.values())
    for where, own in numbers.items():
        is_shifted = (
            not own <= known if lowest < 0 else len(own) > 1 and max(own) - 1 == max(known, default=0)
        )
        if first and lowest < 1 and min(own) > lowest and is_shifted:
            raise DataError(
                f"{min(first)} counts labels from {lowest} and {where} from {min(own)}, it seems, and no "
                "class folders show whether they mean the same classes. Number them alike, or write class "
                "names."
            )
