"""Training images that stay on the devices, so that the host sends a step only the numbers of its rows."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from dgjax.data import Images
from dgjax.data.batches import Reader, evaluation_batches, prefetch
from dgjax.runtime import devices
from dgjax.runtime.console import progress
from dgjax.training.step.steps import Rows

CHUNK = 64  # images that one thread reads at a time


def size(domains: Sequence[Images], read: Reader) -> int:
    """The bytes that they would take on each device."""
    one = read.stack([read(domains[0], 0)])
    return sum(map(len, domains)) * sum(column.nbytes for column in one.values())


class Resident:
    """All that `read` gives for the images of some domains, one domain after another, on every device."""

    def __init__(self, domains: Sequence[Images], read: Reader) -> None:
        one = read.stack([read(domains[0], 0)])
        total = sum(map(len, domains))
        # Rows are flat, since a TPU would pad an axis of three channels to 128.
        columns = {name: np.empty((total, column.size), column.dtype) for name, column in one.items()}
        start = 0
        for images in progress(domains, desc="Copying the images to the device", unit=" domains"):
            end = start + len(images)
            for chunk in prefetch(evaluation_batches(images, read, CHUNK, slice(None))):
                count = min(CHUNK, end - start)
                for name, rows in chunk.items():
                    columns[name][start : start + count] = rows[:count].reshape(count, -1)
                start += count
        self.shapes = tuple((name, column.shape[1:]) for name, column in one.items())
        self.columns = jax.make_array_from_process_local_data(devices.replicated(), columns)

    def fill(self, drawn: Rows) -> Rows:
        """A batch of `training_draws`, with each row's number replaced by its contents."""
        found = _gather(self.columns, drawn["row"], self.shapes)
        return found | {name: column for name, column in drawn.items() if name != "row"}


@functools.partial(jax.jit, static_argnums=2)
def _gather(columns: Rows, rows: jax.Array, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Rows:
    found = {name: columns[name][rows].reshape(*rows.shape, *shape) for name, shape in shapes}
    return jax.lax.with_sharding_constraint(found, devices.by_example())
