"""MixStyle: "Domain Generalization with MixStyle" (Zhou et al., 2021).

After the early stages, half of the time, each image's per-channel mean μ and deviation s are mixed
with a partner's, with λ ~ Beta(α, α):

    (x − μ)/s · (λs + (1 − λ)s′) + λμ + (1 − λ)μ′

The loss is plain cross-entropy. Partners are random, which needs no domain labels, or with
`cross_domain` come from the next source.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import OneOf
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import normalise
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, Positive, Probability


class MixStyle(Supervised):
    name = "mixstyle"
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"alpha": OneOf((0.1, 0.2, 0.3))}

    alpha: Positive = 0.1
    probability: Probability = 0.5
    stages: Count = 2  # mix after each of this many stages that follow the stem
    cross_domain: bool = False

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        x, net = net.blocks(normalise(self.backbone, merge(batch.images)), 0, 1)
        for stage in range(1, self.stages + 1):
            x, net = net.blocks(x, stage, stage + 1)
            self.require(x.shape[1] * x.shape[2] > 1, "needs larger images: a 1x1 map has no variance")
            on_key, share_key, partner_key = jax.random.split(jax.random.fold_in(ctx.key, stage), 3)
            share = jax.random.beta(share_key, self.alpha, self.alpha, (len(x), 1, 1, 1))
            mixed = mix_styles(x, self.partners(partner_key, *batch.labels.shape), share)
            x = jnp.where(jax.random.bernoulli(on_key, self.probability), mixed, x)
        z, net = net.blocks(x, self.stages + 1)
        z, net = net.drop(z)
        return Loss(cross_entropy(net.classify(z), merge(batch.labels)), net)

    def partners(self, key: Array, examples: int, domains: int) -> Array:
        if not self.cross_domain:
            return jax.random.permutation(key, examples * domains)
        rows = jnp.arange(examples * domains).reshape(examples, domains)
        return jnp.roll(jax.random.permutation(key, rows, independent=True), -1, 1).ravel()

    def check(self, task: Task) -> None:
        super().check(task)
        checks.convolutional(self)
        most = (
            len(get_backbone(self.backbone).blocks) - 3
        )  # not after the stem, the last stage or the pooling
        self.require(self.stages <= most, f"can mix after at most {most} stages of {self.backbone}")
        self.require(len(task.sources) > 1 or not self.cross_domain, "needs two sources for cross_domain")


def mix_styles(maps: Array, partners: Array, share: Array) -> Array:
    x = maps.astype(jnp.float32)
    fixed = jax.lax.stop_gradient(x)
    mean = fixed.mean((1, 2), keepdims=True)
    deviation = jnp.sqrt(fixed.var((1, 2), ddof=1, keepdims=True) + 1e-6)
    new_mean, new_deviation = (share * own + (1 - share) * own[partners] for own in (mean, deviation))
    return ((x - mean) / deviation * new_deviation + new_mean).astype(maps.dtype)
