"""Applies a protocol to the chosen domains, keeps out what would leak, and says so.

One rule serves every split: a group is on one side, across all sources. A published benchmark is exempt.
"""

from collections.abc import Sequence

import numpy as np

from dgjax.data.checking.catalog import Catalog
from dgjax.data.checking.checks import IF_IDS_RESTART, inform, say
from dgjax.data.images import Images, join
from dgjax.data.splitting import copies
from dgjax.data.splitting.splits import PROTOCOLS, hold_out_groups
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed

Halves = tuple[Images, Images]  # what is kept, and what is held out
_RESTART = f"{IF_IDS_RESTART} data.groups_per_domain."


def unused_test_images(found: Catalog) -> int:
    """The images in the data's own test part, which only a published benchmark may train or validate on."""
    return 0 if found.published else sum(int(np.sum(found.parts(name) == "test")) for name in found.domains)


def without_test_parts(
    found: Catalog, sources: Sequence[str], named: bool
) -> tuple[Catalog, tuple[str, ...]]:
    """Also returns the sources that have images left. If the user `named` them, all must have."""
    if not unused_test_images(found):
        return found, tuple(sources)
    masks = {name: found.parts(name) != "test" for name in sources}
    emptied = [name for name in sources if not masks[name].any()]
    if emptied and (named or len(emptied) == len(sources)):
        raise DataError(
            f"All of {listed(emptied)} is in the data's own test part, which is never trained on. Choose "
            "other sources. To train on it anyway, rename that part, or set data.split_column to none."
        )
    for name, mask in masks.items():
        if name in emptied:
            say(found, f"{name} is not a source, since all of it is in the data's own test part.")
        elif not mask.all():
            size = count(int(np.sum(~mask)), "image")
            hint = "" if found.labelled_domains else " To score it, set data.target to test."
            inform(found, f"the test part of {name} ({size}) is not used.{hint}")
    kept = found.replacing([found.domains[name].take(mask) for name, mask in masks.items()])
    return kept, tuple(name for name in sources if name not in emptied)


def without_shared(
    found: Catalog, sources: Sequence[str], targets: Sequence[str]
) -> tuple[Catalog, dict[str, int]]:
    """Takes out of each target the groups that a source has, and counts their images.

    The sources stay as they are: a target's image may tie two of their groups, and training must not know.
    """
    if not targets:
        return found, {}
    together = copies.linked(found, [*sources, *targets])
    seen = join([together.domains[name] for name in sources]).groups
    found = found.replacing([together.domains[name] for name in targets])
    kept_out = {}
    for name in targets:
        images = found.domains[name]
        shared = np.isin(images.groups, seen)
        if not shared.any():
            continue
        names = found.names_of(images.groups[shared])
        what = _what_is_shared(found, images.take(shared))
        hint = f" {_RESTART}" if names and found.labelled_domains else ""
        share = f"{shared.sum():,} of the {count(len(images), 'image')} of target {name}"
        if found.published:
            say(found, f"{share} {what}. That flatters its accuracy, but the published protocol scores them.")
        elif shared.all():
            raise DataError(
                f"Nothing of target {name} can be scored, since all its images {what}.{hint} Otherwise "
                "choose another target, or sources that have nothing in common with it."
            )
        else:
            say(found, f"{share} are not scored, since they {what}.{hint}")
            found = found.replacing([images.take(~shared)])
            kept_out[name] = int(shared.sum())
    return found, kept_out


def _what_is_shared(found: Catalog, shared: Images) -> str:
    names = found.names_of(shared.groups)
    pictures = shared.take([i for i in range(len(shared)) if not shared.group_name(i)])
    reasons = []
    if names:
        reasons.append(f"share {count(len(names), 'group')} with the sources ({listed(names)})")
    if len(pictures):
        paths = [pictures.path(i) for i in range(len(pictures))]
        reasons.append(f"are copies of source images ({listed(paths, 3)})")
    return " or ".join(reasons)


def split(found: Catalog, domains: Sequence[Images], protocol: str, seed: int) -> list[Halves]:
    """The kept and the held-out part of each domain."""
    positions = _by_group(found, domains, protocol, seed)
    halves = []
    for images in domains:
        name = images.name
        if name in positions:
            kept, held_out = positions[name]
        else:
            place = list(found.domains).index(name)
            own_labels = found.domains[name].labels  # which no other domain's classes have moved
            kept, held_out = PROTOCOLS[protocol].split(own_labels, found.parts(name), seed, place)
        halves.append((images.take(kept), images.take(held_out)))
    return halves


