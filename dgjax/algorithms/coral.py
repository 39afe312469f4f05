"""CORAL: "Deep CORAL: Correlation Alignment for Deep Domain Adaptation" (Sun and Saenko, 2016).

    loss = mean_e R_e + γ · mean over pairs of domains of  ‖μ_i − μ_j‖²/d + ‖Σ_i − Σ_j‖²/d²

This is DomainBed's version: unlike the paper's, it also aligns the means and has no factor of ¼.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import cross_entropy, mean_over_pairs
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import DomainPasses, Supervised
from dgjax.runtime.settings import NonNegative


class CORAL(DomainPasses):
    name = "coral"
    search: ClassVar[dict[str, Any]] = Supervised.search | {"gamma": LogUniform(-1, 1)}

    gamma: NonNegative = 1.0

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = self.embed(net, batch)
        risk = cross_entropy(net.classify(z), batch.labels)
        penalty = mean_over_pairs(coral, z)
        return Loss(risk + self.gamma * penalty, net, {"risk": risk, "penalty": penalty})

    def check(self, task: Task) -> None:
        super().check(task)
        self.check_pairs("a covariance")


def coral(x: Array, y: Array) -> Array:
    return jnp.mean((x.mean(0) - y.mean(0)) ** 2) + jnp.mean((_covariance(x) - _covariance(y)) ** 2)


def _covariance(x: Array) -> Array:
    centred = x - x.mean(0)
    return jnp.matmul(centred.T, centred, precision="highest") / (len(x) - 1)
