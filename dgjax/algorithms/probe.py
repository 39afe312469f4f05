"""A linear probe: logistic regression on the features of a frozen backbone.

    loss = cross-entropy(head((z − mean) / scale), y)

The backbone runs once for each image, into a cache that all targets, seeds and settings share. One
scale for all features makes the rate and the decay suit any backbone. It is folded into the saved head.
Every source weighs the same, and with `balance` every class does. Needs no domain labels.

On a SigLIP or CLIP, z has length 1 if either of these is set. With `anchor`, the zero-shot logits are added
to the head's, so it starts as the zero-shot head and the decay holds it near that. With `blend`, the trained
head is averaged with the zero-shot one, as in WiSE-FT (Wortsman et al., 2022).
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks, optimizers
from dgjax.algorithms.core.gradient import (
    Augmentation,
    Gradient,
    Loss,
    StepContext,
    initial_backbone,
    pretrained,
)
from dgjax.algorithms.core.interface import Batch, Learner, Metrics, Parents, State, Task, Weights
from dgjax.algorithms.core.losses import example_losses
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.zero_shot import Prompted
from dgjax.model import Model, Spec, Tree, linear
from dgjax.runtime.settings import Count, NonNegative, Positive, Probability, WeightsSource


class Probe(Prompted, Gradient):
    name = "probe"
    title = "Linear probe"
    fine_tunes = False
    search: ClassVar[dict[str, Any]] = {"lr": LogUniform(-3.5, -2), "weight_decay": LogUniform(-3, 0)}

    backbone: str = "dinov2_small_concat"
    weights: WeightsSource = "default"
    balance: bool = True
    anchor: bool = False
    blend: Probability = 0.0  # the zero-shot head's share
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
        weights = 1 / peers if self.balance else None
        return Loss(jnp.average(example_losses(logits, labels), weights=weights), net)

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        """The mean and the variance are those of all the batches so far."""
        model = self.model(task, state.params, state.stats, ctx.parents)
        z = model.spec.head.reads(model.tower("encoder", merge(batch.inputs)))
        old = state.params["moments"]
        share = 1 / (ctx.step + 1)
        mean = old["mean"] + share * (z.mean(0) - old["mean"])
        variance = old["variance"] + share * (jnp.mean((z - mean) * (z - old["mean"])) - old["variance"])
        params = state.params | {"moments": {"mean": mean, "variance": variance}}
        return super().update(task, state._replace(params=params), batch, ctx, lr)

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        encoder = parents.get("weights") or Weights(params["encoder"], stats["encoder"])
        moments = params["moments"]
        head = linear.uncentred(params["head"], moments["mean"], jnp.sqrt(moments["variance"] + 1e-12))
        if self.anchor:
            head["kernel"] += parents["text"].params["kernel"]
        arrays = {"encoder": encoder.params, "head": head}
        return Model(self.spec(task), arrays, {"encoder": encoder.stats})

    def learner(self, task: Task) -> Learner:
        learner = super().learner(task)

        def blended(state: State, parents: Parents) -> Model:
            model = learner.readout(state, parents)
            head = jax.tree.map(lambda array: (1 - self.blend) * array, model.params["head"])
            head["kernel"] += self.blend * parents["text"].params["kernel"]
            return Model(model.spec, model.params | {"head": head}, model.stats)

        return learner._replace(readout=blended) if self.blend else learner

    @property
    def reads_text(self) -> bool:
        return self.anchor or self.blend > 0

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        """Pretrained weights stay with the parent, so that steps and checkpoints handle the head alone."""
        width = self.spec(task).width
        classes = len(task.classes)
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
        text = {"text": self.captions(task, self.backbone, self.weights)} if self.reads_text else {}
        return {**pretrained("weights", self.backbone, self.weights), **text}

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(task.spec(self.backbone), cosine=self.reads_text)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.image_size(self, task, self.backbone)
        unprompted = (self.prompt, self.descriptions) == (Prompted.prompt, ())
        self.require(
            self.reads_text or unprompted, "reads its prompt and descriptions only with anchor or blend"
        )
