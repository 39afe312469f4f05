"""Grain pipelines of host batches. Training batch N is a pure function of the seed and N."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from etils import epy

from dgjax.data.images import Images
from dgjax.data.pixels import cache
from dgjax.data.pixels.augment import Augmentation
from dgjax.runtime import storage

with epy.lazy_imports():  # it is slow to import, and `predict` does not need it
    import grain

Example = dict[str, np.ndarray]
THREADS = min(os.cpu_count() or 1, 16)


@dataclass(frozen=True)
class Reader:
    """What to read of each image. Pixels travel as uint8."""

    size: int
    resize: str
    augmentation: Augmentation | None = None
    pixels: bool = True
    # Inputs that were computed beforehand, each looked up by the image's digest.
    cached: Mapping[str, Mapping[int, np.ndarray]] = field(default_factory=dict)

    def __call__(self, images: Images, index: int) -> Example:
        example = {name: rows[int(images.digests[index])] for name, rows in self.cached.items()}
        if self.augmentation:
            image, aspect = cache.shrunk(images, index, self._side, self.resize)
            example |= {"image": image, "frame": np.array([*image.shape[:2], aspect], np.float32)}
        elif self.pixels:
            example["image"] = cache.plain(images, index, self.size, self.resize)
        return example

    def stack(self, examples: Sequence[Example]) -> Example:
        """One row for each example. An image that will be cropped lies at the top left of a black canvas."""
        columns = {name: [example[name] for example in examples] for name in examples[0]}
        images = {"image": _on_canvases(columns.pop("image"), self._side)} if self.augmentation else {}
        return images | {name: np.stack(column) for name, column in columns.items()}

    @functools.cached_property
    def _side(self) -> int:
        return cache.canvas_side(self.size, self.augmentation.area) if self.augmentation else self.size


def _on_canvases(images: Sequence[np.ndarray], side: int) -> np.ndarray:
    canvases = np.zeros((len(images), side, side, 3), np.uint8)
    for canvas, image in zip(canvases, images, strict=True):
        canvas[: image.shape[0], : image.shape[1]] = image
    return canvases


def draws(
    count: int, batch_size: int, seed: Any, replacement: bool, strata: np.ndarray | None = None
) -> Callable[[int], np.ndarray]:
    """Maps a step to its `batch_size` indices below `count`. With `strata`, each of them is as likely."""
    # Grain's shuffle with seed s + 1 is its shuffle with seed s one epoch later, so seeds are hashed.
    hashed = int(storage.digest(seed), 16) % 2**32
    if strata is not None:
        order = np.argsort(strata, kind="stable")
        _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)

        def balanced(step: int) -> np.ndarray:
            random = np.random.default_rng([hashed, step])
            stratum = random.integers(len(sizes), size=batch_size)
            return order[starts[stratum] + random.integers(sizes[stratum])]

        return balanced
    if replacement:
        return lambda step: np.random.default_rng([hashed, step]).integers(count, size=batch_size)
    epochs = grain.MapDataset.range(count).shuffle(hashed).repeat().batch(batch_size)
    return lambda step: np.asarray(epochs[step])


def training_draws(
    domains: Sequence[Images],
    groups: Sequence[Sequence[int]],
    *,
    steps: int,
    batch_size: int,
    seed: Any,
    replacement: bool = True,
    balanced: bool = False,
    rows: slice = slice(None),
    matches: Sequence[np.ndarray] = (),
) -> grain.MapDataset:
    """Which images each step trains on: `batch_size` from each group of pooled domains.

    `row`, `domain` and `label` are `[example, group]`, and rows count through all the domains in order.
    Every host draws the whole batch and keeps only its `rows`, so the global batch is the
    same on any number of hosts.

    `matches[g][i]` holds, for image i of group g, the index of an image in every group. With it, each row
    keeps one of its drawn images, from each group in turn, and is filled with that one's matches.
    """
    domain = np.repeat(np.arange(len(domains), dtype=np.int32), [len(images) for images in domains])
    label = np.concatenate([images.labels for images in domains], dtype=np.int32)
    pools = [np.concatenate([np.flatnonzero(domain == each) for each in group]) for group in groups]
    strata = domain * (label.max() + 1) + label
    samplers = [
        draws(len(pool), batch_size, [seed, i], replacement, strata[pool] if balanced else None)
        for i, pool in enumerate(pools)
    ]

    def batch(step: int) -> Example:
        indices = np.stack([draw(step) for draw in samplers], 1)
        if matches:
            anchors = (np.arange(batch_size) + step) % len(groups)
            indices = np.stack([matches[g][row[g]] for g, row in zip(anchors.tolist(), indices, strict=True)])
        row = np.stack(
            [pool[own] for pool, own in zip(pools, indices[rows].T, strict=True)], 1, dtype=np.int32
        )
        return {"row": row, "domain": domain[row], "label": label[row]}

    return grain.MapDataset.range(steps).map(batch)


def training_batches(
    domains: Sequence[Images], groups: Sequence[Sequence[int]], read: Reader, **drawing: Any
) -> grain.MapDataset:
    """`training_draws`, with each row's number replaced by what `read` gives for its image."""
    starts = np.cumsum([0, *map(len, domains)])

    def fill(drawn: Example) -> Example:
        domain, label = drawn["domain"], drawn["label"]
        index = drawn["row"] - starts[domain]
        examples = [
            read(domains[d], i) for d, i in zip(domain.ravel().tolist(), index.ravel().tolist(), strict=True)
        ]
        inputs = {
            name: rows.reshape(*label.shape, *rows.shape[1:]) for name, rows in read.stack(examples).items()
        }
        return inputs | {"domain": domain, "label": label}

    return training_draws(domains, groups, **drawing).map(fill)


def evaluation_batches(images: Images, read: Reader, batch_size: int, rows: slice) -> grain.MapDataset:
    """All images in order. The last batch repeats the last image; the caller drops those rows."""

    def batch(start: int) -> Example:
        indices = np.minimum(np.arange(start, start + batch_size), len(images) - 1)
        return read.stack([read(images, int(index)) for index in indices[rows]])

    return grain.MapDataset.range(0, len(images), batch_size).map(batch)


def prefetch(batches: grain.MapDataset) -> Iterator[Any]:
    """Reads ahead on threads. Grain's default would hold 500 whole batches in memory."""
    options = grain.ReadOptions(num_threads=THREADS, prefetch_buffer_size=THREADS + 1)
    iterator = iter(batches.to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()
