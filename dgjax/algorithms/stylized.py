"""Stylized: "Rethinking Domain Generalization Baselines" (Borlino et al., 2020).

The loss is cross-entropy, and each image may first be redrawn in the style of another in its batch. An
earlier stage trains that style transfer on the sources, by AdaIN (Huang and Belongie, 2017). A frozen
encoder f gives maps, and t is f(x) with each channel's mean and deviation from f(x′). A decoder g draws
y = x + g(t − f(x)), and minimises

    ‖f(y) − t‖² + λ · Σ over f's blocks ‖f(y)'s means and deviations − f(x′)'s‖²

This rests on the paper's abstract and a summary of it. AdaIN has VGG-19 for f, and draws y = g(t). Here f is
the start of the pretrained backbone, and g draws only the change, since a short run cannot teach it to draw
a whole image. Needs no domain labels.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks, optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, Plan, State, Task
from dgjax.algorithms.core.network import Network, merge, unmerge
from dgjax.algorithms.core.search import OneOf, Uniform
from dgjax.algorithms.core.supervised import Supervised, handed_down
from dgjax.algorithms.erm import ERM
from dgjax.algorithms.mixstyle import mix_styles
from dgjax.model import Model, Tree, normalise
from dgjax.nets import decoder
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, NonNegative, Positive, Probability, Whole

BLOCKS = 2  # of the backbone, in f


def encode(model: Model, images: Array) -> list[Array]:
    """The maps after each of f's blocks."""
    backbone = get_backbone(model.spec.backbone)
    maps = [normalise(model.spec.backbone, images)]
    params = model.params["encoder"]
    stats = model.stats.get("encoder", {})
    for level in range(BLOCKS):
        maps.append(backbone.apply(params, stats, maps[-1], start=level, stop=level + 1)[0])
    return maps[1:]


def draw(model: Model, images: Array, change: Array) -> Array:
    """The images, after this change to their maps."""
    return images + decoder.apply(model.params["decoder"], change, model.spec.image_size)


def restyle(model: Model, images: Array, partners: Array, strength: float) -> Array:
    maps = encode(model, images)[-1]
    return draw(model, images, mix_styles(maps, partners, jnp.array(1 - strength)) - maps).clip(0, 1)


def style(maps: Array) -> Array:
    x = maps.astype(jnp.float32)
    return jnp.stack([x.mean((1, 2)), jnp.sqrt(x.var((1, 2), ddof=1) + 1e-6)], 1)


def _error(found: Array, wanted: Array) -> Array:
    return jnp.mean((found.astype(jnp.float32) - wanted) ** 2)


class StyleTransfer(Supervised):
    name = "style_transfer"
    passes = 0.6
    stands_alone = False
    reads_pixels = True

    style_weight: NonNegative = 10.0  # λ
    width: Count = 128
    steps: Whole = 10000
    batch_size: Count = 8
    lr: Positive = 1e-3
    schedule: optimizers.Schedule = "cosine"

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        x = merge(batch.images)
        maps = encode(net.model, x)
        partners = jax.random.permutation(ctx.key, len(x))
        t = mix_styles(maps[-1], partners, jnp.zeros(()))
        drawn = encode(net.model, draw(net.model, x, t - maps[-1]))
        styles = [_error(style(new), style(old)[partners]) for new, old in zip(drawn, maps, strict=True)]
        content, styled = (
            _error(drawn[-1], t),
            2 * jnp.stack(styles).sum(),
        )  # means and deviations count in full
        return Loss(content + self.style_weight * styled, net, {"content": content, "style": styled})

    def extra_params(self, key: Array, task: Task) -> Tree:
        maps = get_backbone(self.backbone).map_shapes(task.image_size)[BLOCKS - 1]
        return {"decoder": decoder.init(key, maps, self.width, task.image_size)}

    def frozen(self, path: tuple[str, ...]) -> bool:
        return path[0] != "decoder"

    def read_out(self, task: Task, state: State, parents: Parents) -> Model:
        return Model(self.spec(task), state.params, state.stats)

    def plan(self, task: Task) -> Plan:
        return dataclasses.replace(super().plan(task), validate_at=(), score=None)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.convolutional(self)


class Stylized(ERM):
    name = "stylized"
    passes = 1.2
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "probability": Uniform(0.25, 0.9),
        "strength": OneOf((0.5, 0.75, 1.0)),
    }

    transfer: StyleTransfer | None = None  # None is its defaults on this backbone
    probability: Probability = 0.75
    strength: Probability = 1.0  # the share of the other image's style
    steps: Whole = 30000
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 5e-4
    schedule: optimizers.Schedule = "steps"
    batch_norm: Literal["frozen", "train"] = "train"

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        x = merge(batch.images)
        partner_key, on_key = jax.random.split(ctx.key)
        redrawn = restyle(
            ctx.parents["transfer"], x, jax.random.permutation(partner_key, len(x)), self.strength
        )
        x = jnp.where(jax.random.bernoulli(on_key, self.probability, (len(x), 1, 1, 1)), redrawn, x)
        return super().loss(net, batch.replace(images=unmerge(x, batch)), ctx)

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {**super().parents(task), "transfer": handed_down(self, self.transfer or StyleTransfer())}
