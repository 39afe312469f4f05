"""Grain pipelines of host batches. Training batch N is a pure function of the seed and N."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grain
import numpy as np

from dgjax import storage
from dgjax.data import Images, pixels
from dgjax.data.augment import Augmentation

Example = dict[str, np.ndarray]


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
            example |= _on_canvas(images, index, pixels.canvas_side(self.size, self.augmentation.area))
        elif self.pixels:
            example["image"] = pixels.plain(images, index, self.size, self.resize)
        return example


def _on_canvas(images: Images, index: int, side: int) -> Example:
    image, aspect = pixels.shrunk(images, index, side)
    height, width = image.shape[:2]
    canvas = np.zeros((side, side, 3), np.uint8)
    canvas[:height, :width] = image
    return {"image": canvas, "frame": np.array([height, width, aspect], np.float32)}


def stack(examples: Sequence[Example], *shape: int) -> Example:
    stacked = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
    return {name: array.reshape(*shape or (-1,), *array.shape[1:]) for name, array in stacked.items()}


def draws(count: int, batch_size: int, seed: Any, replacement: bool) -> Callable[[int], np.ndarray]:
    """Maps a step to its `batch_size` indices below `count`."""
    # Grain's shuffle with seed s + 1 is its shuffle with seed s one epoch later, so seeds are hashed.
    hashed = int(storage.digest(seed), 16) % 2**32
    if replacement:
        return lambda step: np.random.default_rng([hashed, step]).integers(count, size=batch_size)
    epochs = grain.MapDataset.range(count).shuffle(hashed).repeat().batch(batch_size)
    return lambda step: np.asarray(epochs[step])


def training_batches(
    domains: Sequence[Images],
    groups: Sequence[Sequence[int]],
    read: Reader,
    *,
    steps: int,
    batch_size: int,
    seed: Any,
    replacement: bool = True,
    rows: slice = slice(None),
) -> grain.MapDataset:
    """Batches of `[example, group, …]`, with `batch_size` images from each group of pooled domains.

    Every host draws the whole batch's indices and reads only its `rows`, so the global batch is the
    same on any number of hosts.
    """
    starts = [np.cumsum([0, *(len(domains[domain]) for domain in group)]) for group in groups]
    samplers = [draws(int(s[-1]), batch_size, [seed, i], replacement) for i, s in enumerate(starts)]

    def example(group: int, position: int) -> Example:
        member = int(np.searchsorted(starts[group], position, side="right")) - 1
        domain, index = groups[group][member], int(position - starts[group][member])
        facts = {"label": domains[domain].labels[index], "domain": domain}
        return read(domains[domain], index) | {name: np.array(fact, np.int32) for name, fact in facts.items()}

    def batch(step: int) -> Example:
        positions = np.stack([sampler(step)[rows] for sampler in samplers], 1)
        return stack([example(group, at) for (_, group), at in np.ndenumerate(positions)], *positions.shape)

    return grain.MapDataset.range(steps).map(batch)


def evaluation_batches(images: Images, read: Reader, batch_size: int, rows: slice) -> grain.MapDataset:
    """All images in order. The last batch repeats the last image; the caller drops those rows."""

    def batch(start: int) -> Example:
        indices = np.minimum(np.arange(start, start + batch_size), len(images) - 1)
        return stack([read(images, int(index)) for index in indices[rows]])

    return grain.MapDataset.range(0, len(images), batch_size).map(batch)


def prefetch(batches: grain.MapDataset) -> Iterator[Any]:
    """Reads ahead on threads. Grain's default would hold 500 whole batches in memory."""
    threads = min(os.cpu_count() or 1, 16)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 1)
    iterator = iter(batches.to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()
