"""A Gaussian that describes some features without holding any one of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

MOST_COMPONENTS = 32
ROWS_PER_COMPONENT = 8
MOST_LEVERAGE = 0.5
LEAST_NOISE = 1e-3  # as a share of a feature's mean variance


class Gaussian(NamedTuple):
    """Probabilistic PCA (Tipping and Bishop, 1999): a few principal components, and equal noise elsewhere.

    A full covariance would span its rows exactly, and would grow with the square of the width.
    """

    mean: np.ndarray  # [feature]
    components: np.ndarray  # [component, feature], orthonormal
    variances: np.ndarray  # [component]
    noise: np.ndarray  # [1], the variance in every other direction

    @classmethod
    def fit(cls, rows: np.ndarray) -> Gaussian:
        """Leaves out any row that would decide a component by itself, since it could be read from that."""
        count, width = rows.shape
        mean = rows.mean(0, np.float64)
        centred = rows - mean
        rank = min(MOST_COMPONENTS, count // ROWS_PER_COMPONENT, width // 2)
        total = np.square(centred).sum()

        values, vectors = scipy.linalg.eigh(
            centred @ centred.T, subset_by_index=(count - rank - 1, count - 1)
        )
        unexplained = max((total - values[1:].sum()) / (width - rank), LEAST_NOISE * total / width, 1e-18)
        kept = (np.arange(rank + 1) > 0) & (values > unexplained)
        values, vectors = values[kept], vectors[:, kept]

        outliers = np.square(vectors).sum(1) > MOST_LEVERAGE
        if outliers.any():
            return cls.fit(rows[~outliers])
        components = vectors.T @ centred / np.sqrt(values)[:, None]
        arrays = mean, components, values / count, np.array([unexplained / count])
        return cls(*(array.astype(np.float32) for array in arrays))

    def distances(self, rows: np.ndarray) -> np.ndarray:
        """Each row's squared Mahalanobis distance, times `noise` to keep it in the features' own units."""
        centred = rows.astype(np.float64) - self.mean
        along = np.square(centred @ self.components.T)
        return np.square(centred).sum(1) - along @ (1 - self.noise / self.variances)

    def whiten(self, rows: np.ndarray) -> np.ndarray:
        """The rows, scaled so that this Gaussian has a variance of 1 in every direction."""
        shrinkage = 1 - np.sqrt(self.noise / self.variances)
        along = rows.astype(np.float64) @ self.components.T
        return (rows - (along * shrinkage) @ self.components) / np.sqrt(self.noise)

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        along = random.standard_normal((count, len(self.variances)), np.float32)
        noise = random.standard_normal((count, len(self.mean)), np.float32)
        along *= np.sqrt(self.variances - self.noise)
        return self.mean + along @ self.components + noise * np.sqrt(self.noise)
