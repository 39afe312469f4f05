"""Decodes and shrinks each image once, into a cache of bounded size that all stages share."""

import functools
import math
import os
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import cachetools
import numpy as np
from PIL import Image

from dgjax.data.images import Images
from dgjax.data.pixels.decode import decode, resize
from dgjax.data.pixels.spill import Spill
from dgjax.errors import ConfigError
from dgjax.runtime import resizing

BOUND = "DGJAX_PIXEL_CACHE_MB"
DISK_BOUND = "DGJAX_PIXEL_DISK_MB"
_OVERHEAD = 512  # bytes of Python objects around an entry
_lock = threading.Lock()


class Shrunk(NamedTuple):
    pixels: np.ndarray  # uint8, [height, width, 3]
    aspect: float  # width over height, before shrinking


class Cache(cachetools.LRUCache):
    """What memory has no room for moves to the disk, and is read from there from then on."""

    def __init__(self, memory: int, disk: int) -> None:
        super().__init__(memory, lambda entry: entry.pixels.nbytes + _OVERHEAD)
        self.disk = Spill(disk)

    def keep(self, key: Hashable, entry: Shrunk) -> None:
        if self.getsizeof(entry) <= self.maxsize:
            self[key] = entry
        else:
            self.disk.write(key, *entry)

    def popitem(self) -> tuple[Hashable, Shrunk]:
        key, entry = super().popitem()
        self.disk.write(key, *entry)
        return key, entry


@functools.cache
def cache() -> Cache:
    return Cache(bound_in_bytes(BOUND, 2048), bound_in_bytes(DISK_BOUND, 65536))


def bound_in_bytes(variable: str, default: int) -> int:
    megabytes = os.environ.get(variable, str(default))
    if not megabytes.isdecimal():
        raise ConfigError(f"{variable} must be a whole number of megabytes, not {megabytes!r}.")
    return int(megabytes) * 2**20


def _remembered(key: Hashable, make: Callable[[], Shrunk]) -> Shrunk:
    with _lock:
        kept = cache()
        entry = kept.get(key)
    if entry is not None:
        return entry
    # Outside the lock, so that threads read and decode side by side.
    if stored := kept.disk.read(key):
        return Shrunk(*stored)
    entry = make()
    with _lock:
        kept.keep(key, entry)
    return entry


def prepare(content: bytes, name: str, size: int, mode: str, pixel_range: str | None = None) -> np.ndarray:
    """A file as a model sees it, in validation, on the target and in `predict` alike."""
    at_least = None if resizing.parse(mode).whole else size
    return resize(decode(content, name, at_least, pixel_range), size, mode)


def plain(images: Images, index: int, size: int, mode: str) -> np.ndarray:
    """Image `index` without augmentation."""

    def make() -> Shrunk:
        return Shrunk(prepare(images.read(index), images.path(index), size, mode, images.pixel_range), 1.0)

    return _remembered((int(images.digests[index]), size, mode), make).pixels


def canvas_side(size: int, smallest_area: float) -> int:
    """The side from which the smallest square crop still has `size` pixels a side."""
    return math.ceil(size / math.sqrt(smallest_area))


def shrunk(images: Images, index: int, side: int, mode: str = "squash") -> Shrunk:
    """Image `index` for random crops: never enlarged, at most `side` along each axis, and padded if asked."""
    pad = resizing.parse(mode).pad

    def make() -> Shrunk:
        image = decode(images.read(index), images.path(index), side, images.pixel_range)
        if pad:
            return Shrunk(resize(image, min(max(image.size), side), "pad"), 1.0)
        small = image.resize((min(image.width, side), min(image.height, side)), Image.Resampling.BILINEAR)
        return Shrunk(np.asarray(small), image.width / image.height)

    return _remembered((int(images.digests[index]), side, pad), make)
