"""The recommended recipe: the best of a few linear heads on frozen backbones, by held-out sources.

A candidate is a backbone, in colour or in grey, a decay, and whether the head is held near the zero-shot
one. Each is fitted on a sample with one source left out, in turn, and scored on that source. The one with the
least cross-entropy there is fitted on all sources, at the temperature that those scores call for.
Every source weighs the same, and with `balance` every class does.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from dgjax.algorithms.core.gradient import initial_backbone, pretrained
from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.outlook import HeldOut, outlook
from dgjax.algorithms.core.solver import Embed, Features, Solution, Solver
from dgjax.algorithms.zero_shot import Prompted
from dgjax.model import Model, Spec, linear
from dgjax.model.linear import Examples, Head
from dgjax.model.reference import Trial
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, Positive, WeightsSource

MOST_FOLDS = 8  # more sources than that are held out in groups


class Candidate(NamedTuple):
    view: Spec
    decay: float
    anchored: bool

    def describe(self) -> dict[str, Any]:
        colour = "grey" if self.view.grey else "kept"
        start = "zero-shot" if self.anchored else "zero"
        return {"backbone": self.view.backbone, "colour": colour, "held near": start, "decay": self.decay}


class Recipe(Prompted, Solver):
    name = "recipe"

    backbone: str = "dinov2_small_concat,siglip_b16"  # those to choose among
    weights: WeightsSource = "default"  # others are the first backbone's, which is then the only one
    grey: bool = True  # whether to try the first backbone on grey images too
    decays: tuple[Positive, ...] = (0.1, 1.0, 10.0)
    balance: bool = True
    sample: Count = 400  # images of each source to choose on

    def solve(self, task: Task, parents: Parents, embed: Embed) -> Solution:
        trials: dict[Candidate, list[HeldOut]] = {}
        for view in self.views(task):
            sources = embed(self.encoder(view, task, parents), self.sampled(task))
            for candidate in self.candidates(view):
                trials[candidate] = list(self.held_out(candidate, sources, parents))
        sharpness = {candidate: self.sharpness(trial) for candidate, trial in trials.items()}
        trials = {c: [HeldOut(sharpness[c] * each.logits, each.labels) for each in trials[c]] for c in trials}
        losses = np.array([[self.loss(each) for each in trial] for trial in trials.values()])
        best = list(trials)[losses.mean(1).argmin()]

        encoder = self.encoder(best.view, task, parents)
        head = self.fit(best, [source.train for source in embed(encoder, None)], parents)
        head = {name: np.float32(sharpness[best]) * array for name, array in head.items()}
        model = Model(best.view, encoder.params | {"head": head}, encoder.stats)
        card = {"chosen": best.describe() | {"resize": best.view.resize, "temperature": 1 / sharpness[best]}}
        card |= outlook(task, [each.describe() for each in trials], list(trials.values()), losses)
        if len(task.sources) == 1:
            return Solution(model, card)
        logits, labels = map(np.concatenate, zip(*trials[best], strict=True))
        return Solution(model, card, Trial(special.softmax(logits, 1).max(1), logits.argmax(1) == labels))

    def held_out(
        self, candidate: Candidate, sources: Sequence[Features], parents: Parents
    ) -> Iterator[HeldOut]:
        """The logits of each source from a head that never saw it. A lone source has only its validation."""
        if len(sources) == 1:
            ((train, (z, labels)),) = sources
            yield HeldOut(linear.logits(self.fit(candidate, [train], parents), z), labels)
            return
        whole, folds = [source.whole for source in sources], min(len(sources), MOST_FOLDS)
        heads = [
            self.fit(candidate, [each for i, each in enumerate(whole) if i % folds != fold], parents)
            for fold in range(folds)
        ]
        for i, (z, labels) in enumerate(whole):
            yield HeldOut(linear.logits(heads[i % folds], z), labels)

    def fit(self, candidate: Candidate, sources: Sequence[Examples], parents: Parents) -> Head:
        z, labels = map(np.concatenate, zip(*sources, strict=True))
        bias = np.zeros(len(candidate.view.classes), np.float32)
        kernel = np.zeros((z.shape[1], len(bias)), np.float32)
        if candidate.anchored:
            kernel = parents[f"text of {candidate.view.backbone}"].params["kernel"]
        weights = self.shares([source.labels for source in sources])
        return linear.fit(Examples(z, labels), weights, candidate.decay, {"kernel": kernel, "bias": bias})

    def shares(self, labels: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([linear.shares(own, self.balance) for own in labels]) / len(labels)

    def sharpness(self, trial: Sequence[HeldOut]) -> float:
        logits, labels = zip(*trial, strict=True)
        return linear.sharpness(np.concatenate(logits), np.concatenate(labels), self.shares(labels))

    def loss(self, source: HeldOut) -> float:
        return linear.cross_entropy(*source, self.shares([source.labels]))

    def candidates(self, view: Spec) -> list[Candidate]:
        anchors = (False, True) if self.reads_text(view.backbone) else (False,)
        return [Candidate(view, decay, anchored) for anchored in anchors for decay in self.decays]

    def views(self, task: Task) -> Sequence[Spec]:
        plain = [self.view(task, name) for name in self.backbones(task)]
        return [*plain, dataclasses.replace(plain[0], grey=True)] if self.grey else plain

    def left_out(self, task: Task) -> Sequence[str]:
        why = "its patches do not divide the image" if self.weights == "default" else "weights were given"
        return [f"{name}, as {why}" for name in self.named if name not in self.backbones(task)]

    @property
    def named(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.backbone.split(",")))

    def backbones(self, task: Task) -> list[str]:
        """Those whose patches divide the image. If none does, `check` refuses the first."""
        names = self.named if self.weights == "default" else self.named[:1]
        return [name for name in names if task.image_size % get_backbone(name).patch == 0] or names[:1]

    def sampled(self, task: Task) -> int:
        """With many sources each gives fewer images, and with many classes more."""
        return max(self.sample * 5 // max(len(task.sources), 5), 5 * len(task.classes))

    def reads_text(self, backbone: str) -> bool:
        return get_backbone(backbone).reads_text and self.weights != "none"

    def encoder(self, view: Spec, task: Task, parents: Parents) -> Model:
        params, stats = initial_backbone(jax.random.key(0), view.backbone, task, parents.get(view.backbone))
        return Model(view, {"encoder": params}, {"encoder": stats})

    def parents(self, task: Task) -> Mapping[str, Any]:
        found: dict[str, Any] = {}
        for name in self.backbones(task):
            found |= pretrained(name, name, self.weights)
            if self.reads_text(name):
                found[f"text of {name}"] = self.captions(task, name, self.weights)
        return found

    def check(self, task: Task) -> None:
        super().check(task)
        self.require(bool(self.decays), "needs at least one of decays")
