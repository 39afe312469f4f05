"""EoA: "Ensemble of Averages" (Arpit et al., 2022).

Several SMA runs of one method, each selected on validation, vote with their logits. The members here
share the split and the settings and differ in their randomness; the paper's also differ in settings.
Logits are averaged, which predicts as the paper's sum does and keeps probabilities on one model's scale.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from dgjax.algorithms.core.gradient import Gradient
from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.milestones import Milestone
from dgjax.algorithms.core.solver import Combination
from dgjax.algorithms.erm import ERM
from dgjax.algorithms.sma import SMA
from dgjax.model import Model, Spec
from dgjax.model.heads import LinearHead
from dgjax.runtime.settings import Count


class EoA(Combination):
    name = "eoa"
    trains_base = True
    milestones: ClassVar[Mapping[str, int]] = SMA.milestones

    base: Gradient = ERM()
    start: Milestone = SMA.start
    members: Count = 6

    def combine(self, parents: Parents) -> Model:
        return ensemble([parents[f"member {i}"] for i in range(self.members)])

    def parents(self, task: Task) -> Mapping[str, Any]:
        replicas = (
            dataclasses.replace(self.base, replica=self.base.replica + i) for i in range(self.members)
        )
        return {f"member {i}": SMA(base=base, start=self.start) for i, base in enumerate(replicas)}

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(self.base.spec(task), members=self.members)

    def check(self, task: Task) -> None:
        spec = self.base.spec(task)
        self.require(self.members >= 2, "needs at least two members; one is sma")
        self.require(
            not spec.masks and spec.head == LinearHead(), "joins only models with a linear head and no mask"
        )
        self.require(spec.members == 1, f"cannot join models of {self.base.name}, which have two encoders")


def ensemble(members: Sequence[Model]) -> Model:
    """One model whose features are all the members', under a linear head that averages their logits."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    head = {name: array.mean(0) for name, array in stacked.params["head"].items()}
    head["kernel"] = jnp.concatenate(stacked.params["head"]["kernel"]) / len(members)
    spec = dataclasses.replace(stacked.spec, members=len(members))
    return Model(spec, stacked.params | {"head": head}, stacked.stats)
