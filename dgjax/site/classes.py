"""Whether a label that the model lacks is a new class, or a typo."""

import collections
import dataclasses
import re
import shlex
from collections.abc import Sequence

from dgjax.data import Images, class_map
from dgjax.data.checking.classes import is_kept, new_names
from dgjax.data.images import present_classes, relabel
from dgjax.data.names import loose_key, spellings
from dgjax.data.readers.rows import labels_in
from dgjax.data.request import Request
from dgjax.errors import DataError
from dgjax.runtime.words import listed

VERDICTS = ("ok", "yes", "no", "y", "n", "x", "correct", "right", "wrong", "same", "true", "false")


def allowing(request: Request, new_classes: Sequence[str]) -> Request:
    """A new class is one that the class map keeps."""
    if not new_classes or request.class_map == class_map.KEEP_ALL:
        return request
    return dataclasses.replace(request, class_map={name: name for name in new_classes} | request.renames)


def is_answer(cell: str, request: Request) -> bool:
    return any(name != "" for name in new_names(labels_in(cell.strip()), request).values())


def matched(images: Images, classes: Sequence[str], request: Request | None = None) -> Images:
    """The same images with the model's classes, and then any that it lacks."""
    spelled = spellings([classes], [present_classes(images)]) | {name: name for name in classes}
    names = [spelled[images.classes[label]] for label in images.labels]
    counts = collections.Counter(names)
    added = sorted(counts.keys() - set(classes))
    for name in added:
        if (counts[name] < 2 or _is_a_slip(name, classes)) and not (request and is_kept(name, request)):
            raise DataError(
                f"The model has no class {name!r}, the label of {images.path(names.index(name))}. Write one "
                f"of {listed(classes, 12)}, or if it is a new class, pass "
                f"{shlex.quote(f'--new-classes={name}')}."
            )
    return relabel(images, [*classes, *added], spelled)


def _is_a_slip(name: str, classes: Sequence[str]) -> bool:
    abbreviates = any(loose_key(each).startswith(loose_key(name)) for each in classes)
    names_several = len(set(re.split(r"[\s/,;]", name)) & set(classes)) > 1
    is_a_code = name.isdecimal() and not any(each.isdecimal() for each in classes)
    return abbreviates or names_several or is_a_code or "?" in name or loose_key(name) in VERDICTS
