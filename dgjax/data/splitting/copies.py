"""Finds the copies of each picture, and makes them one group.

Perceptual hashes propose pairs, in a few sorts, and `likeness` decides.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from dgjax.data.checking.catalog import Catalog
from dgjax.data.images import Images, join
from dgjax.data.problems import Problem
from dgjax.data.splitting import likeness
from dgjax.errors import StorageError
from dgjax.runtime import storage
from dgjax.runtime.console import progress

VERSION = 9  # of the decisions that are kept
_DISTANCE = 8  # of a hash's 64 bits
# Hashes that differ in up to four bits agree in two of these six blocks, and most that differ in more do.
_BLOCKS = [sum(1 << bit for bit in range(start, 64, 6)) for start in range(6)]
_NEIGHBOURS = 4  # hashes compared after each in a sort: this bounds the work
_FEW = 2  # close hashes, with which a picture is still unlike the rest
_SAMPLE = 24  # images of a domain, which show whether its camera is fixed
_SIGNATURE = np.dtype(
    [("hash", "<u8"), ("encoding", "<u8"), ("is_tiny", "?"), ("grey", "u1", (likeness.SIDE,) * 2)]
)
SIGNATURE_BYTES = _SIGNATURE.itemsize


def linked(found: Catalog, names: Sequence[str]) -> Catalog:
    """Merges the groups that share a picture, within the named domains. No other domain plays a part.

    A merged group takes the value of one that the data names, if there is any.
    """
    domains = [found.domains[name] for name in sorted(names)]
    images = join(domains)
    same = identical(images)
    same = same[images.hashes[same[:, 0]] != 0]  # a blank tile ties no two patients
    pairs = np.concatenate([same, near(found, domains)])
    if not len(pairs):
        return found
    ends = np.cumsum([len(each) for each in domains])[:-1]
    groups = np.split(_merged(images.groups, pairs, list(images.group_names)), ends)
    pictures = np.split(_merged(images.pictures, pairs, []), ends)
    columns = zip(domains, groups, pictures, strict=True)
    return found.replacing(
        [dataclasses.replace(each, groups=own, pictures=shown) for each, own, shown in columns]
    )


def _merged(column: np.ndarray, pairs: np.ndarray, preferred: list[int]) -> np.ndarray:
    """One value for all that the pairs chain together."""
    from scipy.sparse import coo_array, csgraph

    values, node = np.unique(column, return_inverse=True)
    graph = coo_array((np.ones(len(pairs)), tuple(node[pairs].T)), shape=(len(values), len(values)))
    _, component = csgraph.connected_components(graph, directed=False)
    order = np.argsort(~np.isin(values, np.array(preferred, np.uint64)), kind="stable")
    _, first = np.unique(component[order], return_index=True)
    return values[order[first]][component[node]]


def identical(images: Images) -> np.ndarray:
    """`[pairs, 2]`: the positions of an original and of a later file with the same bytes."""
    _, first, which = np.unique(images.digests, return_index=True, return_inverse=True)
    later = np.flatnonzero(first[which] != np.arange(len(images)))
    return np.stack([first[which[later]], later], axis=1)


def near(found: Catalog, domains: Sequence[Images]) -> np.ndarray:
    """`[pairs, 2]`: the positions, in the joined domains, of an original and of a later near-copy."""
    if not found.request.find_copies:
        return np.zeros((0, 2), np.int64)
    # Deciding decodes the pictures, so the outcome is kept.
    name = storage.digest([VERSION, [each.fingerprint for each in domains]]) + ".copies"
    with contextlib.suppress(StorageError, OSError, ValueError):
        return np.frombuffer((storage.cache_dir("index") / name).read_bytes(), np.int64).reshape(-1, 2)
    images = join(domains)
    first = np.sort(np.unique(images.digests, return_index=True)[1])
    first = first[images.hashes[first] != 0]
    pairs = first[close_pairs(images.hashes[first])]
    pairs = _confirmed(domains, pairs) if len(pairs) else pairs
    with contextlib.suppress(StorageError):
        storage.write_bytes(storage.cache_dir("index") / name, pairs.tobytes())
    return pairs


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


def _confirmed(domains: Sequence[Images], proposed: np.ndarray) -> np.ndarray:
    images = join(domains)
    ends = np.cumsum([len(each) for each in domains])
    is_alone = np.bincount(proposed.ravel()) <= _FEW
    thumbnail = functools.lru_cache(2**14)(functools.partial(likeness.thumbnail, images))
    sample = functools.cache(lambda domain: _sample(domains[domain]))

    def are_copies(pair: list[int]) -> bool:
        one, other = map(thumbnail, pair)
        domain = int(np.searchsorted(ends, pair[0], side="right"))
        alone = bool(is_alone[pair].all())
        return likeness.are_copies(
            one, other, lambda: sample(domain), lambda: [*map(images.read, pair)], alone
        )

    members = np.unique(proposed)
    positions = _in_threads(lambda i: likeness.position(thumbnail(i)), members.tolist())
    pairs = _worth_comparing(proposed, members, np.array(positions))
    return pairs[np.array(_in_threads(are_copies, pairs.tolist()), bool)]


def _worth_comparing(proposed: np.ndarray, members: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The closest hashes that join each cluster, and each picture with its nearest by thumbnails."""
    from scipy import spatial
    from scipy.sparse import coo_array, csgraph

    size = proposed.max() + 1
    graph = coo_array((np.arange(len(proposed)) + 1, tuple(proposed.T.astype(np.int32))), shape=(size, size))
    joining = proposed[csgraph.minimum_spanning_tree(graph).data.astype(int) - 1]
    nearest = members[spatial.KDTree(points).query(points, min(_FEW + 1, len(points)))[1]]
    pairs = np.stack([np.repeat(members, nearest.shape[1]), nearest.ravel()], 1)
    pairs = np.unique(np.sort(np.concatenate([joining, pairs]), axis=1), axis=0)
    return pairs[pairs[:, 0] != pairs[:, 1]].astype(np.int64)


