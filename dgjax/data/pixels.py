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

from dgjax.data import Images
from dgjax.data.decode import decode, resize
from dgjax.errors import ConfigError

BOUND = "DGJAX_PIXEL_CACHE_MB"
_OVERHEAD = 512  # bytes of Python objects around an entry
_lock = threading.Lock()


class Shrunk(NamedTuple):
    pixels: np.ndarray  # uint8, [height, width, 3]
    aspect: float  # width over height, before shrinking


@functools.cache
def cache() -> cachetools.LRUCache:
    megabytes = os.environ.get(BOUND, "2048")
    if not megabytes.isdecimal():
        raise ConfigError(f"{BOUND} must be a whole number of megabytes, not {megabytes!r}.")
    return cachetools.LRUCache(int(megabytes) * 2**20, lambda entry: entry.pixels.nbytes + _OVERHEAD)


def _remembered(key: Hashable, make: Callable[[], Shrunk]) -> Shrunk:
    with _lock:
        entry = cache().get(key)
    if entry is None:
        entry = make()  # outside the lock, so that threads decode side by side
        with _lock:
            if entry.pixels.nbytes + _OVERHEAD <= cache().maxsize:
                cache()[key] = entry
    return entry


def prepare(content: bytes, name: str, size: int, mode: str) -> np.ndarray:
    """A file as a model sees it, in validation, on the target and in `predict` alike."""
    return resize(decode(content, name, at_least=size), size, mode)


def plain(images: Images, index: int, size: int, mode: str) -> np.ndarray:
    """Image `index` without augmentation."""

    def make() -> Shrunk:
        return Shrunk(prepare(images.read(index), images.path(index), size, mode), 1.0)

    return _remembered((int(images.digests[index]), size, mode), make).pixels


def canvas_side(size: int, smallest_area: float) -> int:
    """The side from which the smallest square crop still has `size` pixels a side."""
    return math.ceil(size / math.sqrt(smallest_area))


def shrunk(images: Images, index: int, side: int) -> Shrunk:
    """Image `index` for random crops: whole, never enlarged, and at most `side` along each axis."""

    def make() -> Shrunk:
        image = decode(images.read(index), images.path(index), at_least=side)
        small = image.resize((min(image.width, side), min(image.height, side)), Image.Resampling.BILINEAR)
        return Shrunk(np.asarray(small), image.width / image.height)

    return _remembered((int(images.digests[index]), side), make)
