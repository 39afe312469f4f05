"""Candidates' predictions on held-out sources: which to take, and what they say of a new domain.

A few sources cannot tell close candidates apart. So the simpler one is preferred, unless another has a
clearly lower loss, as in the one-standard-error rule (Breiman et al., 1984), or is ahead on every measure.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dgjax.algorithms.core.folds import Features, Fold
from dgjax.model import Model, linear
from dgjax.scoring import metrics, paired
from dgjax.scoring.predictions import Predictions, concatenate

MEANS = ("accuracy", "balanced_accuracy", "guessing_accuracy")
CLEAR = 0.85  # the one-sided confidence of a clear lead: about a standard error, and two with two sources
Scored = list[tuple[int, Predictions]]  # held-out sources, each with its predictions


def held_out(model: Model, sample: Sequence[Features], fold: Fold) -> Scored:
    """The predictions of a model's head on the features that the fold holds out."""
    classes = model.spec.classes

    def table(source: Features) -> Predictions:
        logits = linear.logits(model.params["head"], source.z)
        return Predictions.of(classes, logits, groups=source.groups, labels=np.array(classes)[source.labels])

    return [(i, table(source)) for i, source in fold.scored(sample).items()]


def mean_logits(models: Sequence[Scored]) -> Scored:
    """The predictions of an ensemble, from those of its members on the same images."""
    return [
        (source, dataclasses.replace(table, logits=np.mean([each[row][1].logits for each in models], 0)))
        for row, (source, table) in enumerate(models[0])
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """Trials that are compared hold the same images, in the same order."""

    description: Mapping[str, Any]
    scored: Scored
    balance: bool = True

    @functools.cached_property
    def scale(self) -> float:
        """The inverse temperature that gives the least loss."""
        every = concatenate([*self._unscaled.values()])
        weights = np.concatenate([*self.weights.values()]) / len(self.weights)
        return linear.inverse_temperature(every.logits, every.label_numbers, weights)

    @functools.cached_property
    def tables(self) -> dict[int, Predictions]:
        """By source, at that temperature."""
        return {i: table.scaled(self.scale) for i, table in self._unscaled.items()}

    @functools.cached_property
    def weights(self) -> dict[int, np.ndarray]:
        return {i: linear.sample_weights(t.label_numbers, self.balance) for i, t in self._unscaled.items()}

    def loss(self, sources: Iterable[int] | None = None) -> float:
        return fmean(self.weights[i] @ self.tables[i].losses for i in sources or self.tables)

    def accuracy(self, sources: Iterable[int] | None = None) -> float:
        return fmean(self.tables[i].correct.mean() for i in sources or self.tables)

    def balanced_accuracy(self, sources: Iterable[int] | None = None) -> float:
        tables = (self.tables[i] for i in sources or self.tables)
        return fmean(metrics.balanced_accuracy(table.labels, table.predicted) for table in tables)

    @property
    def adjusted_accuracy(self) -> float:
        """Its balanced accuracy, adjusted for chance: 0 for guessing, and 1 for no mistake."""
        chance = 1 / len(self.scored[0][1].classes)
        return (self.balanced_accuracy() - chance) / (1 - chance)

    def dominates(self, other: "Trial", sources: Collection[int] | None = None) -> bool:
        """Whether it is ahead in accuracy, in balanced accuracy and in loss."""
        return (
            self.accuracy(sources) > other.accuracy(sources)
            and self.balanced_accuracy(sources) > other.balanced_accuracy(sources)
            and self.loss(sources) < other.loss(sources)
        )

    def leads(self, other: "Trial", sources: Collection[int] | None = None) -> bool:
        """Whether its loss is clearly lower, both over groups of images and over sources."""
        held = sources or self.tables
        gains = [paired.in_loss(self.tables[i], other.tables[i], self.weights[i]) for i in held]
        return paired.is_clear(gains, CLEAR)

    @functools.cached_property
    def _unscaled(self) -> dict[int, Predictions]:
        parts = defaultdict(list)
        for source, table in self.scored:
            parts[source].append(table)
        return {source: concatenate(parts[source]) for source in sorted(parts)}


def mean_of(first: Trial, second: Trial) -> Trial:
    """The trial of the mean of two candidates' logits, each at its own temperature."""
    description = {name: f"{value} + {second.description[name]}" for name, value in first.description.items()}
    return Trial(description, mean_logits([[*first.tables.items()], [*second.tables.items()]]), first.balance)


def choose(trials: Sequence[Trial], sources: Collection[int] | None = None) -> Trial:
    """`trials` come in the order of preference."""
    best = min(trials, key=lambda trial: trial.loss(sources))
    return next(t for t in trials if not best.leads(t, sources) and not best.dominates(t, sources))


def expected(names: Sequence[str], trials: Sequence[Trial]) -> dict[str, Any] | None:
    """Each source is scored by the trial that the others choose. The winner's own scores would flatter it."""
    if len(names) == 1:
        return None
    held = trials[0].tables.keys()
    tables = {names[i]: choose(trials, held - {i}).tables[i] for i in held}
    scores = {name: metrics.scores(table) for name, table in tables.items()}
    low, high = metrics.new_domain_interval(
        [each["accuracy"] for each in scores.values()], [each["effective_images"] for each in scores.values()]
    )
    return {name: fmean(each[name] for each in scores.values()) for name in MEANS} | {
        "low": low,
        "high": high,
        "beats_guessing": metrics.beats_guessing([*tables.values()]),
        "held_out": scores,
    }


def ranking(trials: Sequence[Trial]) -> list[list[Any]]:
    """A table for the card, with the least loss first."""
    rows = [
        [*trial.description.values(), trial.accuracy(), trial.balanced_accuracy(), trial.loss()]
        for trial in sorted(trials, key=Trial.loss)
    ]
    return [[*trials[0].description, "accuracy", "balanced", "loss"], *rows]
