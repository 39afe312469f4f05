"""What a model remembers of its sources, so that it can doubt an image and adapt without them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dgjax.model.heads import unit
from dgjax.model.linear import Examples

FAR = 0.95  # an image is unfamiliar beyond this share of each source's validation images
SHIFTED = 0.8  # a set has shifted if its median image is beyond this share of them
LEAST_FOR_A_SHIFT = 10  # images
MAX_ERROR = 0.05  # by default


class Trial(NamedTuple):
    """Predictions on sources that were held out of training."""

    confidence: np.ndarray
    right: np.ndarray

    def least_confidence(self, max_error: float) -> float:
        """The lowest at which those answered err at most so often, counting one imagined mistake more."""
        order = np.argsort(-self.confidence, kind="stable")
        confidence, answered = self.confidence[order], np.arange(1, len(order) + 1)
        errors = (np.cumsum(~self.right[order]) + 1) / (answered + 1)
        last_of_its_value = np.append(confidence[1:] < confidence[:-1], True)
        return float(np.min(confidence[(errors <= max_error) & last_of_its_value], initial=np.inf))


@dataclass(frozen=True, eq=False)
class Reference:
    bank: Examples  # some training images, as the head reads them
    far: float
    shifted: float
    trial: Trial | None = None

    @classmethod
    def of(cls, bank: Examples, validation: Sequence[np.ndarray], trial: Trial | None = None) -> Reference:
        """Each limit is that of the source whose own validation images lie farthest from the bank."""
        blank = cls(bank, 0.0, 0.0)
        limits = [np.quantile(blank.distances(z), [FAR, SHIFTED], method="higher") for z in validation]
        far, shifted = np.max(limits, 0).tolist()
        return cls(bank, far, shifted, trial)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """The cosine distance from each row to its nearest in the bank."""
        return 1 - (unit(features) @ self._directions.T).max(1)

    def unfamiliar(self, distances: np.ndarray) -> np.ndarray:
        return distances > self.far + 1e-5  # where images repeat, `far` is 0 up to rounding

    def has_shifted(self, distances: Sequence[float] | np.ndarray) -> bool:
        return len(distances) >= LEAST_FOR_A_SHIFT and bool(np.median(distances) > self.shifted + 1e-5)

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        return unit(self.bank.features)

    def as_arrays(self) -> dict[str, np.ndarray]:
        trial = self.trial._asdict() if self.trial else {}
        return self.bank._asdict() | trial | {"limits": np.array([self.far, self.shifted])}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Reference:
        trial = Trial(arrays["confidence"], arrays["right"]) if "right" in arrays else None
        far, shifted = arrays["limits"].tolist()
        return cls(Examples(arrays["features"], arrays["labels"]), far, shifted, trial)
