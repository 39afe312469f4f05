"""Scores and their 95% intervals, for validation, `evaluate`, the recipe, results and reports alike.

A score is a mean over images. In an interval a group counts once, since a patient's images, like copies of
one picture, tend to be right or wrong together.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dgjax.scoring.predictions import Predictions

LEVEL = 0.95
UPPER = (1 + LEVEL) / 2  # the quantile at an interval's upper end
CALIBRATION_BINS = 15


class Score(NamedTuple):
    """A value with its interval, and the number of images and of groups that it rests on."""

    value: float
    low: float
    high: float
    images: int
    groups: int

    @classmethod
    def of(cls, value: float, low: float, high: float, groups: np.ndarray) -> "Score":
        return cls(float(value), float(low), float(high), len(groups), len(np.unique(groups)))


def scores(predictions: Predictions) -> dict[str, Any]:
    """All that is reported of one set of labelled images."""
    accuracy = accuracy_score(predictions)
    return {
        "images": len(predictions),
        "effective_images": effective_size(predictions.groups),
        "accuracy": accuracy.value,
        "low": accuracy.low,
        "high": accuracy.high,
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


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """The mean recall of the classes among `labels`."""
    _, _, classes, sizes = np.unique_all(labels)
    return float(np.mean(np.bincount(classes, labels == predicted) / sizes))


def guessing_accuracy(labels: np.ndarray) -> float:
    """The accuracy of always naming the commonest class."""
    return float(np.unique_counts(labels).counts.max() / len(labels))


def cross_entropy(predictions: Predictions) -> float:
    """The mean over the images of classes that the model knows."""
    known = predictions.label_numbers >= 0
    return float(predictions.losses[known].mean()) if known.any() else 0.0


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
    """The Clopper-Pearson interval of any share, among a number of independent images."""
    right = accuracy * images
    wrong = images - right
    low = special.betaincinv(right, wrong + 1, 1 - UPPER) if accuracy > 0 else 0
    high = special.betaincinv(right + 1, wrong, UPPER) if accuracy < 1 else 1
    return float(low), float(high)


def share(hits: np.ndarray, groups: np.ndarray) -> Score:
    """The share of images for which `hits` is true."""
    value = float(hits.mean())
    return Score.of(value, *accuracy_interval(value, effective_size(groups)), groups)


def accuracy_score(predictions: Predictions) -> Score:
    return share(predictions.correct, predictions.groups)


def recall_scores(predictions: Predictions) -> dict[str, Score]:
    members = {name: predictions.labels == name for name in np.unique(predictions.labels).tolist()}
    return {name: share(predictions.correct[own], predictions.groups[own]) for name, own in members.items()}


def balanced_score(predictions: Predictions) -> Score:
    """The mean recall, in the wider of two intervals.

    One adds the recalls' margins in quadrature (Zou and Donner's MOVER), which allows for a rare class. The
    other weighs each image by its class, which allows for a patient with images of several classes.
    """
    recalls = np.array([score[:3] for score in recall_scores(predictions).values()])
    value = float(recalls[:, 0].mean())
    below, above = np.linalg.norm(recalls[:, 1:] - recalls[:, :1], axis=0) / len(recalls)

    _, classes, sizes = np.unique(predictions.labels, return_inverse=True, return_counts=True)
    effective = len(sizes) ** 2 / variance_by_group(1 / sizes[classes], predictions.groups)
    low, high = accuracy_interval(value, effective)
    return Score.of(value, min(low, value - below), max(high, value + above), predictions.groups)


def detection(predictions: Predictions, name: str) -> dict[str, Score]:
    """One class against the rest: precision, recall, specificity, F1 and AUROC, where each is defined."""
    actual = predictions.labels == name
    flagged = predictions.predicted == name
    agree = actual == flagged
    among = {"precision": flagged, "recall": actual, "specificity": ~actual, "f1": actual | flagged}
    found = {key: share(agree[rows], predictions.groups[rows]) for key, rows in among.items() if rows.any()}
    if "f1" in found:  # so far it is the share J = TP / (TP + FP + FN), and F1 = 2J / (1 + J)
        jaccard = np.array(found["f1"][:3])
        value, low, high = 2 * jaccard / (1 + jaccard)
        found["f1"] = Score.of(value, low, high, predictions.groups[among["f1"]])
    if name in predictions.classes and actual.any() and not actual.all():
        found["auroc"] = auroc(actual, predictions.log_odds(name), predictions.groups)
    return found


def auroc(is_positive: np.ndarray, odds: np.ndarray, groups: np.ndarray) -> Score:
    """The chance that a positive image has higher odds than a negative one.

    The interval is Newcombe's (2006, method 5), which keeps a width when the classes do not overlap.
    """
    from scipy import optimize
    from sklearn.metrics import roc_auc_score  # slow to import, and `predict` scores nothing

    value = float(roc_auc_score(is_positive, odds))
    m = effective_size(groups[is_positive])
    n = effective_size(groups[~is_positive])

    def excess(area: float) -> float:
        """Above zero where `area` is too far from the value to be the truth."""
        pairs = 1 + ((m + n) / 2 - 1) * ((1 - area) / (2 - area) + area / (1 + area))
        return abs(area - value) - special.ndtri(UPPER) * np.sqrt(area * (1 - area) * pairs / (m * n))

    inside = np.clip(value, 1e-12, 1 - 1e-12)
    low = optimize.brentq(excess, 0, inside) if value > 0 else 0
    high = optimize.brentq(excess, inside, 1) if value < 1 else 1
    return Score.of(value, low, high, groups)


def error_by_coverage(
    confidence: np.ndarray, correct: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct confidence, highest first, the number of images that reach it, and their mistakes."""
    order = np.argsort(-confidence, kind="stable")
    ranked = confidence[order]
    last_of_its_value = np.flatnonzero(np.append(ranked[1:] < ranked[:-1], True))
    wrong = np.cumsum(~correct[order])
    return ranked[last_of_its_value], last_of_its_value + 1, wrong[last_of_its_value]


