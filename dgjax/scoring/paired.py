"""Paired comparisons: how much better one model did than another on the same images, and how sure that is.

As in `metrics`, a group of images counts once in every variance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions


class Pair(NamedTuple):
    """A model against its baseline, on one set of images."""

    difference: float
    groups: np.ndarray | None = None  # None if only the two scores are known
    gains: np.ndarray | None = None  # for each image, the model's score less the baseline's
    weights: np.ndarray | None = None  # of the images in the mean, if they are not equal. They sum to 1

    @classmethod
    def of(cls, gains: np.ndarray, groups: np.ndarray, weights: np.ndarray | None = None) -> "Pair":
        return cls(float(np.average(gains, weights=weights)), groups, gains, weights)


class Difference(NamedTuple):
    mean: float
    low: float | None
    high: float | None
    seeds: int
    covers: str  # the sources of chance that the interval allows for

    @property
    def verdict(self) -> str:
        """One seed says nothing of how another training run would go, so it never decides."""
        if self.seeds < 2 or self.low is None or self.high is None:
            return "cannot tell"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "cannot tell"


def in_accuracy(model: Predictions, baseline: Predictions) -> Pair:
    return Pair.of(model.correct.astype(float) - baseline.correct, model.groups)


def in_loss(model: Predictions, baseline: Predictions, weights: np.ndarray | None = None) -> Pair:
    """The gain is positive where the model's cross-entropy is the lower."""
    return Pair.of(baseline.losses - model.losses, model.groups, weights)


def is_clear(domains: Sequence[Pair], confidence: float) -> bool:
    """Whether the mean gain is above zero at this one-sided confidence, both over images and over domains."""
    means = [pair.difference for pair in domains]
    over_images = (
        special.ndtri(confidence) * np.sqrt(sum(_variance([pair]) for pair in domains)) / len(domains)
    )
    return bool(np.mean(means) > max(over_images, _t_margin(means, confidence)))


def accuracy_gain(model: Predictions, baseline: Predictions) -> metrics.Score:
    """The difference in accuracy between two given models, with its 95% interval over test images."""
    pair = in_accuracy(model, baseline)
    freedom = max(metrics.effective_size(model.groups) - 1, 1)
    half = special.stdtrit(freedom, metrics.UPPER) * np.sqrt(_accuracy_variance([pair]))
    return metrics.Score.of(pair.difference, *_bounds(pair.difference, half), model.groups)


def difference(targets: Sequence[Sequence[Pair]]) -> Difference:
    """The difference in accuracy between two methods. Each target has a pair for every seed, in one order.

        half-width² = t² · (variance from seeds) + z² · (variance from test images)

    Seeds share their test images, so the spread between seeds misses the luck of the test set, and that
    is added. Each term keeps its own quantile, as in Banerjee's interval for two unequal variances:
    pooling the degrees of freedom covers too little with two or three seeds.
    """
    by_seed = np.mean([[pair.difference for pair in pairs] for pairs in targets], 0).tolist()
    mean = float(np.mean(by_seed))
    margins = {}
    if len(by_seed) > 1:
        margins["seeds"] = _t_margin(by_seed, metrics.UPPER)
    if all(pair.gains is not None for pairs in targets for pair in pairs):
        deviation = np.sqrt(sum(map(_accuracy_variance, targets))) / len(targets)
        margins["test images"] = special.ndtri(metrics.UPPER) * deviation
    if not margins:
        return Difference(mean, None, None, len(by_seed), "nothing")
    half = float(np.linalg.norm([*margins.values()]))
    return Difference(mean, *_bounds(mean, half), len(by_seed), " and ".join(margins))


def _bounds(mean: float, half: float) -> tuple[float, float]:
    return max(mean - half, -1.0), min(mean + half, 1.0)


def _t_margin(values: Sequence[float], confidence: float) -> float:
    """Student's margin for the mean of some values. One value gives none."""
    count = len(values)
    if count == 1:
        return 0.0
    return float(special.stdtrit(count - 1, confidence) * np.std(values, ddof=1) / np.sqrt(count))


def _variance(seeds: Sequence[Pair]) -> float:
    """Of the mean difference over seeds, if the images were drawn again. The seeds may share images."""
    terms = []
    groups = []
    for pair in seeds:
        assert pair.gains is not None and pair.groups is not None
        weights = 1 / len(pair.gains) if pair.weights is None else pair.weights
        terms.append(weights * (pair.gains - pair.difference) / len(seeds))
        groups.append(pair.groups)
    return metrics.variance_by_group(np.concatenate(terms), np.concatenate(groups))


def _accuracy_variance(seeds: Sequence[Pair]) -> float:
    """With a pseudo-count of one win and one loss, for two models that hardly ever disagree."""
    groups = [pair.groups for pair in seeds if pair.groups is not None]
    if (
        len({each.dtype for each in groups}) > 1
    ):  # named in two ways, so take it that the seeds share them all
        return float(np.mean([_accuracy_variance([pair]) for pair in seeds]))
    return _variance(seeds) + 2 / min(map(metrics.effective_size, groups)) ** 2
