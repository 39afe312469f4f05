"""A linear probe: logistic regression on the features of a frozen backbone.

    loss = cross-entropy(head((z − mean) / scale), y)

The backbone runs once for each image, into a cache that all targets, seeds and settings share. One
scale for all features makes the rate and the decay suit any backbone. It is folded into the saved head.
Every source weighs the same, and with `balance` every class does. Needs no domain labels.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import (
    Augmentation,
    Gradient,
    Loss,
    StepContext,
    initial_backbone,
    pretrained,
)
from dgjax.algorithms.core.interface import Batch, Metrics, Parents, State, Task, Weights
from dgjax.algorithms.core.losses import example_losses
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.model import Model, Spec, Tree
from dgjax.runtime.settings import Count, NonNegative, Positive, WeightsSource


class Probe(Gradient):
    name = "probe"
    fine_tunes = False
    search: ClassVar[dict[str, Any]] = {"lr": LogUniform(-3.5, -2), "weight_decay": LogUniform(-3, 0)}

    backbone: str = "dinov2_small_concat"
    weights: WeightsSource = "default"
    balance: bool = True
    steps: Count = 1000
    batch_size: Count = 64
    lr: Positive = 3e-3
    weight_decay: NonNegative = 0.1
    schedule: optimizers.Schedule = "cosine"
    augmentation: Augmentation = "none"
    eval_every: Count = 100

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        inputs, labels = merge(batch)
        logits = net.model(inputs).logits
        peers = jnp.bincount(labels, length=logits.shape[-1])[labels]
        return Loss(jnp.average(example_losses(logits, labels), weights=1 / peers**self.balance), net)

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        """The mean and the variance are those of all the batches so far."""
        z = self.model(task, state.params, state.stats, ctx.parents).tower("encoder", merge(batch.inputs))
        old, share = state.params["moments"], 1 / (ctx.step + 1)
        mean = old["mean"] + share * (z.mean(0) - old["mean"])
        variance = old["variance"] + share * (jnp.mean((z - mean) * (z - old["mean"])) - old["variance"])
        params = state.params | {"moments": {"mean": mean, "variance": variance}}
        return super().update(task, state._replace(params=params), batch, ctx, lr)

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        encoder = parents.get("weights") or Weights(params["encoder"], stats["encoder"])
        kernel = params["head"]["kernel"] * jax.lax.rsqrt(params["moments"]["variance"] + 1e-12)
        bias = params["head"]["bias"] - jnp.matmul(params["moments"]["mean"], kernel, precision="highest")
        arrays = {"encoder": encoder.params, "head": {"kernel": kernel, "bias": bias}}
        return Model(self.spec(task), arrays, {"encoder": encoder.stats})

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        """Pretrained weights stay with the parent, so that steps and checkpoints handle the head alone."""
        width, classes = self.spec(task).width, len(task.classes)
        params = {
            "head": {"kernel": jnp.zeros((width, classes)), "bias": jnp.zeros(classes)},
            "moments": {"mean": jnp.zeros(width), "variance": jnp.ones(())},
        }
        if "weights" in parents:
            return Weights(params, {})
        encoder = initial_backbone(key, self.backbone, task, None)
        return Weights(params | {"encoder": encoder.params}, {"encoder": encoder.stats})

    def frozen(self, path: tuple[str, ...]) -> bool:
        return path[0] != "head"

    def parents(self, task: Task) -> Mapping[str, Any]:
        return pretrained("weights", self.backbone, self.weights)

    def spec(self, task: Task) -> Spec:
        return task.spec(self.backbone)

    def constant_blocks(self, task: Task) -> Mapping[str, int]:
        return self.spec(task).depths

    def check(self, task: Task) -> None:
        self.check_backbone(task, self.backbone)
