"""Means over seeds, and the confidence interval of a paired difference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

LEVEL = 0.95


class Estimate(NamedTuple):
    mean: float
    stderr: float | None  # one seed gives none
    seeds: int


class Pair(NamedTuple):
    """A method and its baseline, on one target and one seed."""

    difference: float
    places: np.ndarray | None = None  # which images of the domain were scored, if that is known
    gains: np.ndarray | None = None  # for each: 1 if only the method is right, −1 if only the baseline is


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


def estimate(values: Sequence[float]) -> Estimate:
    stderr = float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
    return Estimate(float(np.mean(values)), stderr, len(values))


def next_value(values: Sequence[float]) -> tuple[float, float]:
    """The prediction interval for one more accuracy like these: mean ± t · s · √(1 + 1/k)."""
    count, mean = len(values), float(np.mean(values))
    half = special.stdtrit(count - 1, (1 + LEVEL) / 2) * np.std(values, ddof=1) * np.sqrt(1 + 1 / count)
    return max(mean - float(half), 0.0), min(mean + float(half), 1.0)


def difference(targets: Sequence[Sequence[Pair]]) -> Difference:
    """The mean difference over targets, each with one pair for every seed, in the same order.

        half-width² = t² · (variance from seeds) + z² · (variance from test images)

    Seeds share their test images, so the spread between seeds misses the luck of the test set, and that
    is added. Each term keeps its own quantile, as in Banerjee's interval for two unequal variances:
    pooling the degrees of freedom covers too little with two or three seeds.
    """
    mean, stderr, seeds = estimate(np.mean([[pair.difference for pair in pairs] for pairs in targets], 0))
    terms, upper = {}, (1 + LEVEL) / 2
    if stderr is not None:
        terms["seeds"] = (special.stdtrit(seeds - 1, upper) * stderr) ** 2
    if all(pair.gains is not None for pairs in targets for pair in pairs):
        terms["test images"] = (
            special.ndtri(upper) ** 2 * sum(map(_image_variance, targets)) / len(targets) ** 2
        )
    if not terms:
        return Difference(mean, None, None, seeds, "nothing")
    half = float(np.sqrt(sum(terms.values())))
    return Difference(mean, max(mean - half, -1.0), min(mean + half, 1.0), seeds, " and ".join(terms))


def _image_variance(pairs: Sequence[Pair]) -> float:
    """The variance of the mean over seeds, if the domain's images were drawn again.

    An image that several seeds score counts once, with all that it adds to the mean. One imagined win
    and one imagined loss keep the interval honest when the two models hardly ever disagree.
    """
    known = [(pair.places, pair.gains) for pair in pairs if pair.gains is not None]
    shares = np.concatenate([(gains - gains.mean()) / (len(gains) * len(pairs)) for _, gains in known])
    per_image = np.bincount(np.concatenate([places for places, _ in known]), shares)
    return float(per_image @ per_image + 2 / min(len(gains) for _, gains in known) ** 2)
