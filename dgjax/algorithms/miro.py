"""MIRO: "Domain Generalization by Mutual-Information Regularization with Pre-trained Models".

Cha et al., 2022, as in the authors' code:

    loss = cross-entropy + λ · Σ_l ½ · mean[(f_l − f⁰_l)² / v_l + log v_l]

f_l is the map after each block and f⁰_l the same map of the frozen starting encoder. v_l is a learned
variance for each channel, which starts at 0.1 and trains at ten times the rate. Needs no domain labels.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task, Weights
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import OneOf
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree, normalise
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, NonNegative, Positive

FLOOR = 1e-5
START = 0.1


class MIRO(Supervised):
    name = "miro"
    passes = 4 / 3
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"penalty_weight": OneOf((0.001, 0.01, 0.1, 1.0))}

    penalty_weight: NonNegative = 0.1
    lr: Positive = 3e-5
    eval_every: Count = 200

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        backbone = get_backbone(self.backbone)
        params, stats = ctx.parents.get("weights") or ctx.memory
        f = f0 = normalise(self.backbone, merge(batch.images))
        penalty = jnp.zeros(())
        for level, block in enumerate(backbone.blocks[:-1]):
            f, net = net.blocks(f, level, level + 1)
            f0, _ = backbone.apply(params, stats, f0, start=level, stop=level + 1)
            v = jax.nn.softplus(net.params["variances"][block]) + FLOOR
            penalty += jnp.mean((f.astype(jnp.float32) - f0) ** 2 / v + jnp.log(v)) / 2
        z, net = net.blocks(f, len(backbone.blocks) - 1)
        z, net = net.drop(z)
        risk = cross_entropy(net.classify(z), merge(batch.labels))
        return Loss(risk + self.penalty_weight * penalty, net, {"risk": risk, "penalty": penalty}, ctx.memory)

    def extra_params(self, key: Array, task: Task) -> Tree:
        backbone = get_backbone(self.backbone)
        start = math.log(math.expm1(START - FLOOR))
        shapes = zip(backbone.blocks[:-1], backbone.map_shapes(task.image_size), strict=True)
        return {"variances": {block: jnp.full(shape[-1], start, jnp.float32) for block, shape in shapes}}

    def initial_memory(self, task: Task, start: Weights) -> Weights | None:
        """Without pretrained weights there is no parent to stay near, so the start is kept here."""
        if "weights" in self.parents(task):
            return None
        return Weights(start.params["encoder"], start.stats["encoder"])

    def rate(self, path: tuple[str, ...]) -> float:
        return 10.0 if path[0] == "variances" else super().rate(path)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.convolutional(self)
