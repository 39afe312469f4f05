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
from jax import Array

from dgjax.algorithms import optimizers
from dgjax.algorithms.gradient import Loss, Moment
from dgjax.algorithms.interface import Batch, Metrics, State, Task
from dgjax.algorithms.losses import cross_entropy
from dgjax.algorithms.network import Network, merge
from dgjax.algorithms.search import LogUniform
from dgjax.algorithms.supervised import Supervised
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.settings import NonNegative

EPSILON = 1e-5


class SagNet(Supervised):
    name = "sagnet"
    search: ClassVar[dict[str, Any]] = Supervised.search | {"adversary_weight": LogUniform(-2, 1)}

    adversary_weight: NonNegative = 0.1

    def loss(self, net: Network, batch: Batch, now: Moment) -> Loss:
        z, net = net.embed(batch)
        partner_key, share_key = jax.random.split(now.key)
        partners = jax.random.permutation(partner_key, batch.labels.size)
        restyled = mix_style(merge(z), partners, jax.random.uniform(share_key, (batch.labels.size, 1)))
        return Loss(cross_entropy(net.classify(restyled), merge(batch.labels)), net)

    def style_loss(self, net: Network, batch: Batch, now: Moment) -> Loss:
        logits, net = _style_logits(net, batch, now.key)
        return Loss(cross_entropy(logits, merge(batch.labels)), net)

    def adversary_loss(self, net: Network, batch: Batch, now: Moment) -> Loss:
        logits, net = _style_logits(net, batch, now.key)
        return Loss(-self.adversary_weight * jax.nn.log_softmax(logits).mean(), net)

    def update(self, task: Task, state: State, batch: Batch, now: Moment, lr: Array) -> tuple[State, Metrics]:
        turns = {
            "loss": (self.loss, ("encoder", "head")),
            "style": (self.style_loss, ("style_head",)),
            "adversary": (self.adversary_loss, ("encoder",)),
        }
        metrics = {}
        for (name, (objective, parts)), key in zip(turns.items(), jax.random.split(now.key, 3), strict=True):
            grads, loss = self.gradient(objective, task, state, batch, now._replace(key=key))
            params, optimizer = dict(state.params), dict(state.optimizer)
            for part in parts:
                moved, optimizer[part] = optimizers.descend(
                    self.direction(), optimizer[part], {part: params[part]}, {part: grads[part]}, lr
                )
                params |= moved
            state, metrics[name] = (
                State(state.step, params, self.stats_after(loss, state), optimizer),
                loss.value,
            )
        return state, metrics

    def initial_optimizer(self, params: Tree) -> Any:
        return {part: self.direction().init({part: weights}) for part, weights in params.items()}

    def extra_params(self, key: Array, task: Task) -> Tree:
        return {"style_head": heads.init_dense(key, self.spec(task).width, len(task.classes))}


def _style_logits(net: Network, batch: Batch, key: Array) -> tuple[Array, Network]:
    z, net = net.embed(batch)
    swapped = swap_content(merge(z), jax.random.permutation(key, batch.labels.size))
    return heads.dense(net.params["style_head"], swapped), net


def _split(z: Array) -> tuple[Array, Array, Array]:
    """Content, mean and variance, across the features of each row."""
    mean, variance = z.mean(-1, keepdims=True), z.var(-1, ddof=1, keepdims=True)
    return (z - mean) / jnp.sqrt(variance + EPSILON), mean, variance


def mix_style(z: Array, partners: Array, share: Array) -> Array:
    content, *style = _split(z)
    mean, variance = (share * own + (1 - share) * own[partners] for own in style)
    return content * jnp.sqrt(variance + EPSILON) + mean


def swap_content(z: Array, partners: Array) -> Array:
    content, mean, variance = _split(z)
    return jax.lax.stop_gradient(content[partners]) * jnp.sqrt(variance + EPSILON) + mean
