"""The base of the methods that fine-tune an encoder and a linear head. Defaults are DomainBed's of 2020."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.fine_tuning import FineTuned
from dgjax.algorithms.core.gradient import (
    Gradient,
    StepContext,
    initial_backbone,
    initial_optimizer,
    pretrained,
)
from dgjax.algorithms.core.interface import Batch, Metrics, Parents, State, Task, Weights
from dgjax.algorithms.core.milestones import Milestone
from dgjax.algorithms.core.network import copy_name, is_encoder
from dgjax.algorithms.core.search import LogUniform, OneOf
from dgjax.algorithms.probe import Probe
from dgjax.model import Spec, Tree
from dgjax.nets import heads
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, Fraction, NonNegative, Positive, WeightsSource, Whole

Earlier = TypeVar("Earlier", bound="Supervised")


class Supervised(Gradient):
    search: ClassVar[dict[str, Any]] = {
        "lr": LogUniform(-5, -3.5),
        "weight_decay": LogUniform(-6, -2),
        "batch_size": LogUniform(3, 5.5, base=2, whole=True),
        "dropout": OneOf((0.0, 0.1, 0.5)),
    }

    steps: Whole = 5001
    epochs: Count | None = None  # in place of `steps`, which is then 0; each ends with the smallest source
    backbone: str = "resnet50"
    weights: WeightsSource = "default"  # or a hub id, a file, or "none" to start at random
    frozen_blocks: Whole = 0  # leading blocks of the backbone that keep their weights and statistics
    dropout: Fraction = 0.0
    head_bias: bool = True
    head: Probe | None = None  # trained first, on this backbone and its weights, as the head to start from
    head_rate: Positive = 1.0  # the head starts at random, so a short run gains from a multiple of lr

    def __post_init__(self) -> None:
        defaults = type(self)
        if self.epochs not in (None, defaults.epochs) and self.steps == defaults.steps:
            object.__setattr__(self, "steps", 0)
        super().__post_init__()

    def extra_params(self, key: Array, task: Task) -> Tree:
        """Weights that train beside the encoder and the head."""
        return {}

    def encoder_copies(self, task: Task) -> int:
        """How many more encoders train, from the same start. `net.embed(batch, copy_name(i))` runs one."""
        return 0

    def check(self, task: Task) -> None:
        self.require(bool(self.steps or self.epochs), "needs steps of at least 1, or else epochs")
        self.require(
            not self.steps or self.epochs in (None, type(self).epochs),
            f"was given both {self.steps} steps and {self.epochs} epochs. Give one of them",
        )
        super().check(task)
        checks.image_size(self, task, self.backbone)
        self.require(self.head is None or self.head_bias, "needs head_bias=true to start from a probe's head")
        self.require(
            not (self.head and self.head.reads_text), "cannot start from a head with anchor or blend"
        )
        blocks = get_backbone(self.backbone).blocks
        self.require(
            self.frozen_blocks <= len(blocks),
            f"cannot freeze {self.frozen_blocks} blocks: {self.backbone} has {', '.join(blocks)}",
        )

    def parents(self, task: Task) -> Mapping[str, Any]:
        weights = pretrained("weights", self.backbone, self.weights)
        if self.head is None:
            return weights
        return {
            **weights,
            "head": dataclasses.replace(self.head, backbone=self.backbone, weights=self.weights),
        }

    def spec(self, task: Task) -> Spec:
        return task.spec(self.backbone)

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        encoder_key, head_key, extra_key = jax.random.split(key, 3)
        encoder = initial_backbone(encoder_key, self.backbone, task, parents.get("weights"))
        head = heads.init_dense(head_key, self.spec(task).width, len(task.classes), bias=self.head_bias)
        if probe := parents.get("head"):
            encoder = Weights(probe.params["encoder"], probe.stats.get("encoder", {}))
            head = probe.params["head"]
        encoders = ("encoder", *map(copy_name, range(self.encoder_copies(task))))
        params = dict.fromkeys(encoders, encoder.params) | {"head": head} | self.extra_params(extra_key, task)
        return Weights(params, dict.fromkeys(encoders, encoder.stats))

    def frozen(self, path: tuple[str, ...]) -> bool:
        return is_encoder(path[0]) and path[1] in get_backbone(self.backbone).blocks[: self.frozen_blocks]

    def rate(self, path: tuple[str, ...]) -> float:
        return self.head_rate if path[0] == "head" else 1.0

    @property
    def _fine_tuned(self) -> FineTuned:
        return FineTuned(self.backbone, "encoder", "weights")

    def _counted(self, task: Task) -> Self:
        if self.steps or not self.epochs:
            return self
        shortest = min(sum(task.sizes[source] for source in group) for group in self.groups(task))
        steps = self.epochs * max(shortest // self.batch_size, 1)
        return dataclasses.replace(self, steps=steps, epochs=type(self).epochs)


def new_head(key: Array, method: Supervised, task: Task, *widths: int) -> Tree:
    """Dense layers of these widths on the encoder's features, with ReLU between them."""
    return heads.init_mlp(key, [method.spec(task).width, *widths])


def handed_down(method: Supervised, stage: Earlier, *also: str) -> Earlier:
    """An earlier stage of a method. Where it has kept a default, it takes the method's network and `also`."""
    shared = ("backbone", "weights", "precision", "remat", *also)
    unset = (name for name in shared if getattr(stage, name) == getattr(type(stage), name))
    inherited = dataclasses.replace(stage, **{name: getattr(method, name) for name in unset})
    same_network = inherited.backbone == method.backbone
    return inherited if same_network else dataclasses.replace(inherited, weights=stage.weights)


class Annealed(Supervised):
    """A penalty that takes its full weight at `anneal_steps`, where the optimiser starts afresh.

    Adam's moments would otherwise be far too small for the gradients that follow.
    """

    needs_domains = True
    early_weight: ClassVar[float] = 1.0
    milestones: ClassVar[Mapping[str, int]] = {**Supervised.milestones, "anneal_steps": 1}

    penalty_weight: NonNegative
    anneal_steps: Milestone = 0.1

    def weight(self, ctx: StepContext) -> Array:
        return jnp.where(ctx.step < self.anneal_steps, self.early_weight, self.penalty_weight)

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        def choose(fresh: Array, old: Array) -> Array:
            return jnp.where(ctx.step == self.anneal_steps, fresh, old)

        optimizer = jax.tree.map(choose, initial_optimizer(self, state.params), state.optimizer)
        return super().update(task, state._replace(optimizer=optimizer), batch, ctx, lr)
