"""ERM: empirical risk minimisation (Vapnik, "Statistical Learning Theory", 1998).

    loss = cross-entropy over all sources

The loss reads no domain labels, but each batch still takes equally many images from every source.
"""

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.supervised import Supervised


class ERM(Supervised):
    name = "erm"

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = net.logits(batch)
        return Loss(cross_entropy(logits, batch.labels), net)
