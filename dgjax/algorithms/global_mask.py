"""The global mask that DISPEL compares itself with (Chang et al., arXiv 2307.07181, section 2.2).

Each feature of a frozen model gets a permutation importance on the training images. The least
important share is zeroed for every input, and the head stays as it is. The paper's figure 1 picks
that share on the unseen domain; here it is picked on source validation. Needs no domain labels.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.interface import (
    Algorithm,
    Batch,
    Learner,
    Metrics,
    Parents,
    Plan,
    State,
    Task,
    spec_of,
)
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import merge
from dgjax.algorithms.erm import ERM
from dgjax.model import Mask, Model, Spec
from dgjax.model.importance import keep_important, permutation_importance
from dgjax.runtime.settings import Count, Fraction


class GlobalMask(Algorithm):
    """`steps` steps measure importance. Each later step offers one of the `shares` for validation."""

    name = "global_mask"
    title = "Global mask"

    base: Algorithm | Model = ERM()
    steps: Count = 100  # each shuffles every feature once, within a batch from the pooled sources
    batch_size: Count = 256
    shares: tuple[Fraction, ...] = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)  # the first wins ties

    def learner(self, task: Task) -> Learner:
        def init(key: Array, parents: Parents) -> State:
            return State(jnp.zeros((), jnp.int32), {"importance": jnp.zeros(self.spec(task).width)}, {}, None)

        def step(key: Array, state: State, parents: Parents, batch: Batch) -> tuple[State, Metrics]:
            base = parents["base"]
            inputs, labels = merge(batch)
            outputs = base(inputs)
            rise = permutation_importance(key, base, outputs.features * outputs.mask, labels, inputs)
            importance = state.params["importance"] + (state.step < self.steps) * rise / self.steps
            state = state._replace(step=state.step + 1, params={"importance": importance})
            return state, {"loss": cross_entropy(outputs.logits, labels)}

        def readout(state: State, parents: Parents) -> Model:
            base = parents["base"]
            importance = state.params["importance"]
            share = jnp.array(self.shares)[jnp.maximum(state.step - self.steps, 0)]
            mask = {"importance": importance, "keep": keep_important(importance, share)}
            return Model(self.spec(task), base.params | {f"mask{len(base.spec.masks)}": mask}, base.stats)

        return Learner(init, step, readout)

    def plan(self, task: Task) -> Plan:
        offers = tuple(range(self.steps, self.steps + len(self.shares)))
        return Plan(offers[-1], self.batch_size, task.pooled, offers, cached=self.spec(task).depths)

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {"base": self.base}

    def spec(self, task: Task) -> Spec:
        base = spec_of(self.base, task)
        return dataclasses.replace(base, masks=(*base.masks, Mask()))

    def check(self, task: Task) -> None:
        self.require(len(self.shares) > 0, "needs at least one share")
        self.require(self.batch_size >= 2, "needs a batch_size of at least 2, to shuffle features within")
