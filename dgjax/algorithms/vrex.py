"""V-REx: "Out-of-Distribution Generalization via Risk Extrapolation" (Krueger et al., 2021), as in DomainBed.

    loss = mean_e R_e + λ · var_e R_e

The variance divides by the number of domains. λ is 1 until `anneal_steps`.
"""

from typing import Any, ClassVar

from dgjax.algorithms.gradient import Loss, Moment
from dgjax.algorithms.interface import Batch
from dgjax.algorithms.losses import risks
from dgjax.algorithms.network import Network
from dgjax.algorithms.search import LogUniform
from dgjax.algorithms.supervised import Annealed, Supervised
from dgjax.settings import NonNegative


class VREx(Annealed):
    name = "vrex"
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "penalty_weight": LogUniform(-1, 5),
        "anneal_steps": LogUniform(0, 4, whole=True),
    }

    penalty_weight: NonNegative = 10.0

    def loss(self, net: Network, batch: Batch, now: Moment) -> Loss:
        logits, net = net.logits(batch)
        r = risks(logits, batch.labels)
        return Loss(r.mean() + self.weight(now) * r.var(), net, {"risk": r.mean(), "penalty": r.var()})
