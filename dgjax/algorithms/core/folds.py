"""How the sources stand in for a new domain: each is held out in turn, with its patients and pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

GROUP_PARTS = 3  # for held-out sources that share many of their groups with the others


class Features(NamedTuple):
    """One source as an encoder sees it, with a row for each image."""

    z: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    validation: np.ndarray  # whether the image is in the source's validation part

    def take(self, rows: np.ndarray) -> "Features":
        return Features(*(column[rows] for column in self))


@dataclass(frozen=True, eq=False)
class Fold:
    """Some groups of the `held` sources are scored. Neither those sources nor those groups are trained on.

    With none held, the validation images are scored.
    """

    held: tuple[int, ...] = ()
    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))

    def train(self, sources: Sequence[Features]) -> list[Features]:
        if not self.held:
            return [source.take(~source.validation) for source in sources]
        others = (source for i, source in enumerate(sources) if i not in self.held)
        kept = (source.take(~np.isin(source.groups, self.groups)) for source in others)
        return [source for source in kept if len(source.z)]

    def scored(self, sources: Sequence[Features]) -> dict[int, Features]:
        if not self.held:
            return {i: source.take(source.validation) for i, source in enumerate(sources)}
        rows = {i: np.isin(sources[i].groups, self.groups) for i in self.held}
        return {i: sources[i].take(own) for i, own in rows.items() if own.any()}


def held_sources(sources: int, most: int) -> list[tuple[int, ...]]:
    """Those of each fold, the fewest first. More sources than `most` are held out several at a time."""
    count = min(sources, most)
    return (
        sorted((tuple(range(fold, sources, count)) for fold in range(count)), key=len) if count > 1 else [()]
    )


def folds(sources: Sequence[Features], most: int) -> Iterator[list[Fold]]:
    """Each fold, in parts that together score every image of its sources once.

    It has one part, unless leaving out every shared group would cost too much of the other sources.
    """
    for held in held_sources(len(sources), most):
        if not held:
            yield [Fold()]
            return
        groups = np.unique(np.concatenate([sources[i].groups for i in held]))
        others = np.concatenate([source.groups for i, source in enumerate(sources) if i not in held])
        parts = GROUP_PARTS if np.isin(others, groups).mean() > 1 / GROUP_PARTS else 1
        shared_first = groups[np.argsort(~np.isin(groups, others), kind="stable")]
        yield [Fold(held, shared_first[part::parts]) for part in range(min(parts, len(groups)))]
