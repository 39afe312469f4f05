"""When two spellings are one name."""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

_PARTS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "crossval", "dev", "eval"),
    "test": ("test", "testing"),
    "full": ("full", "trainval"),  # train and validation together
}
_FILLERS = ("images", "image", "imgs", "img", "jpegimages", "kfold", "data")
_PART_OF = {word: part for part, words in _PARTS.items() for word in words}


def clean(name: str) -> str:
    """A name as it is shown and stored. macOS writes accents apart from their letters; this joins them."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode()).strip()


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
