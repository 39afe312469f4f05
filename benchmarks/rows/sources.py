"""Whether a step's cost grows with the work: each method on 30 sources, against ERM on the same batch."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Row, Work

SOURCES = 30
BATCH = 16
SIZE = 24
METHODS = "erm", "coral", "mmd", "dmg", "epi_fcr", "d_sam"


def step(name: str) -> Work:
    """On the small network. The first call compiles."""
    import jax

    from dgjax import algorithms
    from dgjax.algorithms.core.interface import Batch, Task

    task = Task(tuple("abcdefg"), tuple(map(str, range(SOURCES))), (BATCH,) * SOURCES, SIZE)
    settings: dict[str, Any] = dict(backbone="small", batch_size=BATCH, batch_norm="train")
    learner = algorithms.get(name)(**settings).learner(task)
    random, key = np.random.default_rng(0), jax.random.key(0)
    images = jax.device_put(random.random((BATCH, SOURCES, SIZE, SIZE, 3), np.float32))
    batch = Batch({"image": images}, jax.device_put(random.integers(7, size=(BATCH, SOURCES))))
    state, update = jax.jit(learner.init)(key, {}), jax.jit(learner.step)
    return lambda: jax.block_until_ready(update(key, state, {}, batch))


ROWS = [Row("thirty_sources", SOURCES * BATCH, {name: partial(step, name) for name in METHODS})]
