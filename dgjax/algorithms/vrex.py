"""V-REx: "Out-of-Distribution Generalization via Risk Extrapolation" (Krueger et al., 2021), as in DomainBed.

    loss = mean_e R_e + λ · var_e R_e

The variance divides by the number of domains. λ is 1 until `anneal_steps`.
"""

from typing import Any, ClassVar

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch
from dgjax.algorithms.core.losses import risks
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Annealed, Supervised
from dgjax.runtime.settings import NonNegative


class VREx(Annealed):
    name = "vrex"
    title = "V-REx"
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "penalty_weight": LogUniform(-1, 5),
        "anneal_steps": LogUniform(-3.7, 0),  # a share of the run: from one of DomainBed's steps to all
    }

    penalty_weight: NonNegative = 10.0

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = net.logits(batch)
        r = risks(logits, batch.labels)
        return Loss(r.mean() + self.weight(ctx) * r.var(), net, {"risk": r.mean(), "penalty": r.var()})
