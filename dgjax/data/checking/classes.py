"""From labels to classes: the class map, placeholders, and one class under two names."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from dgjax.data import class_map
from dgjax.data.images import Images, join, present_classes, relabel
from dgjax.data.manifest import Manifest
from dgjax.data.names import cell_key, is_number, is_placeholder, loose_key, similar, spellings, unguarded
from dgjax.data.problems import Problem
from dgjax.data.request import Request
from dgjax.errors import DataError, unknown
from dgjax.runtime.words import count, listed

_NO_ANSWERS = ("", "unsure", "notsure", "unclear", "unknown", "dontknow", "skip")  # at a site
_MOST_TO_COMPARE = 300  # classes that some domain lacks: every pair of their names is compared

Guesses = dict[str, str | None]  # for some labels, the class that each resembles


def mapped(manifest: Manifest, request: Request) -> Manifest:
    """Applies the class map. A placeholder becomes no label."""
    labels = manifest.distinct("label")
    names = new_names(labels, request)
    if changes := [
        f"{old} is {names[old] or 'left out'}" for old in labels if _entry(old, request) is not None
    ]:
        manifest = manifest.noting(f"Class map: {listed(changes, 12)}")
    for label in (label for label in labels if names[label] == ""):
        images = count(int(manifest.among("label", [label]).sum()), "image")
        reason = f"{label!r} is taken as no label, on {images}. If it is a class, pass "
        manifest = manifest.warning(manifest.name, reason + class_map.flag({label: label}))
    kept = manifest.where(~manifest.among("label", [label for label in labels if names[label] is None]))
    return kept.renaming("label", {label: name or "" for label, name in names.items()})


def new_names(labels: Sequence[str], request: Request) -> dict[str, str | None]:
    """Each label's class, or "" if it is no label, or None if the map drops it."""
    _require_entries_in_use(labels, request)
    as_the_model_spells = {cell_key(name): name for name in request.classes}
    names: dict[str, str | None] = {}
    for label in labels:
        entry = _entry(label, request)
        name = entry or unguarded(label)
        name = name if name in request.classes else as_the_model_spells.get(cell_key(name), name)
        is_void = is_placeholder(label) or (request.labels == "site" and loose_key(label) in _NO_ANSWERS)
        if is_void and not (entry or name in request.classes or is_kept(label, request)):
            name = ""
        names[label] = None if entry == "" else name
    return names


def _entry(label: str, request: Request) -> str | None:
    name = unguarded(label)
    return request.renames.get(name, request.renames_by_key.get(cell_key(name)))


def _require_entries_in_use(labels: Sequence[str], request: Request) -> None:
    """A typed map must fit its data set. One in a file, or for a site, may serve others too."""
    if request.classes or request.labels == "ignored" or class_map.is_file(request.class_map):
        return
    keys = {cell_key(name) for name in map(unguarded, labels)}
    for old in (old for old in request.renames if cell_key(old) not in keys):
        raise DataError(f"The class map names a label that no image has. {unknown('label', old, labels)}")


def is_kept(name: str, request: Request) -> bool:
    """Whether the user has said that it is a class of its own."""
    entry = _entry(name, request)
    return request.class_map == class_map.KEEP_ALL or bool(entry and cell_key(entry) == cell_key(name))


def require_the_models(labels: Collection[str], request: Request) -> None:
    """Refuses labels that the model lacks, if they may be its classes under other names."""
    strangers = sorted(name for name in labels if name not in request.classes and not is_kept(name, request))
    absent = [name for name in request.classes if name not in labels]
    guesses = {name: similar(name, absent) or similar(name, request.classes) for name in strangers}
    if not (request.classes and strangers) or not (absent or any(guesses.values()) or "-1" in strangers):
        return
    lacking = f", and no image is labelled {listed(map(repr, absent), 12)}" if absent else ""
    otherwise = " To adapt without labels, pass --method=unlabelled." if request.labels == "site" else ""
    raise DataError(
        f"The model has no class {listed(map(repr, strangers), 12)}{lacking}. Its classes are "
        f"{listed(request.classes, 12)}. {_remedy(guesses, absent, request)}.{otherwise}"
    )


