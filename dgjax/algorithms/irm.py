"""IRM: "Invariant Risk Minimization" (Arjovsky et al., 2019), the IRMv1 penalty as DomainBed has it.

    loss = mean_e R_e + λ · mean_e (∂R_e(w · logits)/∂w at w = 1)²

The square is the product of the derivatives on the two halves of a batch. That is unbiased, and can be
negative. λ is 1 until `anneal_steps`.
"""

from typing import Any, ClassVar

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import cross_entropy, logit_gradients
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Annealed, Supervised
from dgjax.runtime.settings import NonNegative


class IRM(Annealed):
    name = "irm"
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "penalty_weight": LogUniform(-1, 5),
        "anneal_steps": LogUniform(-3.7, 0),  # a share of the run: from one of DomainBed's steps to all
    }

    penalty_weight: NonNegative = 100.0

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = net.logits(batch)
        slopes = (logit_gradients(logits, batch.labels) * logits).sum(-1)
        penalty = (slopes[::2].mean(0) * slopes[1::2].mean(0)).mean()
        risk = cross_entropy(logits, batch.labels)
        return Loss(risk + self.weight(ctx) * penalty, net, {"risk": risk, "penalty": penalty})

    def check(self, task: Task) -> None:
        super().check(task)
        checks.two_examples(self, "the two halves of its penalty")
