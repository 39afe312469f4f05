"""MMD: "Domain Generalization with Adversarial Feature Learning" (Li et al., 2018).

    loss = mean_e R_e + γ · mean over pairs of domains of  mean K_ii + mean K_jj − 2 · mean K_ij

This is DomainBed's version, without the paper's autoencoder. K is a sum of seven Gaussian kernels, and
the means include the diagonals.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch
from dgjax.algorithms.core.losses import cross_entropy, mean_over_pairs
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.runtime.settings import NonNegative

BANDWIDTHS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)


class MMD(Supervised):
    name = "mmd"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"gamma": LogUniform(-1, 1)}

    gamma: NonNegative = 1.0
    domain_statistics: bool = True  # see `Network.embed_each`

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed_each(batch, self.domain_statistics)
        risk = cross_entropy(net.classify(z), batch.labels)
        penalty = mmd(z)
        return Loss(risk + self.gamma * penalty, net, {"risk": risk, "penalty": penalty})


def mmd(z: Array) -> Array:
    """The mean over pairs of domains, for features `[example, domain, feature]`."""

    @jax.checkpoint  # so that memory holds the differences from one domain at a time
    def mean_kernels(x: Array) -> Array:
        # Direct differences: the rounding in ‖x‖² + ‖y‖² − 2 x·y would be multiplied by 1000 on the diagonal.
        distances = jnp.sum((x[:, None, None] - z) ** 2, -1)
        return jnp.exp(-distances[..., None] * jnp.array(BANDWIDTHS)).sum(-1).mean((0, 1))

    kernels = jax.lax.map(mean_kernels, z.swapaxes(0, 1))
    return 2 * (jnp.diagonal(kernels).mean() - mean_over_pairs(kernels))