def _remedy(guesses: Guesses, candidates: Sequence[str], request: Request) -> str:
    """Names that resemble none are paired only if one of each is left."""
    left = [name for name in candidates if name not in guesses.values()]
    is_plain = len(left) == 1 == sum(not guess for guess in guesses.values())
    renames = {name: guess or (left[0] if is_plain else "CLASS") for name, guess in guesses.items()}
    name = next(iter(guesses))
    return (
        f"If they are the same classes under other names, pass {class_map.flag(request.renames | renames)}. "
        f"In that map, {name}={name} keeps a class of its own, and {name}= leaves its images out"
    )


def undecided(domains: Sequence[Images], request: Request) -> Iterator[str]:
    """What training waits for the class map to decide."""
    present = {images.name: present_classes(images) for images in domains if len(images)}
    names = {name for own in present.values() for name in own}
    # Beside 1 alone, -1 is a class, and so it is on a scale that goes lower.
    is_odd = "-2" not in names and ({"0", "1"} <= names or not all(map(is_number, names)))
    if "-1" in names and is_odd and not is_kept("-1", request):
        every = join(domains)
        yield (
            f"-1 beside {listed(sorted(names - {'-1'}), 3)} may mean uncertain or unlabelled. Drop those "
            f"{count(int(sum(every.labels == every.classes.index('-1'))), 'row')} with --class-map=-1=, "
            "merge them with --class-map=-1=CLASS, or keep them as a class with --class-map=-1=-1"
        )
    guesses, candidates = _under_two_names(present, request)
    if guesses:
        shown = {domain: sorted({*guesses, *candidates} & set(own)) for domain, own in present.items()}
        where = listed((f"{domain} has {listed(own)}" for domain, own in shown.items() if own), 4, "; ")
        yield f"some classes seem to have two names: {where}. {_remedy(guesses, candidates, request)}"


def _under_two_names(present: Mapping[str, Sequence[str]], request: Request) -> tuple[Guesses, list[str]]:
    """Classes that may be others, each with the one that it resembles, and all those others.

    No domain has both of a pair. Either their names are alike, or one stands in for the other.
    """
    holders = collections.defaultdict(set)
    for domain, names in present.items():
        for name in names:
            holders[name].add(domain)
    partial = [name for name in holders if len(holders[name]) < len(present) and not is_kept(name, request)]
    sizes = set(map(len, present.values()))
    guesses: Guesses = {}
    candidates = []
    settled: list[str] = []
    for name in sorted(partial, key=lambda name: -len(holders[name]))[:_MOST_TO_COMPARE]:
        apart = [other for other in settled if holders[name].isdisjoint(holders[other])]
        apart = [other for other in apart if not (is_number(name) and is_number(other))]
        covering = [other for other in apart if len(holders[name] | holders[other]) == len(present)]
        stand_ins = apart if len(sizes) == 1 else covering
        if (guess := similar(name, apart)) or (stand_ins and min(sizes) > 1):
            guesses[name] = guess
            candidates += [guess] if guess else stand_ins
        else:
            settled.append(name)
    return guesses, list(dict.fromkeys(candidates))


def unify(deciding: Sequence[Images], others: Sequence[Images] = (), published: bool = False) -> list[Images]:
    """Gives `deciding` one table of classes, and `others` that table plus any classes of their own."""
    spelling = spellings(map(present_classes, deciding), map(present_classes, others))
    shared = {spelling[name] for images in deciding for name in present_classes(images)}
    order = sorted if published else _in_order
    return [
        relabel(images, order(shared | {spelling[name] for name in present_classes(images)}), spelling)
        for images in (*deciding, *others)
    ]


def _in_order(names: Iterable[str]) -> list[str]:
    """By value if all are whole numbers, and otherwise as text."""
    as_text = sorted(names)
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in as_text)
    return sorted(as_text, key=int) if are_numbers else as_text


def differences(domains: Sequence[Images]) -> Iterator[Problem]:
    """Classes that some domains spell differently or lack."""
    present = {images.name: present_classes(images) for images in domains}
    spelling = spellings(present.values())
    for domain, names in present.items():
        for name in (name for name in names if spelling[name] != name):
            yield Problem(f"{domain}/{name}", f"taken as another spelling of class {spelling[name]!r}")
        if missing := set(spelling.values()) - {spelling[name] for name in names}:
            yield Problem(domain, f"has no images of {listed(map(repr, sorted(missing)))}")
