"""MLDG: "Learning to Generalize: Meta-Learning for Domain Generalization" (Li et al., 2018).

    gradient = mean over pairs (i, j) of  ∇R_i(θ) + β · ∇R_j(θ′)

θ′ is θ after one step of a fresh optimiser on R_i. This is DomainBed's first-order version of 2020, whose
pairs form a random ring; the later pairing gives no pair at all with two sources. Where batch norm
trains, the passes at θ update its statistics; DomainBed's never change.
"""

from typing import Any, ClassVar

import jax
import optax
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Metrics, State, Task
from dgjax.algorithms.core.losses import ring
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.algorithms.erm import ERM
from dgjax.model import Tree
from dgjax.runtime.settings import NonNegative


class MLDG(ERM):
    name = "mldg"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"beta": LogUniform(-1, 1)}

    beta: NonNegative = 1.0

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        def risk(at: State, domain: Array, key: Array) -> tuple[Tree, Loss]:
            return self.gradient(self.loss, task, at, batch.domains(domain[None]), ctx._replace(key=key))

        def add_pair(sums: tuple[Tree, Tree], pair: tuple[Array, Array, Array]) -> tuple[Any, Array]:
            (total, stats), (i, j, keys) = sums, pair
            here = state._replace(stats=stats)
            g_i, train = risk(here, i, keys[0])
            ahead = self.apply(here._replace(optimizer=self.initial_optimizer(state.params)), g_i, lr)
            g_j, test = risk(ahead, j, keys[1])
            total = jax.tree.map(lambda t, a, b: t + (a + self.beta * b) / domains, total, g_i, g_j)
            return (total, self.stats_after(train, state)), train.value + self.beta * test.value

        domains, (ring_key, pass_key) = len(task.sources), jax.random.split(ctx.key)
        pairs = (*ring(ring_key, domains), jax.random.split(pass_key, (domains, 2)))
        (grads, stats), losses = jax.lax.scan(
            add_pair, (optax.tree.zeros_like(state.params), state.stats), pairs
        )
        return self.apply(state._replace(stats=stats), grads, lr), {"loss": losses.mean()}
