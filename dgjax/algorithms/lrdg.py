"""LRDG: "Domain Generalization by Learning and Removing Domain-specific Features" (Ding et al., 2022).

Stage 1 trains a classifier F_i for each source (domain_specific.py). This is stage 2. A U-Net M learns
to remove what the frozen F_i see, and a classifier F learns from what is left. With x̂ = M(x):

    loss = Σ_i  cross-entropy(F(x̂_i), y_i) + λ₂ · uncertainty(F_i(x̂_i)) + λ₃ · reconstruction(x̂_i, x_i)

Where the paper and the authors' code differ this follows the code: a sum over domains, negative
entropy, and batch statistics from one domain at a time. Predictions are F(M(x)).
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms import optimizers
from dgjax.algorithms.domain_specific import UNCERTAINTIES, DomainSpecific, LRDGStage
from dgjax.algorithms.gradient import Loss, Moment
from dgjax.algorithms.interface import Batch, Parents, Task, Weights, spec_of
from dgjax.algorithms.losses import risks
from dgjax.algorithms.network import Network, merge, unmerge
from dgjax.algorithms.search import LogUniform
from dgjax.model import Model, Spec, normalise
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet
from dgjax.settings import Count, NonNegative


class LRDG(LRDGStage):
    name = "lrdg"
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = {"lambda2": LogUniform(-2, 1), "lambda3": LogUniform(-4, 0)}

    # Stage 1's settings, or its finished models. None is the paper's stage 1 on this backbone.
    specific: DomainSpecific | tuple[Model, ...] | None = None
    lambda2: NonNegative = 0.01
    lambda3: NonNegative = 0.1
    reconstruction: Literal["l2", "l1", "perceptual"] = "l2"
    width: Count = 64
    depth: Count = 4
    residual: bool = False  # M(x) = x + U-Net(x), which starts as the identity
    epochs: Count = 1200
    batch_size: Count = 10
    schedule: optimizers.Schedule = "triangular"
    batch_norm: Literal["frozen", "train"] = "train"  # F's. M's always trains.
    eval_every: Count = 1000

    def loss(self, net: Network, batch: Batch, now: Moment) -> Loss:
        x = normalise(self.backbone, batch.images)
        mapped, net = self._map(net, batch.with_images(x))
        z, net = net.apart(_embed, batch.with_images(mapped))
        specific = [now.parents[_role(source)] for source in net.model.spec.sources]
        terms: dict[str, Any] = {
            "classification": risks(net.classify(z), batch.labels).sum(),
            "uncertainty": sum(self._uncertainty(f, mapped[:, i]) for i, f in enumerate(specific)),
            "reconstruction": len(specific) * self._distance(merge(mapped), merge(x), now.parents),
        }
        penalties = self.lambda2 * terms["uncertainty"] + self.lambda3 * terms["reconstruction"]
        return Loss(terms["classification"] + penalties, net, terms)

    def _map(self, net: Network, batch: Batch) -> tuple[Array, Network]:
        weights, domains = (net.params["mapper"], net.model.stats["mapper"]), batch.labels.shape[1]
        mapped, stats = self.unet.apply(*weights, merge(batch.images), train_bn=domains, remat=self.remat)
        return unmerge(mapped, batch), net.with_stats("mapper", stats)

    def _uncertainty(self, specific: Model, mapped: Array) -> Array:
        """F_i's weights are frozen and it runs as at inference, but gradients pass through it into M."""
        params, stats = specific.params["encoder"], specific.stats.get("encoder", {})
        z, _ = get_backbone(self.backbone).apply(params, stats, mapped, remat=self.remat)
        return UNCERTAINTIES[self.uncertainty](specific.classify(z))

    def _distance(self, mapped: Array, x: Array, parents: Parents) -> Array:
        if self.reconstruction == "perceptual":
            # The paper names no network. These are the maps of the pretrained backbone's first two blocks.
            params, stats = parents["weights"]
            early = functools.partial(get_backbone(self.backbone).apply, params, stats, stop=2)
            mapped, x = early(mapped)[0], early(x)[0]
        error = mapped.astype(jnp.float32) - x
        return jnp.mean(jnp.abs(error) if self.reconstruction == "l1" else error**2)

    @property
    def unet(self) -> UNet:
        return UNet(self.width, self.depth, self.residual)

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(super().spec(task), mapper=self.unet)

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        classifier, mapper = super().initial(key, task, parents), self.unet.init(jax.random.fold_in(key, 9))
        return Weights(*(tree | {"mapper": more} for tree, more in zip(classifier, mapper, strict=True)))

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {**super().parents(task), **{_role(name): f for name, f in self._stage1(task).items()}}

    def _stage1(self, task: Task) -> dict[str, Any]:
        if isinstance(self.specific, tuple):
            return {str(model.card.get("settings", {}).get("domain")): model for model in self.specific}
        default = DomainSpecific(backbone=self.backbone, weights=self.weights, uncertainty=self.uncertainty)
        return {name: dataclasses.replace(self.specific or default, domain=name) for name in task.sources}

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
        if self.reconstruction == "perceptual":
            self.check_maps()
            self.require("weights" in self.parents(task), "needs pretrained weights for a perceptual loss")

    def tables(self, task: Task, parents: Mapping[str, Mapping[str, Any]]) -> dict[str, Sequence[Any]]:
        def matrix(score: str) -> list[list[Any]]:
            cards = {name: parents[_role(name)]["validation"] for name in task.sources}
            rows = ([name, *(card[on][score] for on in task.sources)] for name, card in cards.items())
            return [["classifier", *task.sources], *rows]

        chance, uniform = 1 / len(task.classes), math.log(len(task.classes))
        return {
            f"Stage 1: validation accuracy on each source (chance is {chance:.3f})": matrix("accuracy"),
            f"Stage 1: validation entropy on each source (uniform is {uniform:.3f})": matrix("entropy"),
        }


def _embed(net: Network, batch: Batch) -> tuple[Array, Network]:
    """F's features of images that are normalised already."""
    z, net = net.blocks(merge(batch.images))
    z, net = net.drop(z)
    return unmerge(z, batch), net


def _role(source: str) -> str:
    return f"specific to {source}"
