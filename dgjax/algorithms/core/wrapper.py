"""The base of the methods that train another method unchanged and average its weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Gradient
from dgjax.algorithms.core.interface import Algorithm, Plan, State, Task
from dgjax.algorithms.erm import ERM
from dgjax.model import Spec


class Wrapper(Algorithm):
    """It shares its base's parents, batches and randomness, so the live weights are the base's own."""

    trains_base = True

    base: Gradient = ERM()

    def check(self, task: Task) -> None:
        self.require(
            not self.base.averages, f"cannot wrap {self.base.name}, which averages its weights already"
        )
        self.base.check(task)
        checks.milestones(self, self.base.plan(task).steps)

    def parents(self, task: Task) -> Mapping[str, Any]:
        return self.base.parents(task)

    def spec(self, task: Task) -> Spec:
        return self.base.spec(task)

    def plan(self, task: Task) -> Plan:
        return self.base.plan(task)


def running_mean(mean: Any, newest: Any, count: Array | int) -> Any:
    """The mean of `count` pytrees, from that of all but the newest. What never moves stays bit for bit."""
    return jax.tree.map(
        lambda old, new: jnp.where(count <= 1, new, old + (new - old) / jnp.maximum(count, 1)), mean, newest
    )


def unwrapped(state: State) -> State:
    """The base's state. A wrapper's memory is a pair: the base's, and its own."""
    return state._replace(memory=state.memory[0])
