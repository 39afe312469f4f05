"""MatchDG: "Domain Generalization using Causal Matching" (Mahajan et al., 2021).

Each row of a batch holds an image and its match in every other source: the nearest of its class, among all
training images. First a matcher learns what is near, in rounds. Each is a stage that starts from the last
and takes its matches from it; the first has random ones. With cosine similarities s:

    matcher's loss = −log [e^(s_match/τ) / (e^(s_match/τ) + Σ over other classes' images e^(s/τ))]
    loss = cross-entropy + λ · (share of the steps done) · ‖logits − the match's logits‖²

The authors' rows start from the source that has most of a class, and an ordinary batch beside them covers the
other images. Here rows start from every source in turn, and are the whole batch. The authors also raise the
matcher's loss from 0 over its run, and tune λ and the rate for each target.

Only one image in a row is drawn at random, and a few images are the match of many. So a step sees fewer
new images than ERM's, and a short run falls behind it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, Plan, Task, Weights
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised, handed_down
from dgjax.model.heads import unit
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole


def over_matches(values: Array, labels: Array) -> Array:
    """The mean of `[example, source, source]`. A source that lacks a class has no match for it."""
    matched = (labels[:, :, None] == labels[:, None]) & ~jnp.eye(labels.shape[1], dtype=bool)
    return (values * matched).sum() / jnp.maximum(matched.sum(), 1)


def contrastive(z: Array, labels: Array, tau: float) -> Array:
    z = unit(z)
    matches = jnp.einsum("eik,ejk->eij", z, z) / tau
    everyone = z @ merge(z).T / tau
    negatives = jax.nn.logsumexp(jnp.where(labels[..., None] != merge(labels), everyone, -1e9), -1)
    return over_matches(jax.nn.softplus(negatives[..., None] - matches), labels)


class MatchStage(Supervised):
    needs_domains = True

    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 1e-3
    batch_norm: Literal["frozen", "train"] = "train"

    def plan(self, task: Task) -> Plan:
        return dataclasses.replace(super().plan(task), matched=True)


class Matcher(MatchStage):
    """The last of its `rounds`, each of which takes `steps` steps."""

    name = "matcher"
    stands_alone = False

    rounds: Count = 10
    tau: Positive = 0.05
    steps: Whole = 500

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        return Loss(contrastive(z, batch.labels, self.tau), net)

    def parents(self, task: Task) -> Mapping[str, Any]:
        if self.rounds == 1:
            return super().parents(task)
        return {"matcher": dataclasses.replace(self, rounds=self.rounds - 1)}

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        if last := parents.get("matcher"):
            return Weights(last.params, {"encoder": last.stats.get("encoder", {})})
        return super().initial(key, task, parents)

    def plan(self, task: Task) -> Plan:
        """Its head never trains, so there is nothing to validate. Each round draws other batches."""
        replica = (self.replica + self.rounds) % 2**32
        return dataclasses.replace(super().plan(task), validate_at=(), score=None, replica=replica)

    def check(self, task: Task) -> None:
        super().check(task)
        self.require(self.rounds <= 100, "takes at most 100 rounds")


class MatchDG(MatchStage):
    name = "match_dg"
    search: ClassVar[dict[str, Any]] = Supervised.search | {"penalty_weight": LogUniform(-2, 0.7)}

    matcher: Matcher | None = None  # None is its defaults on this backbone
    penalty_weight: NonNegative = 0.1  # λ
    steps: Whole = 10000
    batch_size: Count = 16

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = net.logits(batch)
        risk = cross_entropy(logits, batch.labels)
        distance = over_matches(((logits[:, :, None] - logits[:, None]) ** 2).sum(-1), batch.labels)
        weight = self.penalty_weight * ctx.step / self.steps
        return Loss(risk + weight * distance, net, {"risk": risk, "distance": distance})

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {**super().parents(task), "matcher": handed_down(self, self.matcher or Matcher())}
