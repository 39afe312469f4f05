"""The protocols that divide a domain, image by image or group by group. None sees the target."""

import collections
import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

HELD_OUT = 0.2


class Protocol(NamedTuple):
    # (labels, each image's official part, seed, the domain's place in sorted order) -> (kept, held out)
    split: Callable[[np.ndarray, np.ndarray, int, int], tuple[np.ndarray, np.ndarray]]
    splits_target: bool
    needs: str  # of a source, for neither part to be empty
    share: float = HELD_OUT
    stratified: bool = True


def seed_hash(*values: int | str) -> int:
    """DomainBed's hash, which reads the text of a Python tuple: NumPy integers would print differently."""
    return int(hashlib.md5(str(values).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def domainbed(labels: np.ndarray, parts: np.ndarray, seed: int, place: int) -> tuple[np.ndarray, np.ndarray]:
    """DomainBed's "in" and "out" parts, index for index. They are not stratified."""
    order = np.random.RandomState(seed_hash(int(seed), int(place))).permutation(len(labels))
    held_out = int(len(labels) * HELD_OUT)
    return order[held_out:], order[:held_out]


def deepdg(labels: np.ndarray, parts: np.ndarray, seed: int, place: int) -> tuple[np.ndarray, np.ndarray]:
    """DeepDG's split, stratified by class. Where DeepDG would fail, a class's only image is trained on."""
    from sklearn.model_selection import StratifiedShuffleSplit

    shared = np.bincount(labels)[labels] > 1
    pool = np.flatnonzero(shared)
    alone = np.flatnonzero(~shared)
    if not len(pool):
        return alone, pool
    held_out = max(math.ceil(HELD_OUT * len(pool)), len(np.unique(labels[pool])))
    splitter = StratifiedShuffleSplit(1, test_size=held_out, random_state=seed)
    train, validation = next(splitter.split(pool, labels[pool]))
    return np.concatenate([pool[train], alone]), pool[validation]


def official(labels: np.ndarray, parts: np.ndarray, seed: int, place: int) -> tuple[np.ndarray, np.ndarray]:
    """The split that came with the data. A benchmark with no validation part validates on its test part."""
    held_out = "validation" if np.any(parts == "validation") else "test"
    return np.flatnonzero(parts == "train"), np.flatnonzero(parts == held_out)


def official_sizes(
    labels: np.ndarray, parts: np.ndarray, seed: int, place: int
) -> tuple[np.ndarray, np.ndarray]:
    """A random tenth of each class, rounded up, as in PACS's lists. A class's only image is trained on."""
    order = np.random.RandomState(seed_hash(int(seed), int(place))).permutation(len(labels))
    classes = (order[labels[order] == label] for label in np.unique(labels))
    held_out = [i for own in classes if len(own) > 1 for i in own[: math.ceil(len(own) / 10)]]
    return np.setdiff1d(order, held_out), np.sort(np.array(held_out, int))


PROTOCOLS = {
    "domainbed": Protocol(
        domainbed, True, "at least 5 images, since a fifth, rounded down, is held out", stratified=False
    ),
    "deepdg": Protocol(deepdg, False, "a class with at least 2 images"),
    "official_sizes": Protocol(official_sizes, False, "a class with at least 2 images", 0.1),
    "official": Protocol(
        official,
        False,
        "a train part, from split lists, split folders or a split column. "
        "Set data.lists to the folder of lists, data.split_names to what a column's codes mean, or "
        "data.protocol to domainbed",
    ),
}


def hold_out_groups(
    groups: Sequence[Sequence[str]],
    classes: Sequence[Sequence[str]],
    protocol: Protocol,
    seed: int,
    kept_elsewhere: Collection[str] = (),
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each domain's kept and held-out positions, from each image's group and class, domain by domain.

    Groups come in random order, and one that is in several domains has one side in all. A group is held out
    if that brings its strata (its domains, or its classes in each) nearer to the protocol's share. It must
    leave something of each stratum, and of each class but those `kept_elsewhere`.
    """
    members = collections.defaultdict(list)  # by group, each image's stratum and class
    for domain, (own_groups, own_classes) in enumerate(zip(groups, classes, strict=True)):
        for group, name in zip(own_groups, own_classes, strict=True):
            members[group].append(((domain, name if protocol.stratified else ""), name))
    total = collections.Counter(stratum for own in members.values() for stratum, _ in own)
    kept_of_class = collections.Counter(name for own in classes for name in own)
    kept_of_class.update(kept_elsewhere)
    out: collections.Counter[tuple[int, str]] = collections.Counter()
    held: set[str] = set()

    def cost(group: str) -> float:
        """How much the squared distance from the wanted shares would grow."""
        sizes = collections.Counter(stratum for stratum, _ in members[group])
        of_class = collections.Counter(name for _, name in members[group])
        if any(out[stratum] + size == total[stratum] for stratum, size in sizes.items()):
            return np.inf
        if any(kept_of_class[name] == size for name, size in of_class.items()):
            return np.inf
        excess = {stratum: out[stratum] - protocol.share * total[stratum] for stratum in sizes}
        return sum(size * (size + 2 * excess[stratum]) for stratum, size in sizes.items())

    def hold(group: str) -> None:
        held.add(group)
        for stratum, name in members[group]:
            out[stratum] += 1
            kept_of_class[name] -= 1

    def shuffled(names: Collection[str]) -> list[str]:
        return sorted(set(names), key=lambda group: (seed_hash(int(seed), group), group))

    for group in shuffled(members):
        if cost(group) < 0:
            hold(group)
    for own_groups in groups:  # with a few large groups, holding out none is nearest to the share
        if held.isdisjoint(own_groups):
            best = min(shuffled(own_groups), key=cost)
            if cost(best) < np.inf:
                hold(best)
    masks = [np.array([group in held for group in own_groups], bool) for own_groups in groups]
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
