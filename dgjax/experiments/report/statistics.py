"""Means over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgjax.scoring.paired import Difference, Pair, difference

__all__ = ["Difference", "Estimate", "Pair", "difference", "estimate"]


class Estimate(NamedTuple):
    mean: float
    stderr: float | None  # one seed gives none
    seeds: int


def estimate(values: Sequence[float]) -> Estimate:
    stderr = float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
    return Estimate(float(np.mean(values)), stderr, len(values))
