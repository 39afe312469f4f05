"""LRDG: "Domain Generalization by Learning and Removing Domain-specific Features" (Ding et al., 2022).

Stage 1 trains, for each source i, a classifier F_i that works on that source and on no other. In stage 2
a U-Net M learns to remove what the frozen F_i see, and a classifier F learns from what is left.
Predictions are F(M(x)).

Where the paper and the authors' code differ this follows the code. Eqs. 8 and 9 add the entropy to a loss
that is minimised, while the text and the code maximise it. Stage 1 pools the other sources. Stage 2 sums
over sources, and takes batch statistics from one source at a time unless `domain_statistics` is off.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms import lrdg_swap
from dgjax.algorithms.core import checks, optimizers
from dgjax.algorithms.core.gradient import Augmentation, Loss, StepContext
from dgjax.algorithms.core.interface import (
    Batch,
    Finished,
    Learner,
    Parents,
    Plan,
    Task,
    Validate,
    Validation,
    Weights,
    spec_of,
)
from dgjax.algorithms.core.losses import cross_entropy, is_zero, least_likely, negative_entropy, risks
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised, handed_down
from dgjax.algorithms.identity_fit import IdentityFit
from dgjax.model import Model, Spec, normalise
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole

Uncertainty = Literal["entropy", "least_likely"]
UNCERTAINTIES = {"entropy": negative_entropy, "least_likely": least_likely}


class DomainSpecific(Supervised):
    """Stage 1. A batch has two columns, which share one pass: its own source, and the others."""

    name = "domain_specific"
    needs_domains = True
    stands_alone = False

    domain: str = ""  # LRDG fills this in, once for each source
    lambda1: NonNegative = 1.0
    uncertainty: Uncertainty = "entropy"
    domain_statistics: bool = False
    backbone: str = "resnet18"
    head_bias: bool = False
    steps: Whole = 0
    epochs: Count = 1000
    batch_size: Count = 200  # from its own source, and as many from the others
    replacement: bool = False
    augmentation: Augmentation = "lrdg"
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 1e-4

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        """Eq. 8."""
        logits, net = net.logits(batch)
        terms = {
            "classification": cross_entropy(logits[:, 0], batch.labels[:, 0]),
            "uncertainty": UNCERTAINTIES[self.uncertainty](logits[:, 1]),
        }
        return Loss(terms["classification"] + self.lambda1 * terms["uncertainty"], net, terms)

    @property
    def revision(self) -> int:  # type: ignore[override]
        return 2 if self.batch_norm == "train" else 1

    def score(self, task: Task, validation: Validation) -> float:
        """Minus the entropy form of the loss, on validation. Mean accuracy would reward the opposite."""
        (own,), others = self.groups(task)
        entropy = sum(validation.entropy[source] for source in others) / len(others)
        return self.lambda1 * entropy - validation.loss[own]

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        own = task.sources.index(self.domain)
        return (own,), tuple(source for source in range(len(task.sources)) if source != own)

    def plan(self, task: Task) -> Plan:
        score = functools.partial(self.score, task) if self.selection == "validation" else None
        return dataclasses.replace(super().plan(task), score=score)

    def check(self, task: Task) -> None:
        sources = ", ".join(task.sources)
        self.require(self.domain in task.sources, f"needs a domain among {sources}, not {self.domain!r}")
        self.require(
            not (self.domain_statistics and self.batch_norm == "train"),
            "would tell its source from the others by their batch statistics, which predictions do not use. "
            "Set its domain_statistics=false",
        )
        super().check(task)


class LRDG(Supervised):
    """Stage 2."""

    name = "lrdg"
    passes = 5 / 3
    needs_domains = True
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = {"lambda2": LogUniform(-2, 1), "lambda3": LogUniform(-4, 0)}

    # Stage 1's settings, or its finished models. None is the paper's stage 1 on this backbone.
    specific: DomainSpecific | tuple[Model, ...] | None = None
    lambda2: NonNegative = 0.01
    lambda3: NonNegative = 0.1
    uncertainty: Uncertainty = "entropy"
    reconstruction: Literal["l2", "l1", "perceptual"] = "l2"
    width: Count = 64
    depth: Count = 4
    backbone: str = "resnet18"
    head_bias: bool = False
    batch_norm: Literal["frozen", "train"] = "train"  # F's. M's always trains.
    domain_statistics: bool = True  # see `Network.embed_each`
    steps: Whole = 0
    epochs: Count = 1200
    batch_size: Count = 10
    replacement: bool = False
    augmentation: Augmentation = "lrdg"
    eval_every: Count = 1000
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    schedule: optimizers.Schedule = "triangular"
    weight_decay: NonNegative = 1e-4

    # Departures from the paper. The last three are for runs too short to teach a random U-Net anything.
    form: Literal["paper", "swap"] = "paper"  # see lrdg_swap.py
    residual: bool = False  # M(x) = x + U-Net(x), which starts as the identity
    identity_steps: Whole = 0  # M first learns to copy its input, in a stage of its own
    mapper_rate: Positive = 1.0  # M's learning rate, as a multiple of lr

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        """Eq. 9, with each term summed over the sources."""
        sources = net.model.spec.sources
        x = normalise(self.backbone, batch.images)
        mapped, net = net.map(x, self.domain_statistics)
        seen = batch.replace(images=lrdg_swap.swapped(ctx.key, x, mapped) if self.form == "swap" else mapped)
        z, net = net.apart(_embed, seen) if self.domain_statistics else _embed(net, seen)
        terms = {
            "classification": risks(net.classify(z), batch.labels).sum(),
            "reconstruction": len(sources) * self._errors(merge(mapped), merge(x), ctx.parents).mean(),
        }
        if self.form == "swap":
            terms["uncertainty"] = len(sources) * lrdg_swap.class_mean_gap(mapped, batch.labels)
        elif not is_zero(self.lambda2):
            classifiers = (ctx.parents[_role(source)] for source in sources)
            logits = jnp.stack([self._frozen_logits(f, mapped[:, i]) for i, f in enumerate(classifiers)], 1)
            terms["uncertainty"] = len(sources) * UNCERTAINTIES[self.uncertainty](merge(logits))
        penalties = self.lambda2 * terms.get("uncertainty", 0) + self.lambda3 * terms["reconstruction"]
        return Loss(terms["classification"] + penalties, net, terms)

    def _frozen_logits(self, specific: Model, mapped: Array) -> Array:
        """F_i's weights are frozen and it runs as at inference, but gradients pass through it into M."""
        params = specific.params["encoder"]
        stats = specific.stats.get("encoder", {})
        z, _ = get_backbone(self.backbone).apply(params, stats, mapped, remat=self.remat)
        return specific.classify(z)

    def _errors(self, mapped: Array, x: Array, parents: Parents) -> Array:
        if self.reconstruction == "perceptual":
            # The paper names no network. These are the maps of the pretrained backbone's first two blocks.
            params, stats = parents["weights"]
            early = functools.partial(get_backbone(self.backbone).apply, params, stats, stop=2)
            mapped = early(mapped)[0]
            x = early(x)[0]
        error = mapped.astype(jnp.float32) - x
        return jnp.abs(error) if self.reconstruction == "l1" else error**2

    @property
    def unet(self) -> UNet:
        return UNet(self.width, self.depth, self.residual)

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(super().spec(task), mapper=self.unet)

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        params, stats = super().initial(key, task, parents)
        if fitted := parents.get("identity"):
            mapper = fitted.params["mapper"], fitted.stats["mapper"]
        else:
            mapper = self.unet.init(jax.random.fold_in(key, 9))
        return Weights(params | {"mapper": mapper[0]}, stats | {"mapper": mapper[1]})

    def rate(self, path: tuple[str, ...]) -> float:
        return self.mapper_rate if path[0] == "mapper" else super().rate(path)

    def parents(self, task: Task) -> Mapping[str, Any]:
        parents = {**super().parents(task), **{_role(name): f for name, f in self._stage1(task).items()}}
        if self.identity_steps:
            shared = ("backbone", "width", "depth", "batch_size", "augmentation", "precision", "remat")
            settings = {name: getattr(self, name) for name in (*shared, "domain_statistics")}
            parents["identity"] = IdentityFit(steps=self.identity_steps, **settings)
        return parents

    def _stage1(self, task: Task) -> dict[str, Any]:
        if isinstance(self.specific, tuple):
            return {str(model.card.get("settings", {}).get("domain")): model for model in self.specific}
        specific = handed_down(self, self.specific or DomainSpecific(), "uncertainty")
        return {name: dataclasses.replace(specific, domain=name) for name in task.sources}

    def check(self, task: Task) -> None:
        super().check(task)
        stage1 = self._stage1(task)
        self.require(
            set(stage1) == set(task.sources),
            f"needs one domain-specific classifier for each of {', '.join(task.sources)}, "
            f"and was given ones trained on {', '.join(stage1) or 'nothing'}",
        )
        for backbone in {spec_of(f, task).backbone for f in stage1.values()}:
            self.require(
                backbone == self.backbone, f"uses {self.backbone}, so its stage 1 cannot use {backbone}"
            )
        self.require(
            task.image_size >= 2**self.depth, f"needs images of {2**self.depth} pixels at this depth"
        )
        self.require(
            not (self.residual and self.identity_steps),
            "has no use for identity_steps, since a residual U-Net starts as the identity. Set them to 0",
        )
        if self.reconstruction == "perceptual":
            checks.convolutional(self)
            self.require("weights" in self.parents(task), "needs pretrained weights for a perceptual loss")

    def learner(self, task: Task) -> Learner:
        return super().learner(task)._replace(finish=with_stage_1_scores)


