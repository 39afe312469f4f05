"""A method is compiled once for all values of its numbers, and each value still has its effect."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from dgjax.algorithms import CORAL, ERM, SMA, Loss, Supervised, cross_entropy
from dgjax.runtime import devices
from dgjax.training.feeding.feed import Feed
from dgjax.training.keys.graph import task_of
from dgjax.training.step import steps
from dgjax.training.step.programs import Program
from tests.support import QUICK


class Penalised(Supervised):
    name = "penalised"
    strength: float = 0.1

    def loss(self, net, batch, ctx):
        logits, net = net.logits(batch)
        return Loss(cross_entropy(logits, batch.labels) + self.penalty(logits), net)

    def penalty(self, logits):
        return self.strength * (logits**2).mean()


class Branching(Penalised):
    def penalty(self, logits):
        return (logits**2).mean() if self.strength > 1 else abs(logits).mean()


class Deriving(Penalised):
    @functools.cached_property
    def twice(self):
        return 2 * self.strength

    def check(self, task):
        self.require(self.twice < 100, "is too strong")

    def penalty(self, logits):
        return self.twice * (logits**2).mean()


def stepped(algorithm, data):
    """The executable and the numbers it takes, once its update is seen to be that of plain Python values."""
    task = task_of(data.sources)
    algorithm.check(task)
    plan, key = algorithm.plan(task), np.zeros(2, np.uint32)
    program = Program(algorithm, task, plan, devices.replicated())
    rows = next(Feed(data.sources, plan, 0, None).batches(0))
    state = program.initial_state(jax.random.key(0), {})
    plain = functools.partial(steps.step, algorithm.learner(task), plan, task.image_size)
    expected = jax.jit(plain)(key, state, {}, rows)
    compiled, numbers = program.step(key, state, {}, rows)
    found = compiled(key, state, {}, rows, numbers=numbers)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)
    return compiled.runtime_executable(), set(numbers)


SGD = QUICK | dict(optimizer="sgd", weight_decay=0.01)


def test_other_rates_decays_and_weights_reuse_the_compiled_step(data):
    first = SMA(base=CORAL(**SGD))
    second = SMA(base=dataclasses.replace(first.base, lr=0.5, weight_decay=0.2, gamma=3.0))
    (one, traced), (other, _) = stepped(first, data), stepped(second, data)
    assert one is other and {"base.lr", "base.weight_decay", "base.gamma"} <= traced


def test_a_search_that_starts_without_decay_or_dropout_compiles_once(data):
    first, second = (ERM(**SGD | dict(weight_decay=each, dropout=each)) for each in (0.0, 0.1))
    assert stepped(first, data)[0] is stepped(second, data)[0]


@pytest.mark.full
@pytest.mark.parametrize(("method", "shared"), [(Penalised, True), (Branching, False), (Deriving, False)])
def test_a_users_number_is_traced_unless_python_reads_it(method, shared, data):
    (one, traced), (other, _) = (stepped(method(**SGD, strength=value), data) for value in (0.5, 2.0))
    assert (one is other, "strength" in traced) == (shared, shared)
    assert ("lr" in traced) == (method is not Deriving)
