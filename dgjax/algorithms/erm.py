"""ERM: empirical risk minimisation (Vapnik, "Statistical Learning Theory", 1998).

    loss = cross-entropy over all sources

The loss reads no domain labels, but each batch still takes equally many images from every source.
"""

from dgjax.algorithms.gradient import Loss, Moment
from dgjax.algorithms.interface import Batch
from dgjax.algorithms.losses import cross_entropy
from dgjax.algorithms.network import Network
from dgjax.algorithms.supervised import Supervised


class ERM(Supervised):
    name = "erm"

    def loss(self, net: Network, batch: Batch, now: Moment) -> Loss:
        logits, net = net.logits(batch)
        return Loss(cross_entropy(logits, batch.labels), net)
