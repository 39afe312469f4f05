"""One table of classes for several domains, and what is amiss with theirs."""

import collections
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence

from dgjax.data.checking.catalog import Catalog
from dgjax.data.images import Images, present_classes, relabel
from dgjax.data.listing import Problem
from dgjax.data.names import class_key, spellings
from dgjax.runtime.words import listed


def unify(found: Catalog, deciding: Sequence[Images], others: Sequence[Images] = ()) -> list[Images]:
    """Gives `deciding` one table of classes, and `others` that table plus any classes of their own."""
    every = [*deciding, *others]
    if found.given_classes:  # whole, even if one has no image, so that each number keeps its meaning
        return [relabel(images, found.given_classes) for images in every]
    spelling = spellings(map(present_classes, deciding), map(present_classes, others))
    shared = {spelling[name] for images in deciding for name in present_classes(images)}
    order = sorted if found.published else in_order
    return [
        relabel(images, order(shared | {spelling[name] for name in present_classes(images)}), spelling)
        for images in every
    ]


def in_order(names: Iterable[str]) -> list[str]:
    """By value if all are whole numbers, and otherwise as text."""
    as_text = sorted(names)
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in as_text):
        return sorted(as_text, key=int)
    return as_text


def class_problems(domains: Sequence[Images]) -> Iterator[Problem]:
    """Classes that some domains spell differently or lack."""
    present = {images.name: present_classes(images) for images in domains}
    spelling = spellings(present.values())
    holders = collections.Counter(name for own in present.values() for name in {spelling[n] for n in own})
    for domain, names in present.items():
        for name in (name for name in names if spelling[name] != name):
            yield Problem(f"{domain}/{name}", f"taken as another spelling of class {spelling[name]!r}")
        own = {spelling[name] for name in names}
        missing = sorted(holders.keys() - own)
        if missing:
            only_here = {name for name in own if holders[name] == 1}
            hints = [_with_hint(name, only_here) for name in missing[:5]]
            yield Problem(domain, f"has no images of {listed(hints + missing[5:])}")


def _with_hint(missing: str, only_here: set[str]) -> str:
    keys = {class_key(name): name for name in only_here}
    close = difflib.get_close_matches(class_key(missing), keys, n=1, cutoff=0.7)
    return repr(missing) + (f" (rename {keys[close[0]]!r} if it is the same class)" if close else "")
