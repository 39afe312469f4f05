"""The recipe's first round: linear heads on frozen encoders, given no more images than they need."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgjax.algorithms.core.folds import Features, Fold, folds
from dgjax.algorithms.core.solver import SolverContext
from dgjax.algorithms.recipe.trials import Trial, held_out
from dgjax.model import Model, linear

MOST_FOLDS = 8
FIRST_SHARE = 1 / 4  # of the sample, on which clearly worse encoders are dropped
LEAST_PER_CLASS = 5
LEAST_GAIN = 0.0025  # in balanced accuracy, for which twice the images are worth embedding


@dataclass(frozen=True, eq=False)
class Head:
    """Logistic regression on a frozen encoder. Sources weigh the same, and with `balance` so do classes."""

    encoder: Model
    decay: float
    anchor: np.ndarray | None  # the zero-shot kernel, if the L2 penalty pulls towards it
    balance: bool

    def describe(self) -> dict[str, Any]:
        return {
            "backbone": self.encoder.spec.backbone,
            "image_size": self.encoder.spec.image_size,
            "colour": "grey" if self.encoder.spec.grey else "RGB",
            "L2 penalty": self.decay,
            "L2 anchor": "zero" if self.anchor is None else "zero-shot",
        }

    def fit(self, sources: Sequence[Features]) -> Model:
        z = np.concatenate([source.z for source in sources])
        labels = np.concatenate([source.labels for source in sources])
        weights = np.concatenate([linear.sample_weights(source.labels, self.balance) for source in sources])
        bias = np.zeros(len(self.encoder.spec.classes), np.float32)
        kernel = np.zeros((z.shape[1], len(bias)), np.float32) if self.anchor is None else self.anchor
        start = {"kernel": kernel, "bias": bias}
        head = linear.fit(linear.Examples(z, labels), weights / len(sources), self.decay, start)
        return dataclasses.replace(self.encoder, params=self.encoder.params | {"head": head})

    def trial(
        self, sample: Sequence[Features], on: Sequence[Fold] = (), fitted_on: Sequence[Features] = ()
    ) -> Trial:
        """Its predictions `on` some folds of the sample, by default all. It may be fitted on a part of it."""
        on = on or [part for fold in folds(sample, MOST_FOLDS) for part in fold]
        models = (self.fit(fold.train(fitted_on or sample)) for fold in on)
        scored = [
            each for fold, model in zip(on, models, strict=True) for each in held_out(model, sample, fold)
        ]
        return Trial(self.describe(), scored, self.balance)


def tried(heads: Sequence[Head], most: int, ctx: SolverContext) -> dict[Trial, Head]:
    """Each head's trial on `most` images of each source."""
    samples = {encoder: ctx.sample(encoder, most) for encoder in dict.fromkeys(h.encoder for h in heads)}
    return {head.trial(samples[head.encoder]): head for head in heads}


def contenders(heads: Sequence[Head], most: int, ctx: SolverContext) -> tuple[list[Head], list[Trial]]:
    """Compares the encoders on a small part of the sample, and drops those that are clearly behind.

    Returns the heads that are left, and the best trial of each dropped encoder.
    """
    if len({head.encoder for head in heads}) == 1:
        return [*heads], []
    classes = len(heads[0].encoder.spec.classes)
    trials = tried(heads, min(most, max(round(FIRST_SHARE * most), LEAST_PER_CLASS * classes)), ctx)
    best = min(trials, key=Trial.loss)
    kept = {head.encoder for trial, head in trials.items() if not best.leads(trial)}
    worst_first = sorted(trials, key=Trial.loss, reverse=True)
    dropped = {trials[trial].encoder: trial for trial in worst_first if trials[trial].encoder not in kept}
    return [head for head in heads if head.encoder in kept], [*dropped.values()]


def enough_images(head: Head, most: int, sizes: Mapping[str, int], ctx: SolverContext) -> int:
    """Doubles the images of each source for as long as the last doubling helped on held-out sources."""
    while most < max(sizes.values()):
        sample = ctx.sample(head.encoder, most)
        more = head.trial(sample)
        fewer = head.trial(sample, fitted_on=ctx.sample(head.encoder, max(most // 2, 1)))
        if not more.leads(fewer) or more.balanced_accuracy() - fewer.balanced_accuracy() < LEAST_GAIN:
            break
        most *= 2
    return most