def doubt_scores(predictions: Predictions, marks: Mapping[str, np.ndarray]) -> dict[str, Score]:
    """The share that is `unfamiliar`, the share answered (`coverage`), and the error among the answered."""
    found = {}
    if "unfamiliar" in marks:
        found["unfamiliar"] = share(marks["unfamiliar"], predictions.groups)
    if "abstain" in marks:
        answered = ~marks["abstain"]
        found["coverage"] = share(answered, predictions.groups)
        if answered.any():
            found["answered_error"] = share(~predictions.correct[answered], predictions.groups[answered])
    return found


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
    """Whether the mean accuracy over domains is clearly above that of guessing.

    That takes two standard errors, in accuracy or else in balanced accuracy, which rare classes can lift.
    """
    plain, balanced = _lead(domains, balance=False), _lead(domains, balance=True)
    return plain > 2 or (plain > 1e-6 and balanced > 2)


def _lead(domains: Sequence[Predictions], balance: bool) -> float:
    """Over always guessing the commonest class, in standard deviations of a guesser's mean."""
    lead = 0.0
    deviations = []  # what each image adds to that deviation
    for domain in domains:
        _, _, label, counts = np.unique_all(domain.labels)
        shares = np.full(len(counts), 1 / len(counts)) if balance else counts / len(domain)
        weights, guessing = (shares / counts)[label] / len(domains), shares.max()
        lead += weights @ (domain.correct - guessing)
        deviations.append(weights * np.sqrt(guessing * (1 - guessing)))
    groups = np.concatenate([domain.groups for domain in domains])
    return float(lead / max(np.sqrt(variance_by_group(np.concatenate(deviations), groups)), 1e-6))


def variance_by_group(terms: np.ndarray, groups: np.ndarray) -> float:
    """The variance of a sum of centred terms, of which those in one group vary together."""
    sums = np.bincount(np.unique_inverse(groups).inverse_indices, terms)
    return float(sums @ sums)
