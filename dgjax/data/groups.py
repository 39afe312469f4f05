"""Splits that keep each group of images, such as a patient's, on one side."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from dgjax.data.catalog import Catalog
from dgjax.data.images import Images
from dgjax.data.listing import Listing
from dgjax.data.splits import HELD_OUT, seed_hash


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GroupedCatalog(Catalog):
    group_of: Mapping[str, str]  # by each image's path

    def groups(self, images: Images) -> list[str]:
        return [self.group_of[images.path(i)] for i in range(len(images))]

    def shared(self, one: Sequence[Images], other: Sequence[Images]) -> list[str]:
        """The groups that have images on both sides."""
        ours, theirs = ({group for images in side for group in self.groups(images)} for side in (one, other))
        return sorted(ours & theirs)


def with_groups(found: Catalog, listing: Listing) -> Catalog:
    group_of = {listing.store.path(row.name): row.group for row in listing.rows if row.group}
    if not group_of:
        return found
    fields = {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
    return GroupedCatalog(**fields, group_of=group_of)


def split_groups(
    groups: Sequence[Sequence[str]], strata: Sequence[np.ndarray], seed: int, share: float = HELD_OUT
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each domain's kept and held-out positions. A group that is in several domains has one side in all.

    Groups come in random order. One is held out if that brings its strata, such as its classes, nearer to
    their share, and leaves something of each to train on.
    """
    sizes: dict[str, collections.Counter[tuple[int, int]]] = collections.defaultdict(collections.Counter)
    for domain, (own, labels) in enumerate(zip(groups, strata, strict=True)):
        for group, label in zip(own, labels.tolist(), strict=True):
            sizes[group][domain, label] += 1
    total = collections.Counter((d, label) for d, labels in enumerate(strata) for label in labels.tolist())
    out: collections.Counter[tuple[int, int]] = collections.Counter()
    held: set[str] = set()

    def cost(group: str) -> float:
        """How much the squared distance from the wanted shares would grow."""
        if any(out[key] + size == total[key] for key, size in sizes[group].items()):
            return np.inf
        return sum(size * (size + 2 * (out[key] - share * total[key])) for key, size in sizes[group].items())

    def hold(group: str) -> None:
        held.add(group)
        out.update(sizes[group])

    def shuffled(names: Sequence[str]) -> list[str]:
        return sorted(set(names), key=lambda group: (seed_hash(int(seed), group), group))

    for group in shuffled(list(sizes)):
        if cost(group) < 0:
            hold(group)
    for own in groups:  # with a few large groups, holding out none is nearest to the share
        if held.isdisjoint(own) and cost(best := min(shuffled(own), key=cost)) < np.inf:
            hold(best)
    masks = [np.array([group in held for group in own], bool) for own in groups]
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
