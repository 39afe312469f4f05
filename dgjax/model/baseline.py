"""What a model made of one domain's held-out images, as means that a later batch is compared with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions


class Baseline(NamedTuple):
    mean: np.ndarray  # [feature], of features at length 1
    images: np.ndarray  # [1]
    groups: np.ndarray  # [1], their effective number
    confidence: np.ndarray  # [1], the mean probability of the predicted class
    shares: np.ndarray  # [class], of the images that were given each class
    class_signs: np.ndarray  # [class, 2], the mean `signs` of those images
    variances: np.ndarray  # [2], of the `signs`

    @classmethod
    def of(cls, table: Predictions, mean: np.ndarray) -> Baseline:
        """Each class has one pseudo-count at the overall mean, since some may have no image."""
        members = table.logits.argmax(1)[:, None] == np.arange(len(table.classes))
        own = signs(table)
        class_signs = (members.T @ own + own.mean(0)) / (members.sum(0)[:, None] + 1)
        counts = [len(table)], [metrics.effective_size(table.groups)]
        arrays = mean, *counts, [table.confidence.mean()], members.mean(0), class_signs, own.var(0)
        return cls(*(np.array(array, np.float32) for array in arrays))

    @classmethod
    def assumed(cls, mean: np.ndarray, size: int, classes: int) -> Baseline:
        """For a reference that holds only the mean, of images that were drawn from its classes in turn."""
        count = np.array([size])
        unknown = np.full(1, np.nan)
        return cls(mean, count, count, unknown, np.full(classes, 1 / classes), unknown, unknown)


def mixture(baselines: Sequence[Baseline], weights: np.ndarray) -> Baseline:
    """The baseline of images that are drawn from several domains, in these proportions."""
    stacked = Baseline(*map(np.array, zip(*baselines, strict=True)))
    mixed = Baseline(*(np.average(each, 0, weights) for each in stacked))
    images, groups = (1 / (weights**2 @ (1 / sizes)) for sizes in (stacked.images, stacked.groups))
    return mixed._replace(images=images, groups=groups)


def signs(table: Predictions) -> np.ndarray:
    """Two signs of trouble for each image: a small gap between its top two logits, and its log distance."""
    second, first = np.sort(table.logits, 1)[:, -2:].T
    return np.stack([second - first, np.log(table.distances + 1e-6)], 1)
