"""MLDG: "Learning to Generalize: Meta-Learning for Domain Generalization" (Li et al., 2018).

    gradient = mean over pairs (i, j) of  ∇R_i(θ) + β · ∇R_j(θ′)

θ′ is θ after one step of a fresh optimiser on R_i. This is DomainBed's first-order version of 2020, whose
pairs form a random ring; the later pairing gives no pair at all with two sources. Where batch norm
trains, the passes at θ update its statistics; DomainBed's never change. Without `domain_statistics`, every
pass runs all sources, so that R_i is taken under the statistics of them all.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core.gradient import Loss, Objective, StepContext, initial_optimizer, stats_after
from dgjax.algorithms.core.interface import Batch, Metrics, Plan, State, Task
from dgjax.algorithms.core.losses import cross_entropy, ring
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree
from dgjax.runtime.settings import NonNegative


class MetaLearning(Supervised):
    """A method that steps on some domains and tests the step on others."""

    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"beta": LogUniform(-1, 1)}

    beta: NonNegative = 1.0

    def meta_step(
        self,
        task: Task,
        state: State,
        batch: Batch,
        ctx: StepContext,
        lr: Array,
        episodes: tuple[Array, ...],
        objective: Objective,
        optimizer: str | None = None,
    ) -> tuple[State, Array]:
        """`episodes` are the domains to step on and those to test on, each as `[episode, domain]`."""

        def risk(at: State, domains: Array, key: Array) -> tuple[Tree, Loss]:
            return self.gradient(objective, task, at, batch.domains(domains), ctx._replace(key=key))

        def add(sums: tuple[Tree, Tree], episode: tuple[Array, ...]) -> tuple[Any, Array]:
            total, stats = sums
            i, j, keys = episode
            here = state._replace(stats=stats)
            g_i, train = risk(here, i, keys[0])
            fresh = here._replace(optimizer=initial_optimizer(self, state.params))
            g_j, test = risk(self.apply(fresh, g_i, lr, optimizer), j, keys[1])
            total = jax.tree.map(lambda t, a, b: t + (a + self.beta * b) / count, total, g_i, g_j)
            return (total, stats_after(train, state)), train.value + self.beta * test.value

        count = len(episodes[0])
        start = optax.tree.zeros_like(state.params), state.stats
        (grads, stats), losses = jax.lax.scan(add, start, (*episodes, jax.random.split(ctx.key, (count, 2))))
        return self.apply(state._replace(stats=stats), grads, lr, optimizer), losses.mean()


class MLDG(MetaLearning):
    name = "mldg"
    passes = 2.0

    domain_statistics: bool = True  # see `Network.embed_each`

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        """The risk on the batch's first domain. Any others are there for batch norm alone."""
        logits, net = net.logits(batch)
        return Loss(cross_entropy(logits[:, 0], batch.labels[:, 0]), net)

    def plan(self, task: Task) -> Plan:
        return dataclasses.replace(super().plan(task), passes=self.passes * self._domains_in_a_pass(task))

    def _domains_in_a_pass(self, task: Task) -> int:
        pools = self.batch_norm == "train" and not self.domain_statistics
        return len(task.sources) if pools else 1

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        ring_key, pass_key = jax.random.split(ctx.key)
        domains = len(task.sources)
        following = jnp.arange(self._domains_in_a_pass(task))
        episodes = tuple((first[:, None] + following) % domains for first in ring(ring_key, domains))
        state, loss = self.meta_step(task, state, batch, ctx._replace(key=pass_key), lr, episodes, self.loss)
        return state, {"loss": loss}
