"""SagNet: "Reducing Domain Gap by Reducing Style Bias" (Nam et al., 2021).

A content head classifies features whose style (their mean and variance) is randomised, and a style head
classifies features whose content is. Each step makes three updates:

    1. encoder and content head, on the content head's cross-entropy
    2. style head, on its own cross-entropy
    3. encoder, on w · mean(−log softmax) of the style head, which leaves it guessing

This is DomainBed's version, on pooled features; the authors' works on convolutional maps. Needs no
domain labels.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext, direction, stats_after
from dgjax.algorithms.core.interface import Batch, Metrics, State, Task
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.runtime.settings import NonNegative

EPSILON = 1e-5


class SagNet(Supervised):
    name = "sagnet"
    passes = 7 / 3
    search: ClassVar[dict[str, Any]] = Supervised.search | {"adversary_weight": LogUniform(-2, 1)}

    adversary_weight: NonNegative = 0.1

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        partner_key, share_key = jax.random.split(ctx.key)
        partners = jax.random.permutation(partner_key, batch.labels.size)
        restyled = mix_style(merge(z), partners, jax.random.uniform(share_key, (batch.labels.size, 1)))
        return Loss(cross_entropy(net.classify(restyled), merge(batch.labels)), net)

    def style_loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = _style_logits(net, batch, ctx.key)
        return Loss(cross_entropy(logits, merge(batch.labels)), net)

    def adversary_loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = _style_logits(net, batch, ctx.key)
        return Loss(-self.adversary_weight * jax.nn.log_softmax(logits).mean(), net)

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        turns = {
            "loss": (self.loss, ("encoder", "head")),
            "style": (self.style_loss, ("style_head",)),
            "adversary": (self.adversary_loss, ("encoder",)),
        }
        metrics = {}
        for (name, (objective, parts)), key in zip(turns.items(), jax.random.split(ctx.key, 3), strict=True):
            grads, loss = self.gradient(objective, task, state, batch, ctx._replace(key=key))
            state = state._replace(stats=stats_after(loss, state))
            metrics[name] = loss.value
            for part in parts:
                state = self.apply(state, grads, lr, part)
        return state, metrics

    def optimizers(self) -> dict[str, optax.GradientTransformation]:
        return {part: optimizers.only(part, direction(self)) for part in ("encoder", "head", "style_head")}

    def extra_params(self, key: Array, task: Task) -> Tree:
        return {"style_head": heads.init_dense(key, self.spec(task).width, len(task.classes))}


def _style_logits(net: Network, batch: Batch, key: Array) -> tuple[Array, Network]:
    z, net = net.embed(batch)
    swapped = swap_content(merge(z), jax.random.permutation(key, batch.labels.size))
    return heads.dense(net.params["style_head"], swapped), net


def _split(z: Array) -> tuple[Array, Array, Array]:
    """Content, mean and variance, across the features of each row."""
    mean = z.mean(-1, keepdims=True)
    variance = z.var(-1, ddof=1, keepdims=True)
    return (z - mean) / jnp.sqrt(variance + EPSILON), mean, variance


def mix_style(z: Array, partners: Array, share: Array) -> Array:
    content, *style = _split(z)
    mean, variance = (share * own + (1 - share) * own[partners] for own in style)
    return content * jnp.sqrt(variance + EPSILON) + mean


def swap_content(z: Array, partners: Array) -> Array:
    content, mean, variance = _split(z)
    return jax.lax.stop_gradient(content[partners]) * jnp.sqrt(variance + EPSILON) + mean
