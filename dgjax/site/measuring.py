"""What a site's labels say of a head: its accuracy there, whether refitting helps, and when to abstain.

It works on features alone, in NumPy. No image is scored by a head that saw its label or its group's.
`skipped` counts images that were picked and then left without a label, each of which may be a mistake.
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
from dgjax.scoring import metrics, paired
from dgjax.scoring.predictions import Predictions
from dgjax.site import heads

FOLDS = 10
CLEAR = 0.85  # the one-sided confidence of a clear gain: about one standard error
MARGIN = 0.05  # the precision that `labels_needed` aims at
LEAST_OTHERS = 30  # with fewer unlabelled images, the interval is for the images that are yet to come
SAME_FIGURE = 0.02  # figures for files and for distinct pictures that are this close are stated once


class Outcome(NamedTuple):
    head: Head  # at the site's temperature
    refitted: bool
    before: Predictions  # the original head on the labelled images
    after: Predictions  # `head` on them, by cross-validation
    skipped: int

    @property
    def thresholds(self) -> Thresholds:
        worth = metrics.effective_size(self.after.groups) / len(self.after)
        return Thresholds.of(self.after.confidence, self.after.correct, worth, 1 + self.skipped)


def fit_and_measure(
    head: Head,
    means: Classes | None,
    site: Examples,
    groups: np.ndarray,
    classes: Sequence[str],
    skipped: int = 0,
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
    scale = _inverse_temperature(after, 1 + skipped)
    head = {name: scale * array for name, array in head.items()}
    return Outcome(head, refitted, before, after.scaled(scale), skipped)


def _cross_validated(head: Head, means: Classes | None, site: Examples, groups: np.ndarray) -> np.ndarray:
    folds = group_folds(groups, site.labels, FOLDS)
    logits = np.zeros((len(groups), len(head["bias"])), np.float32)
    for fold in np.unique(folds):
        held = folds == fold
        fitted = heads.with_labels(head, means, Examples(site.features[~held], site.labels[~held]))
        logits[held] = linear.logits(fitted, site.features[held])
    return logits


def _inverse_temperature(table: Predictions, pseudo_count: int = 1) -> float:
    """With a pseudo-count of mistakes, as in Platt scaling, since a few right answers prove no certainty."""
    count = len(table)
    runners_up = np.argsort(table.logits, 1)[:, -2]
    weights = np.repeat([1, pseudo_count / count], count) / (count + pseudo_count)
    labels = np.append(table.label_numbers, runners_up)
    return linear.inverse_temperature(np.concatenate([table.logits] * 2), labels, weights)


def _helps(new: Predictions, old: Predictions, groups: np.ndarray) -> bool:
    """Whether its accuracy and its loss are each clearly better."""
    gains = [new.correct.astype(float) - old.correct, _losses(old) - _losses(new)]
    return all(paired.is_clear([paired.Pair.of(gain, groups)], CLEAR) for gain in gains)


def _losses(table: Predictions) -> np.ndarray:
    """Each image's cross-entropy, at the head's best temperature."""
    return table.scaled(_inverse_temperature(table)).losses


def estimate(table: Predictions, skipped: int = 0, others: float = math.inf) -> dict[str, float]:
    """The accuracy on the site's other images, with a 95% interval from `low` to `high`.

    Both samples vary, so n groups and m others count as 1 / (1/n + 1/m) images. `low` takes every skipped
    image as wrong, and `high` as right.
    """
    accuracy = float(table.correct.mean())
    labelled = len(table) / (len(table) + skipped)
    size = 1 / (labelled / metrics.effective_size(table.groups) + 1 / others)
    low, _ = metrics.accuracy_interval(labelled * accuracy, size)
    _, high = metrics.accuracy_interval(1 - labelled * (1 - accuracy), size)
    return {"accuracy": accuracy, "low": low, "high": high}


def expected(held_out: Predictions, final: Predictions, skipped: int) -> dict[str, Any]:
    """What the card says of the accuracy on the unlabelled images, and under `sites` on each domain's.

    Both tables have a row for each file, whose id is its picture's. `final` is from the head that is kept,
    and `held_out` has the cross-validated predictions on the labelled images.
    """
    table = held_out.take(held_out.labels != "")
    others = held_out.ids[held_out.labels == ""]
    if not len(table):
        return {"site_images": 0}
    unknown = others[~np.isin(others, table.ids)]
    distinct = len(np.unique(unknown))
    found: dict[str, Any] = estimate(table, skipped, distinct if distinct >= LEAST_OTHERS else math.inf)
    if len(others) - distinct > SAME_FIGURE * len(held_out):
        copies_right = np.isin(others, final.ids[final.correct]).sum()
        rest = estimate(table, skipped, metrics.effective_size(unknown) if distinct else math.inf)
        by_file = {
            key: float(copies_right + len(unknown) * share) / len(others) for key, share in rest.items()
        }
        found = _either(by_file, found)
    found |= {
        "site_images": len(table),
        "effective_images": metrics.effective_size(table.groups),
        "skipped": skipped,
        **metrics.class_scores(table.labels, table.predicted),
    }
    sites = {name: held_out.domains == name for name in np.unique(held_out.domains).tolist()}
    if len(sites) > 1:
        found["sites"] = {
            name: expected(held_out.take(at), final.take(at), skipped) for name, at in sites.items()
        }
    return found


def _either(by_file: dict[str, float], by_picture: dict[str, float]) -> dict[str, Any]:
    """Where copies make two estimates differ: both, the lower accuracy, and an interval that holds both."""
    if all(abs(by_file[key] - by_picture[key]) <= SAME_FIGURE for key in by_file):
        return by_picture
    return {
        "accuracy": min(by_file["accuracy"], by_picture["accuracy"]),
        "low": min(by_file["low"], by_picture["low"]),
        "high": max(by_file["high"], by_picture["high"]),
        "by_file": by_file,
        "by_picture": by_picture,
    }


def beats_guessing(table: Predictions, skipped: int) -> bool:
    """It must do so even if every skipped image is wrong."""
    at_worst = table.correct.sum() / (len(table) + skipped)
    return metrics.beats_guessing([table]) and bool(at_worst > metrics.guessing_accuracy(table.labels))


def labels_needed(table: Predictions) -> int:
    """How many more independent images would measure the site to ±`MARGIN`, after Agresti and Coull."""
    effective = metrics.effective_size(table.groups)
    accuracy = (table.correct.mean() * effective + 2) / (effective + 4)
    needed = special.ndtri(metrics.UPPER) ** 2 * accuracy * (1 - accuracy) / MARGIN**2
    return max(0, 10 * math.ceil((needed - effective) / 10))
