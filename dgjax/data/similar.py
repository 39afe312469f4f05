"""Copies of one picture in two domains, though it was saved again or resized on the way.

Perceptual hashes propose pairs, in a few sorts. Small versions of the two pictures then decide.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from dgjax.data.catalog import Catalog
from dgjax.data.images import Images, join
from dgjax.data.listing import Problem
from dgjax.data.pixels import cache

_DISTANCE = 8  # of a hash's 64 bits
# Hashes that differ in up to four bits agree in two of these six blocks, and most that differ in more do.
_BLOCKS = [sum(1 << bit for bit in range(start, 64, 6)) for start in range(6)]
_NEIGHBOURS = 4  # hashes compared after each in a sort, and pictures compared with each: this bounds the work
_SIDE = 32
_DIFFERENCE = 0.25  # between two pictures, as a share of their contrast


def across(found: Catalog, groups: Sequence[Sequence[Images]]) -> list[Problem]:
    """The images that look like one in an earlier group of domains, without having its bytes."""
    if len(groups) < 2 or not all(groups) or not len(found.traits):
        return []
    images = join([domain for group in groups for domain in group])
    group = np.repeat(np.arange(len(groups)), [sum(map(len, each)) for each in groups])
    _, first = np.unique(images.digests, return_index=True)
    looks = found.looks(images.take(first))
    first, looks = first[looks != 0], looks[looks != 0]
    pairs = np.sort(first[close_pairs(looks, group[first])], axis=1)
    problems = []
    for copy, own in itertools.groupby(
        sorted(pairs.tolist(), key=lambda pair: pair[1]), lambda pair: pair[1]
    ):
        originals = (i for i, _ in itertools.islice(own, _NEIGHBOURS) if _alike(images, i, copy))
        if (original := next(originals, None)) is not None:
            problems.append(
                Problem(images.path(copy), f"near-duplicate of {images.path(original)}", "duplicate")
            )
    return problems


def close_pairs(looks: np.ndarray, group: np.ndarray) -> np.ndarray:
    """`[pairs, 2]`: positions of close hashes in different groups, the closest first."""
    found, by_look = [np.zeros((0, 2), np.int64)], np.argsort(looks)
    for one, other in itertools.combinations(_BLOCKS, 2):
        order = by_look[np.argsort(looks[by_look] & np.uint64(one | other), kind="stable")]
        hashes, owners = looks[order], group[order]
        for gap in range(1, _NEIGHBOURS + 1):
            close = np.bitwise_count(hashes[gap:] ^ hashes[:-gap]) <= _DISTANCE
            at = np.flatnonzero(close & (owners[gap:] != owners[:-gap]))
            found.append(np.stack([order[at], order[at + gap]], 1))
    pairs = np.unique(np.sort(np.concatenate(found), axis=1), axis=0)
    return pairs[np.argsort(np.bitwise_count(looks[pairs[:, 0]] ^ looks[pairs[:, 1]]), kind="stable")]


def _alike(images: Images, first: int, second: int) -> bool:
    one, other = (cache.plain(images, i, _SIDE, "squash").mean(-1) for i in (first, second))
    return bool((one - other).std() < _DIFFERENCE * min(one.std(), other.std()))
