"""When two spellings are one name, and when a cell holds no name at all."""

import collections
import difflib
import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence

from dgjax.runtime.console import csv_safe

_PARTS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "crossval", "dev", "eval"),
    "test": ("test", "testing"),
    "full": ("full", "trainval"),  # train and validation together
}
_FILLERS = ("images", "image", "imgs", "img", "jpegimages", "kfold", "data")
_IDLE_WORDS = (
    "kfold list lists split labels label metadata annotations classes images all instances cis trans"
)
_PART_OF = {word: part for part, words in _PARTS.items() for word in words}
_GAPS = ("n/a", "<na>", "nan", "#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!")
_PLACEHOLDERS = (
    "nolabel",
    "nolabels",
    "unlabeled",
    "unlabelled",
    "notlabeled",
    "notlabelled",
    "none",
    "null",
)
_INVISIBLE = re.compile("[\u200b\ufeff]")
_NEGATION = re.compile(r"(no|non|not|without|un|ab|a|in|ir|im|dis)")
_SIMILAR = 0.8  # difflib's ratio, from which one name may be a misspelling of another


def clean(name: str) -> str:
    """A name as it is shown and stored. macOS writes accents apart from their letters; this joins them."""
    valid = name.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", valid)).strip()


@functools.lru_cache(maxsize=4096)
def class_key(name: str) -> str:
    """Equal for `Alarm_Clock` and `alarm clock`, but not for `-1` and `1`."""
    return re.sub(
        r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", " ", unicodedata.normalize("NFKC", clean(name)).casefold()
    )


def loose_key(name: str) -> str:
    """Letters and digits alone, for matching what a person types to a known name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


@functools.lru_cache(maxsize=4096)
def part_of(word: str) -> str:
    """The part of a split that a word names, or ""."""
    return _PART_OF.get(loose_key(word), "")


def is_filler(folder: str) -> bool:
    """Whether a folder's name says nothing of the images in it."""
    return loose_key(folder) in _FILLERS


def list_name(file: str) -> tuple[str, str]:
    """("art_painting", "validation") for `art_painting_crossval_kfold.txt`."""
    words = re.findall(r"[\s_.-]*[^\s_.-]+", os.path.splitext(os.path.basename(file))[0])
    parts = [part_of(word) for word in words if part_of(word) not in ("", "full")]
    name = "".join(word for word in words if not part_of(word) and loose_key(word) not in _IDLE_WORDS.split())
    return clean(name.lstrip(" _.-")), parts[-1] if parts else ""


def spellings(deciding: Iterable[Sequence[str]], others: Iterable[Sequence[str]] = ()) -> dict[str, str]:
    """Maps the class names of several domains to the spelling that most of the `deciding` domains use.

    Single letters that one domain tells apart, such as `a` and `A`, stay apart.
    """
    deciding = list(deciding)
    votes = collections.Counter(name for names in deciding for name in names)
    chosen = {class_key(name): name for name in sorted(votes, key=lambda name: (votes[name], name))}
    apart = {
        name.lower()
        for names in deciding
        for name in names
        if len(name) == 1 and _has_both_cases(name, names)
    }
    keys = {name: class_key(name) for names in (votes, *others) for name in names}
    return {name: name if key in apart else chosen.setdefault(key, name) for name, key in keys.items()}


def _has_both_cases(letter: str, names: Sequence[str]) -> bool:
    return letter.swapcase() != letter and letter.swapcase() in names


def similar(name: str, others: Iterable[str]) -> str | None:
    """The one of `others` that a name such as `cats`, `Cat images` or `0_cat` is likely to mean."""
    own = loose_key(name)
    keys = {loose_key(other): other for other in others if not _are_plainly_two(own, loose_key(other))}
    nested = [key for key in keys if min(len(key), len(own)) > 2 and (key in own or own in key)]
    close = difflib.get_close_matches(own, keys, 1, _SIMILAR) or sorted(nested, key=len)
    return keys[close[-1]] if close else None


def _are_plainly_two(one: str, other: str) -> bool:
    """As `normal` and `abnormal` are, or `grade1` and `grade2`."""
    shorter, longer = sorted([one, other], key=len)
    if longer.endswith(shorter) and _NEGATION.fullmatch(longer.removesuffix(shorter)):
        return True
    numbers = [re.findall(r"\d+", key) for key in (one, other)]
    return all(numbers) and numbers[0] != numbers[1]


def is_number(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def is_placeholder(name: str) -> bool:
    """Whether it is what programs write where they have no value."""
    is_word = loose_key(name) in (*_PLACEHOLDERS, "inf") and not name.startswith("'")
    return is_word or name == "NA" or name.lower() in _GAPS


def plain_value(cell: str) -> str:
    """A cell without what spreadsheets, pandas and NumPy do to whole numbers and to gaps."""
    cell = clean(cell)
    if cell.lower() in _GAPS:
        return ""
    if re.fullmatch(r"-?\d\.?\d*[eE]\+0\d", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    whole = re.fullmatch(r"([-+]?\d{1,15})([.,]0{1,2})?", cell.replace("\u2212", "-"))
    return str(int(whole[1])) if whole else cell


@functools.lru_cache(maxsize=4096)
def cell_key(name: str) -> str:
    """As `class_key`, and also equal for `007` and the `7` that a spreadsheet makes of it."""
    return class_key(plain_value(name) or name)


@functools.lru_cache(maxsize=4096)
def guarded(name: str) -> str:
    """A name for a table's cell. As in a spreadsheet, an apostrophe keeps it from being read otherwise."""
    is_formula = csv_safe(name) != name and not is_number(name)
    would_change = plain_value(name) != name or is_placeholder(name) or name.startswith(("[", "{"))
    return f"'{name}" if is_formula or would_change else name


def unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell in (guarded(cell[1:]), csv_safe(cell[1:])) else cell
