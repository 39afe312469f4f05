"""What a model remembers of its sources, so that it can doubt an image and adapt without them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dgjax.model.heads import unit
from dgjax.model.linear import Examples

NEAR = 0.95  # a source's radius holds this share of its own images
SHIFTED = 0.8  # a set has shifted if its median image is farther than this share of each source's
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
    """An image is familiar if some image of the bank has it within its radius, in cosine distance."""

    bank: Examples  # some training images, as the head reads them
    radii: np.ndarray  # each has its source's, since sketches lie closer together than paintings
    shifted: float
    trial: Trial | None = None

    @classmethod
    def of(
        cls, train: Sequence[Examples], validation: Sequence[np.ndarray], trial: Trial | None
    ) -> Reference:
        radii = [_radius(own.features, held) for own, held in zip(train, validation, strict=True)]
        bank = Examples(*map(np.concatenate, zip(*train, strict=True)))
        found = cls(bank, np.repeat(radii, [len(own.labels) for own in train]), 0.0, trial)
        shifted = max(np.quantile(found.distances(z), SHIFTED, method="higher") for z in validation)
        return replace(found, shifted=max(float(shifted), 0.5))  # validation images may repeat training ones

    def with_site(self, features: np.ndarray) -> Reference:
        """The same, but familiar with a new site too. Its images get no class."""
        labels = np.append(self.bank.labels, np.full(len(features), -1))
        radii = np.append(self.radii, np.full(len(features), max(np.median(self.radii), _spread(features))))
        return replace(
            self, bank=Examples(np.concatenate([self.bank.features, features]), labels), radii=radii
        )

    def distances(self, features: np.ndarray) -> np.ndarray:
        """From each row to the bank, in radii."""
        return ((1 - unit(features) @ self._directions.T) / self.radii).min(1)

    def unfamiliar(self, distances: np.ndarray) -> np.ndarray:
        return distances > 1

    def has_shifted(self, distances: Sequence[float] | np.ndarray) -> bool:
        return len(distances) >= LEAST_FOR_A_SHIFT and bool(np.median(distances) > self.shifted)

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        return unit(self.bank.features)

    def as_arrays(self) -> dict[str, np.ndarray]:
        trial = self.trial._asdict() if self.trial else {}
        return self.bank._asdict() | trial | {"radii": self.radii, "shifted": np.array([self.shifted])}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Reference:
        trial = Trial(arrays["confidence"], arrays["right"]) if "right" in arrays else None
        bank = Examples(arrays["features"], arrays["labels"])
        return cls(bank, arrays["radii"], arrays["shifted"].item(), trial)


def _radius(train: np.ndarray, validation: np.ndarray) -> float:
    """Validation images may be few, and training images may repeat or be overfitted. The larger counts."""
    return max(_reach(unit(validation) @ unit(train).T), _spread(train))


def _spread(features: np.ndarray) -> float:
    """How far each of some images lies from its nearest among the others."""
    cosines = unit(features) @ unit(features).T
    np.fill_diagonal(cosines, -1)
    return _reach(cosines) if len(features) > 1 else 0.0


def _reach(cosines: np.ndarray) -> float:
    return float(np.quantile(1 - cosines.max(1), NEAR, method="higher")) + 1e-6  # for rounding
