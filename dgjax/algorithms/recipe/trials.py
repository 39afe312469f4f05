"""Candidates' predictions on held-out sources: which to take, and what they say of a new domain.

Trials come in an order of preference. A few sources or images cannot tell close candidates apart, so the
first is taken that the best does not clearly lead, as in the one-standard-error rule (Breiman et al., 1984).
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dgjax.model import linear
from dgjax.scoring import metrics, paired
from dgjax.scoring.predictions import Predictions, concatenate

MEANS = ("accuracy", "balanced_accuracy", "guessing_accuracy")
CLEAR = 0.85  # the one-sided confidence of a clear lead: about a standard error, and two with two sources


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """Trials that are compared hold the same images, in the same order."""

    description: Mapping[str, Any]
    scored: Sequence[tuple[int, Predictions]]  # a source, and some of its images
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

    @property
    def balanced_accuracy(self) -> float:
        return fmean(metrics.balanced_accuracy(t.labels, t.predicted) for t in self.tables.values())

    @property
    def skill(self) -> float:
        """Its balanced accuracy, on a scale from 0 for guessing to 1 for no mistake."""
        chance = 1 / len(self.scored[0][1].classes)
        return (self.balanced_accuracy - chance) / (1 - chance)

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


def choose(trials: Sequence[Trial], sources: Collection[int] | None = None) -> Trial:
    best = min(trials, key=lambda trial: trial.loss(sources))
    return next(trial for trial in trials if not best.leads(trial, sources))


def expected(names: Sequence[str], trials: Sequence[Trial]) -> dict[str, Any] | None:
    """The winner's own scores would flatter it, so each source scores the trial that the others choose."""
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
    rows = []
    for trial in sorted(trials, key=Trial.loss):
        accuracy = fmean(table.correct.mean() for table in trial.tables.values())
        rows.append([*trial.description.values(), accuracy, trial.balanced_accuracy, trial.loss()])
    return [[*trials[0].description, "accuracy", "balanced", "loss"], *rows]
