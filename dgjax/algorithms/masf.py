"""MASF: "Domain Generalization via Model-Agnostic Learning of Semantic Features" (Dou et al., 2019).

Each step holds one source out, and makes two updates, each with an optimiser of its own:

    1. on the cross-entropy of the other sources
    2. on β₁ · alignment + β₂ · triplet loss, taken after a plain gradient step on that cross-entropy

Alignment is the symmetric KL between the held-out source and each other, over the softened mean logits of
each class. The triplet loss is on an embedding of the features. This follows the authors' code: it is first
order, and clips each array's gradient. Their triplets come from a third of the batch, and their embedding
takes a further update of its own.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext, direction, stats_after
from dgjax.algorithms.core.interface import Batch, Metrics, State, Task
from dgjax.algorithms.core.losses import class_totals
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.algorithms.erm import ERM
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole


class MASF(ERM):
    name = "masf"
    passes = 5 / 3
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "triplet_weight": LogUniform(-3, -1),
        "meta_rate": LogUniform(-1, 0),
    }

    alignment_weight: NonNegative = 1.0  # β₁
    triplet_weight: NonNegative = 0.005  # β₂
    meta_rate: Positive = 1.0  # the second update's rate as a multiple of lr, since Adam undoes the βs' scale
    temperature: Positive = 2.0
    margin: NonNegative = 10.0
    clip: Positive = 2.0
    hidden: tuple[Count, ...] = (1024, 256)
    steps: Whole = 10000
    batch_size: Count = 128
    lr: Positive = 1e-5

    def meta_loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        """The held-out source is the batch's first."""
        z, net = net.embed(batch)
        embedding = merge(z)
        for i in range(len(self.hidden)):
            embedding = jax.nn.leaky_relu(heads.dense(net.params["metric"][f"dense{i}"], embedding), 0.2)
        terms = {
            "alignment": alignment(net.classify(z) / self.temperature, batch.labels),
            "triplet": semi_hard_triplets(embedding, merge(batch.labels), self.margin),
        }
        return Loss(
            self.alignment_weight * terms["alignment"] + self.triplet_weight * terms["triplet"], net, terms
        )

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        order_key, risk_key, meta_key = jax.random.split(ctx.key, 3)
        order = jax.random.permutation(order_key, len(task.sources))
        grads, risk = self.gradient(
            self.loss, task, state, batch.domains(order[1:]), ctx._replace(key=risk_key)
        )
        ahead = state._replace(params=optax.tree.add_scale(state.params, -lr, self.clipped(grads)))
        meta_grads, meta = self.gradient(
            self.meta_loss, task, ahead, batch.domains(order), ctx._replace(key=meta_key)
        )
        state = self.apply(state._replace(stats=stats_after(meta, state)), grads, lr, "risk")
        state = self.apply(state, self.clipped(meta_grads), self.meta_rate * lr, "meta")
        return state, {"loss": risk.value, **(meta.metrics or {})}

    def clipped(self, grads: Tree) -> Tree:
        return jax.tree.map(lambda g: g / jnp.maximum(jnp.linalg.norm(g) / self.clip, 1), grads)

    def optimizers(self) -> dict[str, optax.GradientTransformation]:
        return {"risk": direction(self), "meta": direction(self)}

    def extra_params(self, key: Array, task: Task) -> Tree:
        return {"metric": heads.init_mlp(key, (self.spec(task).width, *self.hidden))}


def alignment(logits: Array, labels: Array) -> Array:
    """Between the first domain and each other. A class that either lacks counts as 0 in the mean."""
    sums, counts = class_totals(logits, labels, logits.shape[-1])
    log_p = jax.nn.log_softmax(sums / jnp.maximum(counts, 1)[..., None])
    symmetric = ((jnp.exp(log_p[0]) - jnp.exp(log_p[1:])) * (log_p[0] - log_p[1:])).sum(-1) / 2
    return jnp.mean(symmetric * (counts[0] > 0) * (counts[1:] > 0))


def semi_hard_triplets(x: Array, labels: Array, margin: float) -> Array:
    """FaceNet's loss on squared distances, over pairs of one class.

    A pair's negative is the nearest that is further from the anchor than the positive, or else the furthest.
    """
    lengths = (x**2).sum(1)
    d = lengths[:, None] + lengths - 2 * x @ x.T
    negative = labels[:, None] != labels
    pairs = ~negative & ~jnp.eye(len(x), dtype=bool) & negative.any(1, keepdims=True)
    beyond = negative[:, None] & (d[:, None] > d[:, :, None])  # [anchor, positive, negative]
    nearest = jnp.where(beyond, d[:, None], jnp.inf).argmin(2)
    furthest = jnp.where(negative, d, -1).argmax(1)
    chosen = jnp.take_along_axis(d, jnp.where(beyond.any(2), nearest, furthest[:, None]), 1)
    return (pairs * jax.nn.relu(margin + d - chosen)).sum() / jnp.maximum(pairs.sum(), 1)
