"""mDSDI: "Exploiting Domain-Specific Features to Enhance Domain Generalization" (Bui et al., 2021).

The head reads two encoders: z_I should hide the domain, and z_S should show it. Each step makes two updates:

    1. all parts, on  cross-entropy + D's loss on z_I, reversed + a linear layer's domain loss on z_S
                      + mean (z_I,a · z_S,b)², over images and pairs of centred features
    2. z_S's encoder and the head, by first-order MLDG with each source held out from all the others

This follows a fork of the authors' code. There the third term squares each image's product and not their
mean, so it shrinks both encoders' variance as well as their covariance. It selects by validation loss, and
here z_I is computed once for all of the second update.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core import checks, optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext, direction, network_of
from dgjax.algorithms.core.interface import Batch, Metrics, Parents, State, Task
from dgjax.algorithms.core.losses import cross_entropy, domain_labels, ramp, scale_gradient
from dgjax.algorithms.core.network import Network, copy_name, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.mldg import MetaLearning
from dgjax.model import Model, Spec, Tree
from dgjax.nets import heads
from dgjax.runtime.settings import NonNegative, Whole

SPECIFIC = copy_name(0)


class MDSDI(MetaLearning):
    name = "mdsdi"
    title = "mDSDI"
    passes = 5.3
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = MetaLearning.search | {
        "adversary_weight": LogUniform(-2, 0),
        "penalty_weight": LogUniform(-2, 0),
    }

    adversary_weight: NonNegative = 1.0  # of the reversed gradient at the last step
    domain_weight: NonNegative = 1.0
    penalty_weight: NonNegative = 1.0
    steps: Whole = 5000

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        invariant, net = net.embed(batch)
        specific, net = net.embed(batch, SPECIFIC)
        opposed = scale_gradient(invariant, -self.adversary_weight * ramp(ctx.step / self.steps))
        domains = domain_labels(batch.labels)
        terms = {
            "risk": cross_entropy(net.classify(jnp.concatenate([invariant, specific], -1)), batch.labels),
            "discriminator": cross_entropy(heads.mlp(net.params["discriminator"], opposed), domains),
            "domain": cross_entropy(heads.dense(net.params["domain_head"], specific), domains),
            "penalty": entanglement(merge(invariant), merge(specific)),
        }
        weighted = self.domain_weight * terms["domain"] + self.penalty_weight * terms["penalty"]
        return Loss(terms["risk"] + terms["discriminator"] + weighted, net, terms)

    def meta_loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        specific, net = net.embed(batch, SPECIFIC)
        logits = net.classify(jnp.concatenate([batch.inputs["invariant"], specific], -1))
        return Loss(cross_entropy(logits, batch.labels), net)

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        first, second, embed_key = jax.random.split(ctx.key, 3)
        state, metrics = self.descend(task, state, batch, ctx._replace(key=first), lr, optimizer="all")
        net = network_of(self, self.model(task, state.params, state.stats, ctx.parents), embed_key)
        batch = batch._replace(inputs=batch.inputs | {"invariant": net.embed(batch)[0]})
        held = jnp.arange(len(task.sources))[:, None]
        episodes = (held + held.T[:, 1:]) % len(held), held
        state, meta = self.meta_step(
            task, state, batch, ctx._replace(key=second), lr, episodes, self.meta_loss, "meta"
        )
        return state, metrics | {"meta": meta}

    def optimizers(self) -> dict[str, optax.GradientTransformation]:
        meta = optimizers.freeze(direction(self), lambda path: path[0] not in (SPECIFIC, "head"))
        return {"all": direction(self), "meta": meta}

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(super().spec(task), members=2)

    def read_out(self, task: Task, state: State, parents: Parents) -> Model:
        def stacked(tree: Tree) -> Tree:
            return {"encoder": jax.tree.map(lambda *pair: jnp.stack(pair), tree["encoder"], tree[SPECIFIC])}

        return Model(
            self.spec(task), stacked(state.params) | {"head": state.params["head"]}, stacked(state.stats)
        )

    def encoder_copies(self, task: Task) -> int:
        return 1

    def extra_params(self, key: Array, task: Task) -> Tree:
        keys = jax.random.split(key)
        width = self.spec(task).width // 2
        return {
            "discriminator": heads.init_mlp(keys[0], (width, width, width, len(task.sources))),
            "domain_head": heads.init_dense(keys[1], width, len(task.sources)),
        }

    def check(self, task: Task) -> None:
        super().check(task)
        checks.no_probe(self)


def entanglement(a: Array, b: Array) -> Array:
    """The mean square of each row's outer product, which factors."""
    return jnp.mean(((a - a.mean(0)) ** 2).mean(1) * ((b - b.mean(0)) ** 2).mean(1))
