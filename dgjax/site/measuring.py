"""What a site's labels say of a head: its accuracy there, whether refitting helps, and when to abstain.

It works on features alone, in NumPy. No image is scored by a head that saw its label or its group's.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dgjax.data.splitting.folds import group_folds
from dgjax.model import linear
from dgjax.model.linear import Examples, Head
from dgjax.model.reference import Classes, Thresholds
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions
from dgjax.site import heads

FOLDS = 10
MARGIN = 0.05  # the precision that `labels_needed` aims at
LEAST_OTHERS = 30  # with fewer unlabelled images, the interval is for the images that are yet to come


class Outcome(NamedTuple):
    head: Head  # at the site's temperature
    refitted: bool
    before: Predictions  # the original head on the labelled images
    after: Predictions  # `head` on them, by cross-validation
    thresholds: Thresholds


def fit_and_measure(
    head: Head, means: Classes | None, site: Examples, groups: np.ndarray, classes: Sequence[str]
) -> Outcome:
    """Takes the refitted head if it helps, or if there is a new class.

    `classes` are those of the head, and then the new ones.
    """
    labels = np.array(classes)[site.labels]
    known = len(head["bias"])
    before = Predictions.of(classes[:known], linear.logits(head, site.features), groups=groups, labels=labels)
    head = heads.widened(head, len(classes))
    # A lone group has to be divided. It still counts once, so its interval says next to nothing.
    divisible = groups if len(np.unique(groups)) > 1 else np.arange(len(groups))
    logits = _cross_validated(head, means, site, divisible)
    after = Predictions.of(classes, logits, groups=groups, labels=labels)

    refitted = len(classes) > known or _helps(after, before, divisible)
    if refitted:
        head = heads.with_labels(head, means, site)
    else:
        after = before
    scale = _inverse_temperature(after)
    after = after.scaled(scale)
    worth = metrics.effective_size(groups) / len(groups)
    thresholds = Thresholds.of(after.confidence, after.correct, worth)
    return Outcome({name: scale * array for name, array in head.items()}, refitted, before, after, thresholds)


def _cross_validated(head: Head, means: Classes | None, site: Examples, groups: np.ndarray) -> np.ndarray:
    folds = group_folds(groups, site.labels, FOLDS)
    logits = np.zeros((len(groups), len(head["bias"])), np.float32)
    for fold in np.unique(folds):
        held = folds == fold
        fitted = heads.with_labels(head, means, Examples(site.features[~held], site.labels[~held]))
        logits[held] = linear.logits(fitted, site.features[held])
    return logits


def _inverse_temperature(table: Predictions) -> float:
    """With one imagined mistake, as in Platt scaling, since a few right answers do not prove certainty."""
    count = len(table)
    runners_up = np.argsort(table.logits, 1)[:, -2]
    weights = np.repeat([1, 1 / count], count) / (count + 1)
    labels = np.append(table.label_numbers, runners_up)
    return linear.inverse_temperature(np.concatenate([table.logits] * 2), labels, weights)


def _helps(new: Predictions, old: Predictions, groups: np.ndarray) -> bool:
    """Whether its accuracy and its loss are each better by over one standard error."""
    gains = [new.correct.astype(float) - old.correct, _losses(old) - _losses(new)]
    return all(gain.sum() > math.sqrt(metrics.variance_by_group(gain, groups)) for gain in gains)


def _losses(table: Predictions) -> np.ndarray:
    """Each image's cross-entropy, at the head's best temperature."""
    return table.scaled(_inverse_temperature(table)).losses


def expected(table: Predictions, others: int) -> dict[str, Any]:
    """The accuracy on so many other images of the site, with a 95% prediction interval.

    Both samples vary, so n groups and m others count as 1 / (1/n + 1/m) images. The interval is Clopper and
    Pearson's, whose spare width allows for cross-validation's own error.
    """
    accuracy = float(table.correct.mean())
    effective = metrics.effective_size(table.groups)
    size = 1 / (1 / effective + 1 / others) if others >= LEAST_OTHERS else effective
    low, high = metrics.accuracy_interval(accuracy, size)
    return {
        "accuracy": accuracy,
        "low": low,
        "high": high,
        "site_images": len(table),
        "effective_images": effective,
        **metrics.class_scores(table.labels, table.predicted),
        "beats_guessing": metrics.beats_guessing([table]),
    }


def labels_needed(table: Predictions) -> int:
    """How many more independent images would measure the site to ±`MARGIN`, after Agresti and Coull."""
    effective = metrics.effective_size(table.groups)
    accuracy = (table.correct.mean() * effective + 2) / (effective + 4)
    needed = special.ndtri(metrics.UPPER) ** 2 * accuracy * (1 - accuracy) / MARGIN**2
    return max(0, 10 * math.ceil((needed - effective) / 10))
