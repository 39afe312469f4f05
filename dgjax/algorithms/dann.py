"""DANN: "Domain-Adversarial Training of Neural Networks" (Ganin et al., 2016).

A discriminator D guesses the domain from the features, with J = domain loss + ρ · gradient penalty.
Each step updates one side, with an optimiser of its own:

    D minimises J;   the encoder and head minimise cross-entropy − λ · J

This is DomainBed's alternating version with its later, working gradient penalty. There is no
gradient-reversal layer. `lr` and `weight_decay` are the encoder's and head's.
"""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Metrics, State, Task
from dgjax.algorithms.core.losses import cross_entropy, domain_labels, example_losses
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform, OneOf
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, Fraction, NonNegative, Positive


class DANN(Supervised):
    name = "dann"
    passes = 2 / 3  # the discriminator's steps only run the encoder forward
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "adversary_weight": LogUniform(-2, 2),
        "discriminator_steps": LogUniform(0, 3, base=2, whole=True),
        "discriminator_lr": LogUniform(-5, -3.5),
        "discriminator_weight_decay": LogUniform(-6, -2),
        "gradient_penalty": LogUniform(-2, 1),
        "beta1": OneOf((0.0, 0.5)),
        "mlp_width": LogUniform(6, 10, base=2, whole=True),
        "mlp_depth": OneOf((3, 4, 5)),
        "mlp_dropout": OneOf((0.0, 0.1, 0.5)),
    }

    adversary_weight: NonNegative = 1.0  # λ
    gradient_penalty: NonNegative = 0.0  # ρ
    discriminator_steps: Count = 1  # for each step of the encoder
    discriminator_lr: Positive = 5e-5
    discriminator_weight_decay: NonNegative = 0.0
    beta1: Fraction = 0.5
    mlp_width: Count = 256
    mlp_depth: Count = 3
    mlp_dropout: Fraction = 0.0

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        risk = cross_entropy(net.classify(z), batch.labels)
        j = self.confusion(net.params["adversary"], z, batch.labels, ctx.key)
        return Loss(risk - self.adversary_weight * j, net, {"risk": risk, "discriminator": j})

    def discriminator_loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        loss = self.loss(net, batch, ctx)
        assert loss.metrics is not None
        return loss._replace(value=loss.metrics["discriminator"])

    def confusion(self, adversary: Tree, z: Array, labels: Array, key: Array) -> Array:
        """J."""
        domains = domain_labels(labels)

        def losses(v: Array) -> Array:
            return example_losses(heads.mlp(adversary["mlp"], v, key, self.mlp_dropout), domains)

        v, weights = self.conditioned(adversary, z, labels)
        slopes = jax.grad(lambda v: losses(v).sum())(v)
        return (weights * losses(v)).sum() + self.gradient_penalty * (slopes**2).sum(-1).mean()

    def conditioned(self, adversary: Tree, z: Array, labels: Array) -> tuple[Array, Array]:
        """What the discriminator reads, and the weight of each example in its loss."""
        return z, jnp.full(labels.shape, 1 / labels.size)

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        take_turn = functools.partial(self.descend, task, state, batch, ctx)
        # The idle optimiser must not run: even zero gradients would move its weights.
        return jax.lax.cond(
            (ctx.step + 1) % (self.discriminator_steps + 1) == self.discriminator_steps,
            lambda: take_turn(lr, self.loss, "classifier"),
            lambda: take_turn(lr * self.discriminator_lr / self.lr, self.discriminator_loss, "adversary"),
        )

    def optimizers(self) -> dict[str, optax.GradientTransformation]:
        def side(decay: float, frozen: optimizers.Frozen) -> optax.GradientTransformation:
            plain = optimizers.direction(self.optimizer, decay, self.beta1, 0.9)
            return optimizers.scale_each(optimizers.freeze(plain, frozen), self.rate)

        return {
            "classifier": side(self.weight_decay, lambda path: path[0] == "adversary" or self.frozen(path)),
            "adversary": side(self.discriminator_weight_decay, lambda path: path[0] != "adversary"),
        }

    def extra_params(self, key: Array, task: Task) -> Tree:
        widths = [self.spec(task).width, *[self.mlp_width] * (self.mlp_depth - 1), len(task.sources)]
        return {"adversary": {"mlp": heads.init_mlp(key, widths)}}
