"""All training images as dense arrays, so that a batch is one gather and costs no Python for each image.

A set that fits stays on the devices, and the host sends only the numbers of a step's rows. A larger one is
mapped from a file with no name, which ends with its stage.
"""

import functools
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from dgjax.data import Images
from dgjax.data.batches import Example, Reader, evaluation_batches, prefetch
from dgjax.data.pixels import cache, spill
from dgjax.runtime import devices, storage
from dgjax.runtime.console import progress
from dgjax.training.step.steps import Rows

CHUNK = 64  # images that one thread reads at a time


def row_type(domains: Sequence[Images], read: Reader) -> np.dtype:
    """A record of all that `read` gives for one image."""
    one = read.stack([read(domains[0], 0)])
    return np.dtype([(name, column.dtype, column.shape[1:]) for name, column in one.items()])


def size(domains: Sequence[Images], read: Reader) -> int:
    return sum(map(len, domains)) * row_type(domains, read).itemsize


def disk_room() -> int:
    """Half of what decoded images may take of the disk, since the pixel cache may hold them too."""
    free = shutil.disk_usage(storage.cache_dir("pixels")).free - spill.RESERVE
    return min(free, cache.cache().disk.bound) // 2


class Resident:
    def __init__(self, domains: Sequence[Images], read: Reader) -> None:
        row, total = row_type(domains, read), sum(map(len, domains))
        self.shapes = tuple((name, row[name].shape) for name in row.names or ())
        # Rows are flat, since a TPU would pad an axis of three channels to 128.
        columns = {name: np.empty((total, math.prod(shape)), row[name].base) for name, shape in self.shapes}
        start = 0
        for chunk in _chunks(domains, read):
            for name, rows in chunk.items():
                columns[name][start : start + len(rows)] = rows.reshape(len(rows), -1)
            start += len(rows)
        self.columns = jax.make_array_from_process_local_data(devices.replicated(), columns)

    def fill(self, drawn: Example) -> Rows:
        """A batch of `training_draws`, with each row's number replaced by its contents."""
        rows = devices.assemble(drawn)
        return _gather(self.columns, rows.pop("row"), self.shapes) | rows


class Mapped:
    def __init__(self, domains: Sequence[Images], read: Reader) -> None:
        row, folder = row_type(domains, read), storage.cache_dir("pixels")
        files = {name: tempfile.TemporaryFile(dir=folder) for name in row.names or ()}  # noqa: SIM115
        self.columns = {}
        for chunk in _chunks(domains, read):
            for name, rows in chunk.items():
                rows.tofile(files[name])
        for name, file in files.items():
            with file:
                file.flush()
                self.columns[name] = np.memmap(file, row[name].base, "r").reshape(-1, *row[name].shape)

    def fill(self, drawn: Example) -> Rows:
        """As `Resident.fill`. NumPy copies without the interpreter's lock, so threads share the work."""
        found = {name: np.take(column, drawn["row"], 0) for name, column in self.columns.items()}
        return devices.assemble(found | {name: column for name, column in drawn.items() if name != "row"})


def _chunks(domains: Sequence[Images], read: Reader) -> Iterator[Example]:
    for images in progress(domains, desc="Laying out the images", unit=" domains"):
        batches = prefetch(evaluation_batches(images, read, CHUNK, slice(None)))
        for start, chunk in zip(range(0, len(images), CHUNK), batches, strict=True):
            yield {name: rows[: len(images) - start] for name, rows in chunk.items()}


@functools.partial(jax.jit, static_argnums=2)
def _gather(columns: Rows, rows: jax.Array, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Rows:
    found = {name: columns[name][rows].reshape(*rows.shape, *shape) for name, shape in shapes}
    return jax.lax.with_sharding_constraint(found, devices.by_example())
