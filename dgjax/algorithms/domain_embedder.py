"""Stage 1 of DA-ERM (see da_erm.py): a network φ whose mean over a domain tells that domain apart.

Each source is a class, and so is a blend of each pair in a ring. The first fifth of a class's batch is
averaged into its prototype:

    loss = cross-entropy of the other images over −‖φ(x) − prototype‖²

The last `prototype_steps` steps change no weight. They average φ over each source's batches, which
gives the prototypes that stage 2 reads.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Metrics, Parents, Plan, State, Task, Weights
from dgjax.algorithms.core.losses import cross_entropy, ring
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.supervised import Supervised
from dgjax.algorithms.mixup import mix
from dgjax.model import Model, Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole


class DomainEmbedder(Supervised):
    name = "domain_embedder"
    passes = 2
    stands_alone = False
    reads_pixels = True
    needs_domains = True

    steps: Whole = 200
    prototype_steps: Count = 100
    batch_size: Count = 12
    lr: Positive = 1e-6
    weight_decay: NonNegative = 1e-5
    replacement: bool = False

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        ring_key, share_key = jax.random.split(ctx.key)
        domains = batch.labels.shape[1]
        first, second = map(batch.domains, ring(ring_key, domains))
        blends = mix(
            first.images, second.images, jax.random.uniform(share_key, (domains,), minval=0.2, maxval=0.8)
        )
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], 1), batch, first.replace(images=blends))
        z, net = net.embed(both)
        phi = heads.project(net.params["head"], z)
        return Loss(prototypical_loss(phi), net, memory=phi[:, :domains].mean(0))

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        measuring = ctx.step >= self.steps
        after, metrics = super().update(task, state, batch, ctx, jnp.where(measuring, 0, lr))
        return after._replace(memory=state.memory + measuring * after.memory / self.prototype_steps), metrics

    def extra_params(self, key: Array, task: Task) -> Tree:
        """The head projects to a quarter of the width, in place of classifying."""
        width = self.spec(task).width
        return {"head": heads.init_dense(key, width, max(width // 4, 1))}

    def initial_memory(self, task: Task, start: Weights) -> Array:
        return jnp.zeros((len(task.sources), len(start.params["head"]["bias"])))

    def read_out(self, task: Task, state: State, parents: Parents) -> Model:
        return Model(self.spec(task), state.params | {"prototypes": state.memory}, state.stats)

    def plan(self, task: Task) -> Plan:
        """It predicts no classes, so there is nothing to validate."""
        plan = super().plan(task)
        return dataclasses.replace(plan, steps=plan.steps + self.prototype_steps, validate_at=(), score=None)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.two_examples(self, "a prototype and a query")


def prototypical_loss(phi: Array) -> Array:
    support = max(len(phi) // 5, 1)
    logits = -jnp.sum((phi[support:, :, None] - phi[:support].mean(0)) ** 2, -1)
    return cross_entropy(logits, jnp.broadcast_to(jnp.arange(phi.shape[1]), logits.shape[:2]))
