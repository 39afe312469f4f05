"""Milestones follow a run's length, and a length may be in epochs."""

import jax
import numpy as np
import pytest

from dgjax.algorithms import ERM, IRM, MDSDI, SMA, SWAD, EoA, EpiFCR, ERMPlusPlus, Fishr
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.errors import ConfigError
from tests.support import assert_identical

TASK = Task(("x", "y"), ("a", "b"), (16, 13), 12)
TINY = dict(backbone="tiny", batch_size=4)


def test_at_domainbeds_length_milestones_are_domainbeds():
    plus = ERMPlusPlus()
    found = IRM().anneal_steps, Fishr().anneal_steps, plus.head_steps, plus.average_from, SMA().start
    assert found == (500, 1500, 501, 600, 100)


def test_a_default_or_a_share_scales_and_a_count_does_not():
    assert IRM(steps=50).anneal_steps == 5
    assert IRM(steps=50, anneal_steps=0.5).anneal_steps == 25
    assert IRM(steps=50, anneal_steps=7).anneal_steps == 7
    assert IRM(steps=2, anneal_steps=0.9).anneal_steps == 1
    assert SMA(base=ERM(steps=500)).start == 10
    assert SWAD(base=ERM(steps=40), segment_steps=0.25).plan(TASK).validate_at == (10, 20, 30, 40)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (IRM(**TINY, steps=9, anneal_steps=9), "anneal_steps of 9 is all of its 9 steps"),
        (IRM(**TINY, epochs=3, anneal_steps=500), "anneal_steps of 500 is above its 9 steps"),
        (EpiFCR(**TINY, steps=9, episodes_from=10), "episodes_from of 10"),
        (ERMPlusPlus(**TINY, steps=9, head_steps=9), "head_steps of 9"),
        (ERMPlusPlus(**TINY, steps=9, average_from=10), "average_from of 10"),
        (SMA(base=ERM(**TINY, epochs=3), start=10), "start of 10"),
        (EoA(base=ERM(**TINY, steps=9), start=10).parents(TASK)["member 0"], "start of 10"),
        (ERM(**TINY, steps=9, epochs=3), "both 9 steps and 3 epochs"),
    ],
)
def test_what_would_never_start_is_refused(algorithm, message):
    with pytest.raises(ConfigError, match=message):
        algorithm.check(TASK)


@pytest.mark.parametrize(
    ("method", "in_epochs", "in_steps"),
    [
        (IRM, dict(anneal_steps=1 / 3, warmup_steps=2 / 3), dict(anneal_steps=1, warmup_steps=2)),
        pytest.param(MDSDI, {}, {}, marks=pytest.mark.full),  # its loss reads `steps`
    ],
)
def test_an_epoch_trains_as_its_three_steps_do(method, in_epochs, in_steps):
    rng = np.random.default_rng(0)
    batch = Batch({"image": rng.random((4, 2, 12, 12, 3), "f")}, rng.integers(2, size=(4, 2)))

    def trained(algorithm):
        learner, key = algorithm.learner(TASK), jax.random.key(0)
        state, step = learner.init(key, {}), jax.jit(learner.step)
        for _ in range(algorithm.plan(TASK).steps):
            state, _ = step(key, state, {}, batch)
        return state

    assert_identical(
        trained(method(**TINY, epochs=1, **in_epochs)), trained(method(**TINY, steps=3, **in_steps))
    )