def _in_threads(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    chunks = (items[start : start + 256] for start in range(0, len(items), 256))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = itertools.chain.from_iterable(pool.map(lambda chunk: [*map(function, chunk)], chunks))
        return list(progress(results, desc="Looking for copies (once)", total=len(items)))


def _sample(images: Images) -> list[likeness.Thumbnail]:
    spaced = np.linspace(0, len(images), min(_SAMPLE, len(images)), endpoint=False, dtype=int)
    return [likeness.thumbnail(images, i) for i in spaced]


def signatures(images: Images) -> np.ndarray:
    """`uint8[images, SIGNATURE_BYTES]`: what recognises a copy of each image later, without the image."""

    def signature(i: int) -> tuple[Any, ...]:
        grey, encoding, is_tiny = likeness.thumbnail(images, i)
        return likeness.perceptual_hash(Image.fromarray(grey)), encoding, is_tiny, grey

    rows = np.array(_in_threads(signature, list(range(len(images)))), _SIGNATURE)
    return rows.view(np.uint8).reshape(len(images), SIGNATURE_BYTES)


def recognised(images: Images, known: np.ndarray) -> np.ndarray:
    """Whether each image is a copy of one whose signature is among the `known`."""
    rows: Any = np.ascontiguousarray(known).view(_SIGNATURE).ravel()
    theirs = [
        likeness.Thumbnail(grey.astype(np.float32), encoding, is_tiny) for _, encoding, is_tiny, grey in rows
    ]
    sample = theirs[:: len(theirs) // _SAMPLE + 1]

    def is_known(i: int) -> bool:
        own = images.hashes[i] or likeness.perceptual_hash(
            Image.fromarray(likeness.thumbnail(images, i).grey)
        )
        close = [
            theirs[k] for k in np.flatnonzero(np.bitwise_count(rows["hash"] ^ np.uint64(own)) <= _DISTANCE)
        ]
        if not close:
            return False
        ours = likeness.thumbnail(images, i)
        return likeness.are_copies(
            close[likeness.differences(ours, close).min(1).argmin()], ours, lambda: sample
        )

    return np.array(_in_threads(is_known, list(range(len(images)))), bool)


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
