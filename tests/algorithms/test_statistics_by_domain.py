"""With pooled batch statistics and no penalty, a method that runs each source apart is ERM."""

import jax
import numpy as np
import pytest

from dgjax.algorithms import CORAL, ERM, MLDG, GroupDRO
from dgjax.algorithms.core.interface import Batch, Task
from tests.support import QUICK

TASK = Task(("x", "y"), ("a", "b", "c"), (9, 9, 9), 12)
SHARED = QUICK | dict(batch_norm="train", optimizer="sgd")


def head_after_a_step(algorithm):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    brightness = np.float32([0.2, 0.6, 1.0])[:, None, None, None]
    batch = Batch({"image": brightness * rng.random((4, 3, 12, 12, 3), "f")}, rng.integers(2, size=(4, 3)))
    learner = algorithm.learner(TASK)
    state, _ = jax.jit(learner.step)(key, learner.init(key, {}), {}, batch)
    return state.params["head"]["kernel"]


@pytest.mark.parametrize(("method", "off"), [(CORAL, "gamma"), (GroupDRO, "eta"), (MLDG, "beta")])
def test_pooled_statistics_give_erms_update(method, off):
    erm = head_after_a_step(ERM(**SHARED))
    pooled = head_after_a_step(method(**SHARED, **{off: 0}, domain_statistics=False))
    apart = head_after_a_step(method(**SHARED, **{off: 0}))
    np.testing.assert_allclose(pooled, erm, atol=1e-6)
    assert abs(apart - erm).max() > 1e-4