def with_stage_1_scores(trained: Finished, parents: Parents, validate: Validate) -> Finished:
    """Adds to the card how each F_i does on every source, and on its own source after M."""
    model = trained.model
    sources = model.spec.sources
    accuracy = [["classifier", *sources, "its own, mapped"]]
    entropy = [["classifier", *sources]]
    mapped_accuracy = {}
    for name in sources:
        specific = parents[_role(name)]
        scores = specific.card["validation"]
        behind_mapper = Model(model.spec, model.params | specific.params, model.stats | specific.stats)
        mapped_accuracy[name] = validate(behind_mapper, [name])[name]["accuracy"]
        accuracy.append([name, *(scores[source]["accuracy"] for source in sources), mapped_accuracy[name]])
        entropy.append([name, *(scores[source]["entropy"] for source in sources)])
    classes = len(model.spec.classes)
    tables = {
        f"Stage 1: validation accuracy on each source (chance is {1 / classes:.3f})": accuracy,
        f"Stage 1: validation entropy on each source (uniform is {math.log(classes):.3f})": entropy,
    }
    return trained._replace(card={"tables": tables, "stage_1_mapped_accuracy": mapped_accuracy})


def _embed(net: Network, batch: Batch) -> tuple[Array, Network]:
    """F's features of images that are normalised already."""
    z, net = net.blocks(merge(batch.images))
    z, net = net.drop(z)
    return z.reshape(*batch.labels.shape, -1), net


def _role(source: str) -> str:
    return f"specific to {source}"
