"""RSC: "Self-Challenging Improves Cross-Domain Generalization" (Huang et al., 2020).

    loss = cross-entropy(c(m ⊙ z), y)

m drops the features in which the true class's logit has its largest gradient, for the examples whose
confidence that hurts most. This is DomainBed's version, on pooled features; the authors' masks the
last convolutional map. Needs no domain labels.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch
from dgjax.algorithms.core.losses import cross_entropy, example_losses
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import Uniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.runtime.settings import Fraction


class RSC(Supervised):
    name = "rsc"
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "feature_drop": Uniform(0, 0.5),
        "batch_drop": Uniform(0, 0.5),
    }

    feature_drop: Fraction = 1 / 3
    batch_drop: Fraction = 1 / 3

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)

        def confidence(features: Array) -> Array:
            return jnp.exp(-example_losses(net.classify(features), batch.labels))

        gradient = net.params["head"]["kernel"].T[batch.labels]
        keep = gradient < jnp.quantile(gradient, 1 - self.feature_drop, axis=-1, keepdims=True)
        harm = jax.lax.stop_gradient(confidence(z) - confidence(keep * z))
        spared = harm < jnp.quantile(harm, 1 - self.batch_drop)
        return Loss(cross_entropy(net.classify((keep | spared[..., None]) * z), batch.labels), net)
