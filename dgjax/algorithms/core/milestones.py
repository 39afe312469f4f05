"""Settings that say when something starts, such as a penalty or an average.

A whole number is a count of steps. A number between 0 and 1 is a share of the run, and so follows its length.
Defaults and presets give shares, so a shortened run is still a run of its method.
"""

from collections.abc import Mapping
from typing import ClassVar

from dgjax.algorithms.core.interface import Algorithm
from dgjax.runtime.settings import Fraction, Whole

Milestone = Whole | Fraction


def in_steps(milestone: float, length: int) -> int:
    if milestone >= 1:
        return int(milestone)
    return min(round(milestone * length), length - 1)


class Scheduled(Algorithm):
    """An algorithm with milestones. Shares become steps as soon as the length is known."""

    # Each such setting, and how many steps must follow it for it to have any effect.
    milestones: ClassVar[Mapping[str, int]] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.known_length:
            for name in self.milestones:
                object.__setattr__(self, name, in_steps(getattr(self, name), self.known_length))

    @property
    def known_length(self) -> int:
        """The run's steps, or 0 if they depend on the data."""
        raise NotImplementedError

    def check_milestones(self, length: int) -> None:
        for name, following in self.milestones.items():
            step = in_steps(getattr(self, name), length)
            self.require(
                step + following <= length,
                f"would end too soon: its {name} of {step} is {'above' if step > length else 'all of'} its "
                f"{length} steps. Lower {name}, give it as a share of the run such as 0.1, or train longer",
            )
