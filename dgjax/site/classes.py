"""What the labels of a site mean to a model: one of its classes, a new class, a slip, or no answer."""

import collections
import dataclasses
import difflib
import shlex
from collections.abc import Sequence

import numpy as np

from dgjax.data import Images
from dgjax.data.names import class_key, loose_key, spellings
from dgjax.data.readers.tables import plain_value
from dgjax.errors import DataError
from dgjax.runtime.console import csv_safe, log
from dgjax.runtime.words import count, listed

SIMILAR = 0.8  # difflib's ratio, above which a name may be a misspelt class
LEAST_FOR_A_CLASS = 2  # images. One may be a slip, and cannot be cross-validated
LEAST_BESIDE_A_SIMILAR = 3  # for `horse` to be a class of its own beside `house`
NO_ANSWERS = ("", "unsure", "notsure", "unclear", "unknown", "dontknow", "skip", "unlabelled", "unlabeled")
VERDICTS = ("ok", "yes", "no", "y", "n", "x", "correct", "right", "wrong", "same", "true", "false")


def similar_class(name: str, classes: Sequence[str]) -> str | None:
    """The class that a name such as `cats`, `Cat images` or `0_cat` is likely to mean."""
    keys = {loose_key(each): each for each in classes}
    within = [key for key in keys if len(key) > 2 and key in loose_key(name)]
    close = difflib.get_close_matches(loose_key(name), keys, 1, SIMILAR) or sorted(within, key=len)
    return keys[close[-1]] if close else None


def matched(images: Images, classes: Sequence[str], new_classes: Sequence[str] = ()) -> Images:
    """The images that have an answer. Their classes are the model's, and then any that it lacks."""
    known = [*classes, *new_classes]
    meant = _spelled(images.classes, known)
    names = np.array(meant, str)[images.labels]
    answered = np.array([name in known or loose_key(name) not in NO_ANSWERS for name in names.tolist()], bool)
    if not answered.all():
        unanswered = listed(map(repr, sorted(set(names[~answered].tolist()))))
        log.warning("Taken as no label: %s, on %s.", unanswered, count(int(sum(~answered)), "image"))

    counts = collections.Counter(names[answered].tolist())
    added = sorted(counts.keys() - set(classes))
    for name in (name for name in added if name not in new_classes):
        doubt = _doubt(name, counts, classes)
        if doubt:
            example = images.path(int(np.argmax(names == name)))
            raise DataError(
                f"The model has no class {name!r}, the label of {example}. It has {listed(classes, 12)}. "
                f"{doubt}, or if it is a new class, pass {shlex.quote(f'--new-classes={name}')}."
            )
    numbers = {name: number for number, name in enumerate([*classes, *added])}
    labels = np.array([numbers[name] for name in names[answered].tolist()], np.int32)
    return dataclasses.replace(images.take(answered), classes=tuple(numbers), labels=labels)


def _spelled(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """A spreadsheet turns `007` into 7, and may keep the apostrophe that guards `+1`."""
    spelling = spellings([known], [names])
    in_a_cell = {class_key(form): name for name in known for form in (plain_value(name), csv_safe(name))}
    spelled = [name if name in known else spelling[name] for name in names]
    return [name if name in known else in_a_cell.get(class_key(name), name) for name in spelled]


def _doubt(name: str, counts: collections.Counter[str], classes: Sequence[str]) -> str:
    """What to do about a label that is more likely a slip than a new class, or ""."""
    similar = similar_class(name, classes)
    if similar and min(counts[name], counts[similar]) < LEAST_BESIDE_A_SIMILAR:
        return f"Rename {name} to {similar}"
    abbreviates = any(loose_key(each).startswith(loose_key(name)) for each in classes)
    several = set(name.replace("/", " ").replace(",", " ").replace(";", " ").split()) & set(classes)
    is_odd = abbreviates or len(several) > 1 or "?" in name or loose_key(name) in VERDICTS
    is_a_code = name.isdecimal() and not any(each.isdecimal() for each in classes)
    if is_odd or is_a_code or counts[name] < LEAST_FOR_A_CLASS or counts.keys().isdisjoint(classes):
        return "Write one of those"
    return ""
