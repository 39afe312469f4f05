"""Copies of one picture: files with the same bytes, and near-copies that were saved again or resized.

Perceptual hashes propose near-copies, in a few sorts. Small versions of the two pictures then decide.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import os
from collections.abc import Sequence

import numpy as np

from dgjax.data.checking.catalog import Catalog
from dgjax.data.images import Images, hash_bytes, join, with_range
from dgjax.data.listing import Problem
from dgjax.data.pixels import cache
from dgjax.errors import StorageError
from dgjax.runtime import ranges, storage
from dgjax.runtime.console import progress

_DISTANCE = 8  # of a hash's 64 bits
# Hashes that differ in up to four bits agree in two of these six blocks, and most that differ in more do.
_BLOCKS = [sum(1 << bit for bit in range(start, 64, 6)) for start in range(6)]
_NEIGHBOURS = 4  # hashes compared after each in a sort, and pictures compared with each: this bounds the work
_SIDE = 32
# Near-copies differ by less than this share of their contrast.
_OF_CONTRAST = 1 / 4
# So may any two shots from a fixed camera. Near-copies also differ by less than a share of what is usual
# in their class. The share is smaller within a domain, where chance makes closer pairs.
_OF_USUAL_ACROSS = 1 / 3
_OF_USUAL_WITHIN = 1 / 7
_CLASSMATES = 7  # images that show what is usual
SIGNATURE_BYTES = _SIDE**2


def signatures(images: Images) -> np.ndarray:
    """What recognises a copy of each image later, without the image."""
    images = with_range(images, ranges.OWN)
    greys = [cache.plain(images, i, _SIDE, "squash").mean(-1).round() for i in range(len(images))]
    return np.array(greys, np.uint8).reshape(len(images), SIGNATURE_BYTES)


def recognised(images: Images, known: np.ndarray) -> np.ndarray:
    """Whether each image is a copy of one that has a signature among the `known`."""
    greys = signatures(images).astype(np.float32)
    return np.array([((known - grey).std(1) < grey.std() / 10).any() for grey in greys], bool)


def identical(images: Images) -> np.ndarray:
    """`[pairs, 2]`: the positions of an original and of a later file with the same bytes."""
    _, first, which = np.unique(images.digests, return_index=True, return_inverse=True)
    later = np.flatnonzero(first[which] != np.arange(len(images)))
    return np.stack([first[which[later]], later], axis=1)


def near(found: Catalog, domains: Sequence[Images]) -> np.ndarray:
    """`[pairs, 2]`: the positions, in the joined domains, of an original and of a later near-copy."""
    images = join(domains)
    hashes = found.traits_of(images)["phash"]
    first = np.sort(np.unique(images.digests, return_index=True)[1])
    first = first[hashes[first] != 0]
    pairs = first[close_pairs(hashes[first])]
    if not len(pairs):
        return pairs
    pairs = _worth_comparing(pairs)
    # Deciding decodes the pictures, so the outcome is kept.
    rule = [_SIDE, _OF_CONTRAST, _OF_USUAL_ACROSS, _OF_USUAL_WITHIN, _CLASSMATES]
    key = storage.digest([rule, hash_bytes(pairs.tobytes()), [each.fingerprint for each in domains]])
    decided = b""
    with contextlib.suppress(StorageError, OSError):
        decided = (storage.cache_dir("index") / f"{key}.copies").read_bytes()
    if len(decided) != len(pairs):
        decided = bytes(_decide(domains, pairs))
        with contextlib.suppress(StorageError):
            storage.write_bytes(storage.cache_dir("index") / f"{key}.copies", decided)
    return pairs[np.frombuffer(decided, bool)]


def close_pairs(hashes: np.ndarray) -> np.ndarray:
    """`[pairs, 2]`: positions of close hashes, the closest first."""
    found = [np.zeros((0, 2), np.int64)]
    by_hash = np.argsort(hashes, kind="stable")
    for one, other in itertools.combinations(_BLOCKS, 2):
        order = by_hash[np.argsort(hashes[by_hash] & np.uint64(one | other), kind="stable")]
        ordered = hashes[order]
        for gap in range(1, _NEIGHBOURS + 1):
            at = np.flatnonzero(np.bitwise_count(ordered[gap:] ^ ordered[:-gap]) <= _DISTANCE)
            found.append(np.stack([order[at], order[at + gap]], 1))
    pairs = np.unique(np.sort(np.concatenate(found), axis=1), axis=0)
    return pairs[np.argsort(np.bitwise_count(hashes[pairs[:, 0]] ^ hashes[pairs[:, 1]]), kind="stable")]


def _worth_comparing(pairs: np.ndarray) -> np.ndarray:
    """Of pairs that come closest first: the first few of each later image, and those that join clusters."""
    from scipy.sparse import coo_array, csgraph

    place = np.arange(len(pairs))
    order = np.argsort(pairs[:, 1], kind="stable")
    later = pairs[order, 1]
    closest = order[place - np.searchsorted(later, later) < _NEIGHBOURS]
    size = pairs.max() + 1
    graph = coo_array((place + 1, tuple(pairs.T.astype(np.int32))), shape=(size, size))
    joining = csgraph.minimum_spanning_tree(graph).data.astype(int) - 1
    return pairs[np.union1d(closest, joining)]


def _decide(domains: Sequence[Images], pairs: np.ndarray) -> list[bool]:
    images = with_range(join(domains), ranges.OWN)  # as they were hashed
    domain = np.repeat(np.arange(len(domains)), [len(each) for each in domains])

    def grey(i: int) -> np.ndarray:
        return cache.plain(images, i, _SIDE, "squash").mean(-1)

    @functools.cache
    def classmates(own_domain: int, label: int) -> list[int]:
        members = np.flatnonzero((domain == own_domain) & (images.labels == label))
        return members[:: max(1, len(members) // _CLASSMATES)][:_CLASSMATES].tolist()

    def are_copies(pair: list[int]) -> bool:
        first, second = pair
        original = grey(first)
        copy = grey(second)
        difference = (original - copy).std()
        if difference >= _OF_CONTRAST * min(original.std(), copy.std()):
            return False
        others = [i for i in classmates(domain[first], images.labels[first]) if i not in pair]
        usual = np.median([(original - grey(i)).std() for i in others]) if others else np.inf
        share = _OF_USUAL_WITHIN if domain[first] == domain[second] else _OF_USUAL_ACROSS
        return bool(difference < share * usual)

    def decide_chunk(start: int) -> list[bool]:
        return [are_copies(pair) for pair in pairs[start : start + 256].tolist()]

    starts = range(0, len(pairs), 256)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        chunks = progress(pool.map(decide_chunk, starts), desc="Looking for copies (once)", total=len(starts))
        return list(itertools.chain.from_iterable(chunks))


def problems(images: Images, pairs: np.ndarray) -> list[Problem]:
    """One for each later image of the pairs."""
    _, first = np.unique(pairs[:, 1], return_index=True)
    return [_problem(images, original, copy) for original, copy in pairs[first].tolist()]


def _problem(images: Images, original: int, copy: int) -> Problem:
    if images.path(copy) == images.path(original):
        reason = "duplicate: listed twice"
    elif images.digests[copy] == images.digests[original]:
        reason = f"duplicate of {images.path(original)}"
    else:
        reason = f"near-duplicate of {images.path(original)}"
    label, other = (images.classes[images.labels[i]] for i in (copy, original))
    if label != other:
        reason += f", with two labels: {label!r} and {other!r}"
    return Problem(images.path(copy), reason, "duplicate")