def _grouped(found: Catalog, domains: Sequence[Images], protocol: str) -> list[str]:
    """The domains whose split must be drawn group by group."""
    if found.published or protocol == "official" or not domains:
        return []
    values, sizes = np.unique(join(domains).groups, return_counts=True)
    return [images.name for images in domains if np.isin(images.groups, values[sizes > 1]).any()]


def _by_group(
    found: Catalog, domains: Sequence[Images], protocol: str, seed: int
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    wanted = _grouped(found, domains, protocol)
    grouped = [images for images in domains if images.name in wanted]
    if not grouped:
        return {}
    names = [[found.group_names.get(group, str(group)) for group in each.groups.tolist()] for each in grouped]
    classes = [[each.classes[label] for label in each.labels.tolist()] for each in grouped]
    elsewhere = {each.classes[k] for each in domains if each not in grouped for k in np.unique(each.labels)}
    positions = hold_out_groups(names, classes, PROTOCOLS[protocol], seed, elsewhere)
    return dict(zip((images.name for images in grouped), positions, strict=True))


def split_sources(found: Catalog, sources: Sequence[Images], protocol: str, seed: int) -> list[Halves]:
    """As `split`, for domains that need something to train on and something to validate on."""
    halves = split(found, sources, protocol, seed)
    grouped = _grouped(found, sources, protocol)
    if protocol == "official" and not found.published:
        lacking = [train for train, validation in halves if len(train) and not len(validation)]
        drawn = {
            train.name: (train, rest)
            for train, rest in split(found.replacing(lacking), lacking, "deepdg", seed)
        }
        for name in drawn:
            inform(found, f"{name} has no validation part, so a fifth of its training part validates.")
        halves = _without_trained_groups(found, [drawn.get(pair[0].name, pair) for pair in halves])
        grouped = _grouped(found, lacking, "deepdg")
    for images, (train, validation) in zip(sources, halves, strict=True):
        if images.name in grouped and not len(validation):
            raise _too_few_groups(found, images)
        if not len(train) or not len(validation):
            raise DataError(
                f"Source domain {images.name!r} has {len(images)} images: {len(train)} for training and "
                f"{len(validation)} for validation. The {protocol} protocol needs "
                f"{PROTOCOLS[protocol].needs}."
            )
        if protocol == "official" and (rest := int(np.sum(found.parts(images.name) == ""))):
            say(found, f"left out of source {images.name}: {count(rest, 'image')} in no part of its split.")
    if grouped:
        inform(found, "each group, such as a patient or a picture with its copies, is kept on one side.")
    pooled = sorted({part for images in sources for part in set(found.parts(images.name))} - {""})
    if protocol != "official" and len(pooled) > 1:
        inform(
            found,
            f"{protocol} pools the parts {listed(pooled)}. To keep them, set data.protocol to official.",
        )
    return halves


def _too_few_groups(found: Catalog, images: Images) -> DataError:
    names = found.names_of(images.groups)
    finer = (
        "Choose a finer data.group_column or data.group_pattern, or set both to none if the images are "
        "independent."
    )
    return DataError(
        f"Source domain {images.name!r} has {count(len(set(images.groups)), 'group')} "
        f"({listed(names) or 'pictures, each with its copies'}), and none can be held out and leave enough "
        f"to train on. {finer if names else 'Add different pictures.'}"
    )


def _without_trained_groups(found: Catalog, halves: Sequence[Halves]) -> list[Halves]:
    """The data's own split is refused if it divides a patient. A stray copy just does not validate."""
    trained = join([train for train, _ in halves]).groups
    both = np.intersect1d(trained, join([validation for _, validation in halves]).groups)
    names = found.names_of(both)
    if names:
        raise DataError(
            f"The data's own split has {count(len(names), 'group')} in both training and validation: "
            f"{listed(names)}. Correct it, or set data.protocol to deepdg to draw a new one. {_RESTART}"
        )
    kept = []
    for train, validation in halves:
        copied = np.isin(validation.groups, both)
        if copied.any() and copied.all():
            raise DataError(
                f"Every validation image of {train.name} is a copy of a training image. Correct the data's "
                "own split, or set data.protocol to deepdg to draw a new one."
            )
        if copied.any():
            size = count(int(copied.sum()), "image")
            say(found, f"left out of the validation of {train.name}: {size} with a copy in training.")
        kept.append((train, validation.take(~copied)))
    return kept
