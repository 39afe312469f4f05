"""Mixup between domains (Zhang et al., 2018; Yan et al., 2020), as in DomainBed.

Each domain i is paired with the next, j, in a random ring, and each pair draws one λ ~ Beta(α, α):

    loss = mean over pairs of  λ · CE(f(x), y_i) + (1 − λ) · CE(f(x), y_j),   x = λ x_i + (1 − λ) x_j
"""

from typing import Any, ClassVar

import jax
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch
from dgjax.algorithms.core.losses import ring, risks
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.runtime.settings import Positive


class Mixup(Supervised):
    name = "mixup"
    needs_domains = True
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"alpha": LogUniform(-1, 1)}

    alpha: Positive = 0.2
    domain_statistics: bool = True  # see `Network.embed_each`

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        ring_key, share_key = jax.random.split(ctx.key)
        domains = batch.labels.shape[1]
        first, second = map(batch.domains, ring(ring_key, domains))
        share = jax.random.beta(share_key, self.alpha, self.alpha, (domains,))
        return self.mixed_loss(net, first, second, share)

    def mixed_loss(self, net: Network, first: Batch, second: Batch, share: Array) -> Loss:
        z, net = net.embed_each(
            first.replace(images=mix(first.images, second.images, share)), self.domain_statistics
        )
        logits = net.classify(z)
        losses = share * risks(logits, first.labels) + (1 - share) * risks(logits, second.labels)
        return Loss(losses.mean(), net)


def mix(first: Array, second: Array, share: Array) -> Array:
    """Blends two batches of images, with one share for each domain."""
    share = share[:, None, None, None]
    return share * first + (1 - share) * second
