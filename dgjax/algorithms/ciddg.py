"""CIDDG: "Deep Domain Generalization via Conditional Invariant Adversarial Networks" (Li et al., 2018).

Each class has a discriminator D_y that guesses the domain of that class's images. One more, D, reads all
images, weighted as if every domain had its classes in equal shares:

    the discriminators minimise J = D_y's loss + D's loss;   the encoder minimises cross-entropy − λ · J

Both losses give each class of each source the same weight, by the batch's counts. The paper adds those
terms up; here they are averaged, so that λ does not depend on the number of classes. λ rises as in DANN's
paper. `cdann` is DomainBed's version, with one discriminator.

This rests on a reader's notes of the paper's equations. The discriminators' shape and the defaults are ours.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import (
    class_totals,
    cross_entropy,
    domain_labels,
    example_losses,
    mean_of_means,
    ramp,
    scale_gradient,
)
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, NonNegative


class CIDDG(Supervised):
    name = "ciddg"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"adversary_weight": LogUniform(-2, 0)}

    adversary_weight: NonNegative = 0.1  # λ at the last step
    hidden: tuple[Count, ...] = (256, 256)

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        logits = net.classify(z)
        labels = batch.labels

        def balanced(guesses: Array) -> Array:
            sums, counts = class_totals(
                example_losses(guesses, domain_labels(labels)), labels, logits.shape[-1]
            )
            return mean_of_means(sums, counts).mean()

        opposed = scale_gradient(z, -self.adversary_weight * ramp(ctx.step / self.steps))
        by_class = jax.vmap(heads.mlp, (0, None), 2)(net.params["class_discriminators"], opposed)
        terms = {
            "risk": cross_entropy(logits, labels),
            "conditional": balanced(jnp.take_along_axis(by_class, labels[:, :, None, None], 2)[:, :, 0]),
            "normalised": balanced(heads.mlp(net.params["discriminator"], opposed)),
        }
        return Loss(optax.tree.sum(terms), net, terms)

    def extra_params(self, key: Array, task: Task) -> Tree:
        keys = jax.random.split(key)
        widths = self.spec(task).width, *self.hidden, len(task.sources)
        return {
            "class_discriminators": heads.init_mlps(keys[0], len(task.classes), widths),
            "discriminator": heads.init_mlp(keys[1], widths),
        }
