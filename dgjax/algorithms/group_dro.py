"""GroupDRO: "Distributionally Robust Neural Networks for Group Shifts" (Sagawa et al., 2020).

    q_e ← q_e · exp(η · R_e), normalised;   loss = Σ_e q_e R_e

The groups are the source domains, and the new q is a constant in the loss, as in DomainBed.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task, Weights
from dgjax.algorithms.core.losses import risks
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.runtime.settings import NonNegative


class GroupDRO(Supervised):
    name = "group_dro"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"eta": LogUniform(-3, -1)}

    eta: NonNegative = 0.01
    domain_statistics: bool = True  # see `Network.embed_each`

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed_each(batch, self.domain_statistics)
        r = risks(net.classify(z), batch.labels)
        log_q = jax.nn.log_softmax(ctx.memory + self.eta * jax.lax.stop_gradient(r))
        return Loss((jnp.exp(log_q) * r).sum(), net, {"largest_weight": jnp.exp(log_q.max())}, log_q)

    def initial_memory(self, task: Task, start: Weights) -> Array:
        return jnp.zeros(len(task.sources))
