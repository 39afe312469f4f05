"""Settings that say when something starts, such as a penalty or an average.

A whole number is a count of steps. A number between 0 and 1 is a share of the run, and so follows its length.
Defaults and presets give shares, so a shortened run is still a run of its method.
"""

from typing import Any

from dgjax.runtime.settings import Fraction, Whole

Milestone = Whole | Fraction


def in_steps(milestone: float, length: int) -> int:
    if milestone >= 1:
        return int(milestone)
    return min(round(milestone * length), length - 1)


def known_length(algorithm: Any) -> int:
    """The steps of an algorithm that has milestones, or 0 if they depend on the data."""
    return known_length(algorithm.base) if algorithm.trains_base else algorithm.steps
