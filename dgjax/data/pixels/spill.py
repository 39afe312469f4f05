"""Decoded images that memory has no room for, in a file with no name that ends with its process."""

import math
import os
import shutil
import tempfile
from collections.abc import Hashable
from typing import IO

import numpy as np

from dgjax.errors import StorageError
from dgjax.runtime import storage
from dgjax.runtime.console import log

RESERVE = 8 * 2**30  # bytes of the disk that stay free, for checkpoints and for other programs


class Spill:
    """One thread at a time may write, and any number may read. When it is full it keeps what it has.

    Batches are drawn at random, so replacing one image with another would save no decoding.
    """

    def __init__(self, bound: int) -> None:
        self.bound = bound if hasattr(os, "pread") else 0  # Windows lacks it
        self.size = 0
        self._file: IO[bytes] | None = None
        self._places: dict[Hashable, tuple[int, tuple[int, ...], float]] = {}

    def write(self, key: Hashable, pixels: np.ndarray, aspect: float) -> None:
        if key in self._places or self.size + pixels.nbytes > self.bound:
            return
        try:
            self._append(pixels.tobytes())
        except (OSError, StorageError) as error:
            log.warning("No more decoded images go to the disk, so training may wait for them: %s", error)
            self.bound = 0
        else:
            self._places[key] = self.size, pixels.shape, aspect
            self.size += pixels.nbytes

    def read(self, key: Hashable) -> tuple[np.ndarray, float] | None:
        if self._file is None or key not in self._places:
            return None
        start, shape, aspect = self._places[key]
        content = os.pread(self._file.fileno(), math.prod(shape), start)
        return np.frombuffer(content, np.uint8).reshape(shape), aspect

    def _append(self, content: bytes) -> None:
        folder = storage.cache_dir("pixels")
        if shutil.disk_usage(folder).free < RESERVE:
            raise OSError(f"{folder} has under {RESERVE // 2**30} GB free. Set DGJAX_CACHE to a larger disk.")
        self._file = self._file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.write(content)
        self._file.flush()
