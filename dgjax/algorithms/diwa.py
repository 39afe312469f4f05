"""DiWA: "Diverse Weight Averaging for Out-of-Distribution Generalization" (Ramé et al., 2022).

    θ = mean of θ_m over M runs

The runs start from one encoder and one linear probe, which keeps their weights close enough to average. Each
has its own batches and one of three learning rates, and is selected on validation. This is the uniform
average. The paper also varies the dropout and the weight decay, and has 20 runs.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.solver import Combination
from dgjax.algorithms.core.supervised import Supervised
from dgjax.algorithms.erm import ERM
from dgjax.algorithms.probe import Probe
from dgjax.model import Model, Spec
from dgjax.runtime.settings import Count, Positive


class DiWA(Combination):
    name = "diwa"
    trains_base = True

    base: Supervised = ERM()  # its `head` is the shared probe, by default `Probe()`
    members: Count = 6
    rates: tuple[Positive, ...] = (1.0, 0.6, 0.2)  # multiples of the base's lr, which members take in turn

    def combine(self, parents: Parents) -> Model:
        members = [parents[f"member {i}"] for i in range(self.members)]
        return jax.tree.map(lambda *arrays: jnp.mean(jnp.stack(arrays), 0), *members)

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {f"member {i}": self.member(i) for i in range(self.members)}

    def member(self, i: int) -> Supervised:
        return dataclasses.replace(
            self.base,
            head=self.base.head or Probe(),
            lr=self.base.lr * self.rates[i % len(self.rates)],
            replica=self.base.replica + i,
        )

    def spec(self, task: Task) -> Spec:
        return self.base.spec(task)

    def check(self, task: Task) -> None:
        self.require(self.members >= 2 and bool(self.rates), "needs at least two members, and one of rates")
        self.require(
            self.spec(task).parts == {"encoder", "head"},
            f"averages only an encoder and a head, and {self.base.name} trains more from a random start",
        )
