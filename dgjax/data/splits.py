"""The protocols that divide a domain. Each sees one domain only, so no split depends on the target."""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dgjax.errors import DataError

HELD_OUT = 0.2


class Protocol(NamedTuple):
    # (labels, each image's official part, seed, the domain's place in sorted order) -> (kept, held out)
    split: Callable[[np.ndarray, np.ndarray, int, int], tuple[np.ndarray, np.ndarray]]
    splits_target: bool
    needs: str  # of a source, for neither part to be empty
    share: float = HELD_OUT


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
    pool, alone = np.flatnonzero(shared), np.flatnonzero(~shared)
    if not len(pool):
        return alone, pool
    held_out = max(math.ceil(HELD_OUT * len(pool)), len(np.unique(labels[pool])))
    splitter = StratifiedShuffleSplit(1, test_size=held_out, random_state=seed)
    train, validation = next(splitter.split(pool, labels[pool]))
    return np.concatenate([pool[train], alone]), pool[validation]


def official(labels: np.ndarray, parts: np.ndarray, seed: int, place: int) -> tuple[np.ndarray, np.ndarray]:
    """The split that came with the data. A source with no validation part is validated on its test part."""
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
    "domainbed": Protocol(domainbed, True, "at least 5 images, since a fifth, rounded down, is held out"),
    "deepdg": Protocol(deepdg, False, "a class with at least 2 images"),
    "official_sizes": Protocol(official_sizes, False, "a class with at least 2 images", 0.1),
    "official": Protocol(
        official,
        False,
        "a train part and a validation or test part, from split lists, split folders or a split column. "
        "Set data.lists to the folder of lists, data.split_names to what a column's codes mean, or "
        "data.protocol to domainbed",
    ),
}


def require_both_parts(protocol: str, domain: str, images: int, train: int, validation: int) -> None:
    if not train or not validation:
        raise DataError(
            f"Source domain {domain!r} has {images} images: {train} for training and {validation} for "
            f"validation. The {protocol} protocol needs {PROTOCOLS[protocol].needs}."
        )
