"""DISPEL: "Domain Generalization via Domain-Specific Liberating" (Chang et al., arXiv 2307.07181).

A finished model is frozen and split into an encoder g and a predictor c. A generator G reads the
image through a backbone of its own and gives each feature a probability p of being dropped:

    m ~ Gumbel-sigmoid(1 − p, τ)                       Eqs. 1 and 2, in nets/gumbel.py
    loss = cross-entropy(c(m ⊙ g(x)), c(g(x)))         Eq. 3

It needs neither domain nor class labels. Note that m = 1 minimises the loss with a soft target, so
any gain comes from how G generalises or from stopping early. Results show the mean mask and the
share of predictions changed for this reason.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import optax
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
from dgjax.algorithms.core.interface import Algorithm, Batch, Parents, Task, Weights, spec_of
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.erm import ERM
from dgjax.model import Mask, Model, Spec, Tree
from dgjax.nets import gumbel, heads
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, NonNegative, Positive, WeightsSource


class DISPEL(Gradient):
    name = "dispel"
    search: ClassVar[dict[str, Any]] = {"lr": LogUniform(-4.5, -2)}  # around the paper's rates

    base: Algorithm | Model = ERM()
    generator: str = "resnet50"
    generator_weights: WeightsSource = "default"
    freeze_generator: bool = False  # train only G's last layer, on cached features
    tau: Positive = 0.1
    target: Literal["soft", "hard"] = "soft"  # the softmax of c(z), or its argmax
    inference: gumbel.Inference = "expected"
    samples: Count = 1  # how many masks the "sampled" rule averages

    # The paper gives the batch and the rate. The rest is DeepDG's, which it was built on.
    steps: Count = 12000
    batch_size: Count = 64  # in all, from the pooled sources
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 5e-4
    schedule: optimizers.Schedule = "steps"
    augmentation: Augmentation = "none"
    batch_norm: Literal["frozen", "train"] = "train"

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        base, inputs = ctx.parents["base"], merge(batch.inputs)
        outputs = base(inputs)
        generator, layer = _parts(net.model.spec)
        features, net = net.embed(batch, generator)
        a = heads.dense(net.params[layer], merge(features))
        mask = gumbel.sample(ctx.key, a, self.tau)
        logits = base.classify(mask * outputs.features * outputs.mask, inputs)

        prediction = outputs.logits.argmax(-1)
        soft = jax.nn.softmax(outputs.logits)
        target = soft if self.target == "soft" else jax.nn.one_hot(prediction, soft.shape[-1])
        metrics = {"mean_mask": mask.mean(), "changed": (logits.argmax(-1) != prediction).mean()}
        return Loss(optax.softmax_cross_entropy(logits, target).mean(), net, metrics)

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        backbone_key, layer_key = jax.random.split(key)
        generator, layer = _parts(self.spec(task))
        backbone = initial_backbone(backbone_key, self.generator, task, parents.get("generator"))
        widths = get_backbone(self.generator).width(task.image_size), self.spec(task).width
        params = {generator: backbone.params, layer: heads.init_dense(layer_key, *widths)}
        return Weights(params, {generator: backbone.stats})

    def frozen(self, path: tuple[str, ...]) -> bool:
        return self.freeze_generator and path[0].startswith("generator")

    def network(self, model: Model, key: Array) -> Network:
        blocks = len(get_backbone(self.generator).blocks) if self.freeze_generator else 0
        return dataclasses.replace(super().network(model, key), frozen_blocks=blocks)

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        return Model(self.spec(task), parents["base"].params | params, parents["base"].stats | stats)

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {"base": self.base, **pretrained("generator", self.generator, self.generator_weights)}

    def spec(self, task: Task) -> Spec:
        base = spec_of(self.base, task)
        mask = Mask(self.generator, self.inference, self.tau, self.samples)
        return dataclasses.replace(base, masks=(*base.masks, mask))

    def constant_blocks(self, task: Task) -> Mapping[str, int]:
        return (self.spec(task) if self.freeze_generator else spec_of(self.base, task)).depths

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        return task.pooled

    def check(self, task: Task) -> None:
        self.check_backbone(task, self.generator)


def _parts(spec: Spec) -> tuple[str, str]:
    """Where the model keeps this mask's backbone and its last layer."""
    return f"generator{len(spec.masks) - 1}", f"mask{len(spec.masks) - 1}"
