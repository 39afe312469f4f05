"""DISPEL: "Domain Generalization via Domain-Specific Liberating" (Chang et al., arXiv 2307.07181).

A finished model is frozen and split into an encoder g and a predictor c. A generator G reads the
image through a backbone of its own and gives each feature a probability p of being dropped:

    m ~ Gumbel-sigmoid(1 − p, τ)                       Eqs. 1 and 2, in nets/gumbel.py
    loss = cross-entropy(c(m ⊙ g(x)), c(g(x)))         Eq. 3

It needs neither domain nor class labels. A mask of ones minimises that loss and changes nothing. The paper
relies on τ to avoid it (section 3.2), and a plain last layer finds it all the same. So here G's features are
centred and its last layer has no bias: each logit of p then has a mean of 0 over the images, and no feature
can be kept for all of them. The centring is folded into the saved layer.

Our other addition comes after training: source validation chooses how much of the mask to apply.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core import checks, optimizers
from dgjax.algorithms.core.fine_tuning import FineTuned
from dgjax.algorithms.core.gradient import (
    Augmentation,
    Gradient,
    Loss,
    StepContext,
    initial_backbone,
    pretrained,
)
from dgjax.algorithms.core.interface import (
    Algorithm,
    Batch,
    Finished,
    Learner,
    Parents,
    Task,
    Validate,
    Weights,
    spec_of,
)
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.erm import ERM
from dgjax.model import Mask, Model, Spec, Tree, linear
from dgjax.nets import gumbel, heads
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, NonNegative, Positive, Probability, WeightsSource

CENTRED = "centred_layer"  # G's last layer in training: a kernel, and the moments of its input


class DISPEL(Gradient):
    name = "dispel"
    revision = 3
    search: ClassVar[dict[str, Any]] = {"lr": LogUniform(-4.5, -2)}  # around the paper's rates

    base: Algorithm | Model = ERM()
    generator: str = "resnet50"
    generator_weights: WeightsSource = "default"
    freeze_generator: bool = False  # train only G's last layer, on cached features
    generator_blocks: Count | None = None  # train only this many of G's last blocks, with its last layer
    generator_rate: Positive = 1.0  # the rate of G's backbone, as a multiple of lr
    centre: bool = True  # False is a plain last layer, with a bias
    tau: Positive = 0.1
    target: Literal["soft", "hard"] = "soft"  # the softmax of c(z), or its argmax
    temperature: Positive = 1.0  # divides the masked logits in training; above 1 it asks for wider margins
    inference: gumbel.Inference = "expected"
    samples: Count = 1  # how many masks the "sampled" rule averages
    strengths: tuple[Probability, ...] = (1.0, 0.75, 0.5, 0.0)  # s in 1 − s(1 − m); the first wins ties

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
        base = ctx.parents["base"]
        inputs = merge(batch.inputs)
        outputs = base(inputs)
        generator, layer = _parts(net.model.spec)
        features, net = net.embed(batch, generator)
        if self.centre:
            centred, net = self._centred(merge(features), net, ctx.step)
            a = heads.dense(net.params[CENTRED], centred)
        else:
            a = heads.dense(net.params[layer], merge(features))
        mask = gumbel.sample(ctx.key, a, self.tau)
        logits = base.classify(mask * outputs.features * outputs.mask, inputs)

        prediction = outputs.logits.argmax(-1)
        soft = jax.nn.softmax(outputs.logits)
        target = soft if self.target == "soft" else jax.nn.one_hot(prediction, soft.shape[-1])
        metrics = {"mean_mask": mask.mean(), "changed": (logits.argmax(-1) != prediction).mean()}
        return Loss(optax.softmax_cross_entropy(logits / self.temperature, target).mean(), net, metrics)

    def _centred(self, features: Array, net: Network, step: Array) -> tuple[Array, Network]:
        """As batch norm with no scale or shift, but with one variance for all features.

        The stored moments are means over all batches so far, or over the recent ones if the features move.
        """
        moments = {"mean": features.mean(0), "variance": features.var(0).mean()}
        share = jnp.maximum(1 / (step + 1), 0.0 if self.freeze_generator else 0.1)
        stored = optax.incremental_update(moments, net.model.stats[CENTRED], share)
        return (features - moments["mean"]) / _deviation(moments), net.with_stats(CENTRED, stored)

    def learner(self, task: Task) -> Learner:
        _, layer = _parts(self.spec(task))

        def finish(trained: Finished, parents: Parents, validate: Validate) -> Finished:
            def at(strength: float) -> Finished:
                model, scores = trained.model, trained.validation
                if strength < 1:
                    weaker = {layer: model.params[layer] | {"strength": jnp.float32(strength)}}
                    model = dataclasses.replace(model, params=model.params | weaker)
                    scores = validate(model, task.sources)
                return Finished(model, scores, {"mask_strength": strength})

            offers = map(at, self.strengths)
            return max(offers, key=lambda it: math.fsum(each["accuracy"] for each in it.validation.values()))

        return super().learner(task)._replace(finish=finish)

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        backbone_key, layer_key = jax.random.split(key)
        generator, layer = _parts(self.spec(task))
        backbone = initial_backbone(backbone_key, self.generator, task, parents.get("generator"))
        widths = get_backbone(self.generator).width(task.image_size), self.spec(task).width
        dense = heads.init_dense(layer_key, *widths, bias=not self.centre)
        if not self.centre:
            return Weights({generator: backbone.params, layer: dense}, {generator: backbone.stats})
        moments = {"mean": jnp.zeros(widths[0]), "variance": jnp.ones(())}
        return Weights(
            {generator: backbone.params, CENTRED: dense}, {generator: backbone.stats, CENTRED: moments}
        )

    @property
    def _fine_tuned(self) -> FineTuned | None:
        return None if self.freeze_generator else FineTuned(self.generator, "generator", "generator")

    def frozen(self, path: tuple[str, ...]) -> bool:
        if not path[0].startswith("generator"):
            return path[0] in ("encoder", "partner")
        *blocks, _pooling = get_backbone(self.generator).blocks
        return self.freeze_generator or path[1] in blocks[: -(self.generator_blocks or len(blocks))]

    def rate(self, path: tuple[str, ...]) -> float:
        return self.generator_rate if path[0].startswith("generator") else 1.0

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        if self.centre:
            _, layer = _parts(self.spec(task))
            moments = stats[CENTRED]
            params = params | {layer: linear.uncentred(params[CENTRED], moments["mean"], _deviation(moments))}
        return Model(self.spec(task), parents["base"].params | params, parents["base"].stats | stats)

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {"base": self.base, **pretrained("generator", self.generator, self.generator_weights)}

    def spec(self, task: Task) -> Spec:
        base = spec_of(self.base, task)
        mask = Mask(self.generator, self.inference, self.tau, self.samples)
        return dataclasses.replace(base, masks=(*base.masks, mask))

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        return task.pooled

    def check(self, task: Task) -> None:
        super().check(task)
        checks.image_size(self, task, self.generator)
        self.require(len(self.strengths) > 0, "needs at least one of strengths")
        self.require(self.batch_size >= 2 or not self.centre, "needs a batch_size of at least 2, to centre")
        self.require(
            not (self.freeze_generator and self.generator_blocks),
            "cannot train generator_blocks of a frozen generator. Set freeze_generator=false",
        )


def _deviation(moments: Tree) -> Array:
    return jnp.sqrt(moments["variance"] + 1e-8)


def _parts(spec: Spec) -> tuple[str, str]:
    """Where the model keeps this mask's backbone and its last layer."""
    return f"generator{len(spec.masks) - 1}", f"mask{len(spec.masks) - 1}"
