"""Means over seeds, and the confidence interval of a paired difference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from dgjax.scoring import metrics


class Estimate(NamedTuple):
    mean: float
    stderr: float | None  # one seed gives none
    seeds: int


class Pair(NamedTuple):
    """A method and its baseline, on one target and one seed."""

    difference: float
    groups: np.ndarray | None = None  # of the images that both scored, if they are known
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


def difference(targets: Sequence[Sequence[Pair]]) -> Difference:
    """The mean difference over targets, each with one pair for every seed, in the same order.

        half-width² = t² · (variance from seeds) + z² · (variance from test images)

    Seeds share their test images, so the spread between seeds misses the luck of the test set, and that
    is added. Each term keeps its own quantile, as in Banerjee's interval for two unequal variances:
    pooling the degrees of freedom covers too little with two or three seeds.
    """
    mean, stderr, seeds = estimate(np.mean([[pair.difference for pair in pairs] for pairs in targets], 0))
    terms = {}
    if stderr is not None:
        terms["seeds"] = (special.stdtrit(seeds - 1, metrics.UPPER) * stderr) ** 2
    if all(pair.gains is not None for pairs in targets for pair in pairs):
        variance = sum(map(_image_variance, targets)) / len(targets) ** 2
        terms["test images"] = special.ndtri(metrics.UPPER) ** 2 * variance
    if not terms:
        return Difference(mean, None, None, seeds, "nothing")
    half = float(np.sqrt(sum(terms.values())))
    return Difference(mean, max(mean - half, -1.0), min(mean + half, 1.0), seeds, " and ".join(terms))


def _image_variance(pairs: Sequence[Pair]) -> float:
    """The variance of the mean over seeds, if the domain's images were drawn again.

    A group counts once, with all that its images add to the mean in every seed. One imagined win and one
    imagined loss keep the interval honest when the two models hardly ever disagree.
    """
    known = [
        (pair.groups, pair.gains) for pair in pairs if pair.groups is not None and pair.gains is not None
    ]
    if len({groups.dtype for groups, _ in known}) > 1:
        # Results of version 1 name images by place, and later ones by id. Take it that seeds share them all.
        return float(np.mean([_image_variance([pair]) for pair in pairs]))
    terms = np.concatenate([(gains - gains.mean()) / (len(gains) * len(pairs)) for _, gains in known])
    fewest = min(metrics.effective_size(groups) for groups, _ in known)
    return metrics.variance_by_group(terms, np.concatenate([groups for groups, _ in known])) + 2 / fewest**2
