"""Applies a protocol to the chosen domains, and says what that left out."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dgjax.data.catalog import Catalog
from dgjax.data.groups import GroupedCatalog, split_groups
from dgjax.data.images import Images
from dgjax.data.splits import PROTOCOLS, require_both_parts
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed


class Remark(NamedTuple):
    text: str
    level: int = logging.INFO


def split(found: Catalog, domains: Sequence[Images], protocol: str, seed: int) -> list[tuple[Images, Images]]:
    """The kept and the held-out part of each domain."""
    labels = [found.domains[images.name].labels for images in domains]
    if isinstance(found, GroupedCatalog) and protocol != "official":
        strata = labels if protocol != "domainbed" else [np.zeros_like(own) for own in labels]
        positions = split_groups(
            [found.groups(images) for images in domains], strata, seed, PROTOCOLS[protocol].share
        )
    else:
        positions = [
            PROTOCOLS[protocol].split(
                own, found.parts[images.name], seed, list(found.domains).index(images.name)
            )
            for images, own in zip(domains, labels, strict=True)
        ]
    return [
        (images.take(kept), images.take(out)) for images, (kept, out) in zip(domains, positions, strict=True)
    ]


def split_sources(
    found: Catalog, sources: Sequence[Images], protocol: str, seed: int
) -> list[tuple[Images, Images]]:
    """As `split`, for domains that need something to train on and something to validate on."""
    halves = split(found, sources, protocol, seed)
    for images, (train, validation) in zip(sources, halves, strict=True):
        if isinstance(found, GroupedCatalog) and protocol != "official" and not len(validation):
            groups = sorted(set(found.groups(images)))
            raise DataError(
                f"Source domain {images.name!r} has {count(len(groups), 'group')} ({listed(groups)}), and "
                "none can be held out and leave enough to train on. Choose a finer data.group_column."
            )
        require_both_parts(protocol, images.name, len(images), len(train), len(validation))
    if isinstance(found, GroupedCatalog) and (both := found.shared(*zip(*halves, strict=True))):
        raise DataError(
            f"The data's own split has {count(len(both), 'group')} in both training and validation: "
            f"{listed(both)}. Correct it, or set data.protocol to deepdg to draw a new one."
        )
    return halves


def remarks(
    found: Catalog, sources: Sequence[Images], targets: Sequence[Images], protocol: str
) -> Iterator[Remark]:
    if isinstance(found, GroupedCatalog):
        yield Remark("each group is in training or in validation, never in both.")
        if both := found.shared(sources, targets):
            yield Remark(
                f"the sources and the target share {count(len(both), 'group')} ({listed(both)}), which "
                "flatters the target's accuracy. If they only share names, make the names differ.",
                logging.WARNING,
            )
    for images in sources:
        parts = found.parts[images.name]
        if protocol == "official":
            yield from _official_remarks(images.name, parts)
    pooled = {part for images in sources for part in set(found.parts[images.name])} - {""}
    if protocol != "official" and len(pooled) > 1:
        yield Remark(
            f"the {protocol} protocol pools the data's own parts ({listed(sorted(pooled))}) and draws a new "
            "split. To keep them, set data.protocol to official."
        )


def _official_remarks(domain: str, parts: np.ndarray) -> Iterator[Remark]:
    if tests := int(np.sum(parts == "test")):
        use = (
            "is not used"
            if np.any(parts == "validation")
            else "validates it, since it has no validation part"
        )
        yield Remark(f"the test part of source {domain} ({count(tests, 'image')}) {use}.")
    if rest := int(np.sum(parts == "")):
        yield Remark(
            f"left out of source {domain}: {count(rest, 'image')} in no part of its split.", logging.WARNING
        )
