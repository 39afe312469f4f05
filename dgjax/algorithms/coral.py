"""CORAL: "Deep CORAL: Correlation Alignment for Deep Domain Adaptation" (Sun and Saenko, 2016).

    loss = mean_e R_e + γ · mean over pairs of domains of  ‖μ_i − μ_j‖²/d + ‖Σ_i − Σ_j‖²/d²

This is DomainBed's version: unlike the paper's, it also aligns the means and has no factor of ¼.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.runtime.settings import NonNegative


class CORAL(Supervised):
    name = "coral"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"gamma": LogUniform(-1, 1)}

    gamma: NonNegative = 1.0
    domain_statistics: bool = True  # see `Network.embed_each`

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed_each(batch, self.domain_statistics)
        risk = cross_entropy(net.classify(z), batch.labels)
        penalty = coral(z)
        return Loss(risk + self.gamma * penalty, net, {"risk": risk, "penalty": penalty})

    def check(self, task: Task) -> None:
        super().check(task)
        checks.two_examples(self, "a covariance")


def coral(z: Array) -> Array:
    """The mean over pairs of domains, for features `[example, domain, feature]`.

    Over all pairs, the mean of (a_i − a_j)² is twice the unbiased variance of a, which takes no pairs.
    """
    means = z.mean(0)
    centred = z - means
    covariances = jnp.einsum("edi,edj->dij", centred, centred, precision="highest") / (len(z) - 1)
    return 2 * (means.var(0, ddof=1).mean() + covariances.var(0, ddof=1).mean())
