"""Scores and their 95% intervals, for validation, `evaluate`, the recipe, results and reports alike.

A score is a mean over images. In an interval a group counts once, since a patient's images, like copies of
one picture, tend to be right or wrong together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from dgjax.scoring.predictions import Predictions

LEVEL = 0.95
UPPER = (1 + LEVEL) / 2  # the quantile at an interval's upper end
CALIBRATION_BINS = 15


def scores(predictions: Predictions) -> dict[str, Any]:
    """All that is reported of one set of labelled images."""
    accuracy = float(predictions.correct.mean())
    effective = effective_size(predictions.groups)
    low, high = accuracy_interval(accuracy, effective)
    return {
        "images": len(predictions),
        "effective_images": effective,
        "accuracy": accuracy,
        "low": low,
        "high": high,
        **class_scores(predictions.labels, predictions.predicted),
        "loss": cross_entropy(predictions),
        "entropy": float(special.entr(np.exp(predictions.log_probabilities)).sum(1).mean()),
        "calibration_error": calibration_error(predictions),
    }


def class_scores(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    return {
        "balanced_accuracy": balanced_accuracy(labels, predicted),
        "guessing_accuracy": guessing_accuracy(labels),
    }


def recall(labels: np.ndarray, predicted: np.ndarray) -> dict[Any, float]:
    """For each class among `labels`, the share of its images that are predicted rightly."""
    from sklearn.metrics import recall_score  # slow to import, and `predict` scores nothing

    present = np.unique(labels)
    recalls = recall_score(labels, predicted, labels=present, average=None)
    return dict(zip(present.tolist(), recalls.tolist(), strict=True))


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.mean([*recall(labels, predicted).values()]))


def guessing_accuracy(labels: np.ndarray) -> float:
    """The accuracy of always naming the commonest class."""
    return float(np.unique_counts(labels).counts.max() / len(labels))


def cross_entropy(predictions: Predictions) -> float:
    """The mean over the images of classes that the model knows."""
    known = predictions.label_numbers >= 0
    losses = -predictions.log_probabilities[known, predictions.label_numbers[known]]
    return float(losses.mean()) if known.any() else 0.0


def calibration_error(predictions: Predictions) -> float:
    """The expected gap between confidence and accuracy, over bins of equal width."""
    bins = np.digitize(predictions.confidence, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1])
    gaps = np.bincount(bins, predictions.confidence - predictions.correct)
    return float(np.abs(gaps).sum() / len(predictions))


def effective_size(groups: np.ndarray) -> float:
    """Kish's (Σ n)² / Σ n², over the groups' sizes n. For groups of one size, it is their number."""
    sizes = np.unique_counts(groups).counts
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def accuracy_interval(accuracy: float, images: float) -> tuple[float, float]:
    """Jeffreys' interval for so many independent images, widened to hold a perfect or a null score."""
    right = accuracy * images
    low, high = special.betaincinv(right + 0.5, images - right + 0.5, [1 - UPPER, UPPER])
    return min(float(low), accuracy), max(float(high), accuracy)


def new_domain_interval(accuracies: Sequence[float], images: Sequence[float | None]) -> tuple[float, float]:
    """The prediction interval for one more domain like these k: mean ± t · s · √(1 + 1/k).

    A few domains may agree by luck, so it also holds the own interval of each whose `images` are known.
    """
    count = len(accuracies)
    mean = np.mean(accuracies)
    half = special.stdtrit(count - 1, UPPER) * np.std(accuracies, ddof=1) * np.sqrt(1 + 1 / count)
    own = [accuracy_interval(accuracy, n) for accuracy, n in zip(accuracies, images, strict=True) if n]
    ends = np.clip([(mean - half, mean + half), *own], 0, 1)
    return float(ends.min()), float(ends.max())


def beats_guessing(domains: Sequence[Predictions]) -> bool:
    """Whether the mean accuracy over domains is two standard errors above guessing, which noise seldom is."""
    lead = 0.0
    deviations = []  # what each image adds to the standard deviation of a guesser's mean
    for domain in domains:
        guessing = guessing_accuracy(domain.labels)
        lead += (domain.correct.mean() - guessing) / len(domains)
        deviation = np.sqrt(guessing * (1 - guessing))
        deviations.append(np.full(len(domain), deviation / (len(domain) * len(domains))))
    groups = np.concatenate([domain.groups for domain in domains])
    return bool(lead > 2 * np.sqrt(variance_by_group(np.concatenate(deviations), groups)))


def variance_by_group(terms: np.ndarray, groups: np.ndarray) -> float:
    """The variance of a sum of centred terms, of which those in one group vary together."""
    sums = np.bincount(np.unique_inverse(groups).inverse_indices, terms)
    return float(sums @ sums)
