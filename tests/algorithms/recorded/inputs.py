"""The weights, batches and noise of the recorded updates. Each follows from its name."""

import pathlib
import zlib

import numpy as np

RECORD = pathlib.Path(__file__).with_name("updates.json")
SOURCES, CLASSES, BATCH, SIZE, STEPS = ("a", "b"), 3, 4, 8, 3
LR, TAU, LAMBDAS = 0.003, 0.7, (0.6, 2.0, 0.3)  # far enough from 0 and 1 for each to show


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def array(role, name, shape):
    values = _random(f"{role} {name}").uniform(-1, 1, tuple(shape))
    if name.endswith("kernel"):
        return values * (6 / np.prod(shape[:-1])) ** 0.5
    return 0.3 * values + name.endswith(("scale", "var"))


def batches():
    """`[example, source, …]`, with each source at its own brightness."""
    random = _random("batches")
    for _ in range(STEPS):
        images = random.rand(BATCH, 2, SIZE, SIZE, 3) * np.reshape([1, 0.5], (2, 1, 1, 1))
        yield images.astype(np.float32), random.randint(CLASSES, size=(BATCH, 2))


def gumbels():
    """Eq. 2's h and h′."""
    return -np.log(-np.log(_random("noise").rand(2, 2 * BATCH, 64)))


def summary(name, change):
    """The length of an array's change, and its extent along two random directions."""
    directions = _random(name).randn(2, change.size)
    return [float(f"{x:.6g}") for x in (np.linalg.norm(change), *(directions @ change.ravel()))]
