"""Fishr: "Invariant Gradient Variances for Out-of-Distribution Generalization" (Ramé et al., 2022).

    loss = cross-entropy + λ · mean over domains and coordinates of (v_e − mean_e v_e)²

v_e is a moving average of the variance, over domain e's examples, of each example's gradient in the
head's weights. As in DomainBed, the average is divided by the constant 1 − ema, and λ is 0 until
`anneal_steps`.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task, Weights
from dgjax.algorithms.core.losses import cross_entropy, logit_gradients
from dgjax.algorithms.core.milestones import Milestone
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform, Uniform
from dgjax.algorithms.core.supervised import Annealed, Supervised
from dgjax.runtime.settings import Fraction, NonNegative


class Fishr(Annealed):
    name = "fishr"
    early_weight = 0.0
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "penalty_weight": LogUniform(1, 4),
        "anneal_steps": Uniform(0, 1),  # a share of the run
        "ema": Uniform(0.9, 0.99),
    }

    penalty_weight: NonNegative = 1000.0
    anneal_steps: Milestone = 0.3
    ema: Fraction = 0.95

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        logits = net.classify(z)
        if self.head_bias:
            z = jnp.concatenate([z, jnp.ones_like(z[..., :1])], -1)  # the bias is a weight on a constant
        variances = gradient_variances(logit_gradients(logits, batch.labels), z)
        average = self.ema * ctx.memory + (1 - self.ema) * variances
        penalty = (average / (1 - self.ema)).var(0).mean()
        risk = cross_entropy(logits, batch.labels)
        return Loss(risk + self.weight(ctx) * penalty, net, {"risk": risk, "penalty": penalty}, average)

    def initial_memory(self, task: Task, start: Weights) -> Array:
        return jnp.zeros((len(task.sources), self.spec(task).width + self.head_bias, len(task.classes)))

    def check(self, task: Task) -> None:
        super().check(task)
        checks.two_examples(self, "a variance of gradients")


def gradient_variances(delta: Array, z: Array) -> Array:
    """The variance over examples of z δᵀ, `[domain, feature, class]`, without forming each example's."""

    def mean_outer(a: Array, b: Array) -> Array:
        return jnp.einsum("bek,bec->ekc", a, b, precision="highest") / len(a)

    return mean_outer(z**2, delta**2) - mean_outer(z, delta) ** 2
