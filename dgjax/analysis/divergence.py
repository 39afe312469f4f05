"""Proxy A-distance, and the mixture of sources that is closest to a target (LRDG, section 3.3).

PAD = 2(1 − 2ε), where ε is the error of a linear SVM that tells two sets of features apart. The paper
takes the lowest test error over the SVM's settings, and the lowest PAD over mixtures. Here the first half
of each set makes both choices and fits the SVM, and the second half is read once, to measure ε. The two
sets are cut to one size and no row is drawn twice, so one distribution scores 0 on average.

Every function expects distinct rows in random order.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.svm import SVC

from dgjax.scoring import metrics

PENALTIES = (0.1, 1.0, 10.0, 100.0)  # the SVM's C, for features of unit total variance
FEWEST = 8  # rows of a set: two for each fold of the first half
MOST_MIXTURES = 300  # four sources have 286

Tenths = tuple[int, ...]


class Distance(NamedTuple):
    pad: float
    interval: tuple[float, float]  # 95%, from the Clopper-Pearson interval for ε
    error: float
    test_images: int
    penalty: float


class Fit(NamedTuple):
    """Ordered from the best SVM. The hinge loss ranks those that make as many errors."""

    error: float
    hinge: float
    penalty: float


def halves(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = len(features) // 2
    return features[:size], features[size : 2 * size]


def proxy_a_distance(first: np.ndarray, second: np.ndarray) -> Distance:
    size = min(len(first), len(second))
    train, test = zip(halves(first[:size]), halves(second[:size]), strict=True)
    penalty = cross_validate(*train).penalty
    margins = _margins(train, test, [penalty])[0]
    error = float(np.mean(margins <= 0))
    low, high = metrics.accuracy_interval(error, len(margins))
    return Distance(_pad(error), (_pad(high), _pad(low)), error, len(margins), penalty)


def _pad(error: float) -> float:
    return float(2 * (1 - 2 * error))


def cross_validate(first: np.ndarray, second: np.ndarray) -> Fit:
    """The best SVM over two folds. They take alternate rows, so each keeps a mixture's proportions."""
    even = (first[::2], second[::2])
    odd = (first[1::2], second[1::2])
    margins = np.hstack([_margins(even, odd, PENALTIES), _margins(odd, even, PENALTIES)])
    return min(map(Fit, (margins <= 0).mean(1), np.maximum(1 - margins, 0).mean(1), PENALTIES))


def _margins(
    train: Sequence[np.ndarray], test: Sequence[np.ndarray], penalties: Sequence[float]
) -> np.ndarray:
    """For each penalty, how far each test row lies on the right side of the SVM's plane."""
    x = np.concatenate(train, dtype=np.float64)
    unseen = np.concatenate(test)
    y, unseen_y = (np.repeat([-1, 1], [len(side) for side in pair]) for pair in (train, test))
    # One scale for all features: scaling each by itself would undo a mask.
    centre = x.mean(0)
    scale = np.sqrt(x.var(0).sum()) or 1.0
    x = (x - centre) / scale
    unseen = (unseen - centre) / scale
    gram = x @ x.T
    across = unseen @ x.T
    machines = (SVC(C=penalty, kernel="precomputed").fit(gram, y) for penalty in penalties)
    scores = np.array([machine.decision_function(across) for machine in machines])
    return unseen_y * np.where(scores == 0, 1e-12, scores)  # a row on the plane goes to one side


def apportion(tenths: Tenths, total: int) -> np.ndarray:
    """Whole numbers in the given proportions that add up to `total`, by largest remainder."""
    counts, remainders = np.divmod(np.array(tenths) * total, 10)
    counts[np.argsort(-remainders, kind="stable")[: total - counts.sum()]] += 1
    return counts


def mix(sources: Sequence[np.ndarray], tenths: Tenths) -> np.ndarray:
    """A set as large as the smallest source. Each half of it is a mixture of the same half of the sources."""
    size = min(map(len, sources))
    counts = apportion(tenths, size // 2)
    parts = zip(*(halves(source[:size]) for source in sources), strict=True)
    return np.concatenate([rows[:count] for half in parts for rows, count in zip(half, counts, strict=True)])


def mixtures(sources: int) -> Iterator[Tenths]:
    """Every way to share ten tenths between the sources."""
    for owners in itertools.combinations_with_replacement(range(sources), 10):
        yield tuple(map(owners.count, range(sources)))


def is_exhaustive(sources: int) -> bool:
    return math.comb(sources + 9, 10) <= MOST_MIXTURES


def closest_mixture(sources: Sequence[np.ndarray], target: np.ndarray) -> Tenths:
    """The weights of the mixture that is hardest to tell from the target. All sets have one size."""

    @functools.cache
    def difficulty(tenths: Tenths) -> tuple[float, float]:
        mixture = halves(mix(sources, tenths))[0]
        unseen = halves(target)[0]
        # A far target is told from every mixture without error. Then the nearest mean decides.
        return cross_validate(mixture, unseen).error, -float(np.linalg.norm(mixture.mean(0) - unseen.mean(0)))

    if is_exhaustive(len(sources)):
        return max(mixtures(len(sources)), key=difficulty)
    return _climb(len(sources), difficulty)


def _climb(sources: int, difficulty: Callable[[Tenths], tuple[float, float]]) -> Tenths:
    """Starts from the closest single source, and moves a tenth at a time for as long as that helps."""
    unit = np.eye(sources, dtype=int)
    best: Tenths = max(map(tuple, (10 * unit).tolist()), key=difficulty)
    while True:
        moves = (best + to - away for away in unit[np.flatnonzero(best)] for to in unit)
        step = max((tuple(move.tolist()) for move in moves), key=difficulty)
        if difficulty(step) <= difficulty(best):
            return best
        best = step
