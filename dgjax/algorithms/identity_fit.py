"""A warm start for LRDG's U-Net, which the paper does not have.

    loss = mean (M(x) − x)²

A random U-Net hands a pretrained classifier noise. The paper's 180,000 steps recover from that, and a few
hundred do not. The classifier in this stage's model is random and never trains.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, Plan, Task, Weights
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Spec, normalise
from dgjax.nets.unet import UNet
from dgjax.runtime.settings import Count, Positive, WeightsSource


class IdentityFit(Supervised):
    name = "identity_fit"
    needs_domains = True
    passes = 0
    stands_alone = False
    reads_pixels = True

    width: Count = 64
    depth: Count = 4
    weights: WeightsSource = "none"
    lr: Positive = 2e-2
    schedule: optimizers.Schedule = "cosine"
    domain_statistics: bool = True  # see `Network.embed_each`

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        x = normalise(self.backbone, batch.images)
        mapped, net = net.map(x, self.domain_statistics)
        return Loss(jnp.mean((mapped.astype(jnp.float32) - x) ** 2), net)

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(super().spec(task), mapper=UNet(self.width, self.depth))

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        params, stats = super().initial(key, task, parents)
        mapper = UNet(self.width, self.depth).init(jax.random.fold_in(key, 9))
        return Weights(params | {"mapper": mapper[0]}, stats | {"mapper": mapper[1]})

    def frozen(self, path: tuple[str, ...]) -> bool:
        return path[0] != "mapper"

    def plan(self, task: Task) -> Plan:
        return dataclasses.replace(super().plan(task), validate_at=(), score=None)
