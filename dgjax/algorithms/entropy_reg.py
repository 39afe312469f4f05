"""ER: "Domain Generalization via Entropy Regularization" (Zhao et al., 2020), as in the authors' code.

Beside the head there is a domain discriminator D, and each source s has two small classifiers, T_s and T′_s,
which learn from that source alone. The encoder minimises

    cross-entropy − α₁ · D's loss − α₂ · T′_s's loss on s + α₃ · T_s's loss on the other sources

The small classifiers' losses weigh each class alike. Here all parts share one pass, where the authors step
T_s first, and both hidden layers have dropout. D weighs the sources alike, since batches hold as many of
each. A linear warm-up stands for their first ten epochs at a hundredth of the loss.
"""

from typing import Any, ClassVar

import jax
import optax
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import (
    class_totals,
    cross_entropy,
    domain_labels,
    example_losses,
    mean_of_means,
    scale_gradient,
)
from dgjax.algorithms.core.milestones import Milestone
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, Fraction, NonNegative, Positive, Whole


class EntropyReg(Supervised):
    name = "entropy_reg"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "adversary_weight": LogUniform(-2, 0),
        "entropy_weight": LogUniform(-3, -1),
        "transfer_weight": LogUniform(-2, -0.5),
    }

    adversary_weight: NonNegative = 0.1  # α₁
    entropy_weight: NonNegative = 0.001  # α₂
    transfer_weight: NonNegative = 0.05  # α₃
    classifier_rate: Positive = 0.1  # the small classifiers' learning rate, as a multiple of lr
    hidden: tuple[Count, ...] = (1024, 256)
    mlp_dropout: Fraction = 0.5
    steps: Whole = 5500
    batch_size: Count = 64
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 5e-4
    schedule: optimizers.Schedule = "steps"
    warmup_steps: Milestone = 0.1

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        params = net.params
        labels = batch.labels
        keys = jax.random.split(ctx.key, 4)

        def on_own(mlps: Tree, z: Array, key: Array) -> Array:
            run = jax.vmap(lambda mlp, z, key: heads.mlp(mlp, z, key, self.mlp_dropout), (0, 1, 0), 1)
            logits = run(mlps, z, jax.random.split(key, z.shape[1]))
            return mean_of_means(*_totals(logits, labels)).mean()

        def on_others(mlp: Tree, source: Array) -> Array:
            passed = scale_gradient(z, self.transfer_weight)
            key = jax.random.fold_in(keys[3], source)
            sums, counts = _totals(heads.mlp(mlp, passed, key, self.mlp_dropout), labels)
            others = 1 - jax.nn.one_hot(source, len(sums))
            return mean_of_means(others @ sums, others @ counts)

        opposed = scale_gradient(z, -self.adversary_weight)
        guesses = heads.mlp(params["discriminator"], opposed, keys[0], self.mlp_dropout)
        fixed = jax.lax.stop_gradient(params["teachers"])
        sources = domain_labels(labels)
        terms = {
            "risk": cross_entropy(net.classify(z), labels),
            "discriminator": cross_entropy(guesses, sources),
            "entropy": on_own(params["adversaries"], scale_gradient(z, -self.entropy_weight), keys[1]),
            "teachers": on_own(params["teachers"], jax.lax.stop_gradient(z), keys[2]),
            "transfer": jax.vmap(on_others)(fixed, sources[0]).mean(),
        }
        return Loss(optax.tree.sum(terms), net, terms)

    def extra_params(self, key: Array, task: Task) -> Tree:
        """T_s are the teachers, and T′_s the adversaries."""
        keys = jax.random.split(key, 3)
        sources = len(task.sources)
        widths = self.spec(task).width, *self.hidden
        return {
            "discriminator": heads.init_mlp(keys[0], (*widths, sources)),
            "teachers": heads.init_mlps(keys[1], sources, (*widths, len(task.classes))),
            "adversaries": heads.init_mlps(keys[2], sources, (*widths, len(task.classes))),
        }

    def rate(self, path: tuple[str, ...]) -> float:
        return self.classifier_rate if path[0] in ("teachers", "adversaries") else super().rate(path)


def _totals(logits: Array, labels: Array) -> tuple[Array, Array]:
    return class_totals(example_losses(logits, labels), labels, logits.shape[-1])
