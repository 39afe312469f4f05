"""The distributions that a random search draws settings from, in DomainBed's notation."""

from dataclasses import dataclass
from typing import Any

from numpy.random import RandomState


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    whole: bool = False

    def __call__(self, rng: RandomState) -> float:
        value = rng.uniform(self.low, self.high)
        return int(value) if self.whole else float(value)


@dataclass(frozen=True)
class LogUniform:
    """base^U(low, high)."""

    low: float
    high: float
    base: float = 10
    whole: bool = False

    def __call__(self, rng: RandomState) -> float:
        value = self.base ** rng.uniform(self.low, self.high)
        return int(value) if self.whole else float(value)


@dataclass(frozen=True)
class OneOf:
    values: tuple[Any, ...]

    def __call__(self, rng: RandomState) -> Any:
        return self.values[rng.choice(len(self.values))]
