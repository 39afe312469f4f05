"""The recipe's fine-tuned candidates: ERM on pooled, balanced batches, read out as an average of weights.

A run keeps its last average, so the validation images steer nothing and can judge it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from dgjax.algorithms.core.gradient import Augmentation
from dgjax.algorithms.core.interface import Learner, Task
from dgjax.algorithms.core.milestones import in_steps
from dgjax.algorithms.erm import ERM
from dgjax.algorithms.probe import Probe
from dgjax.algorithms.sma import averaged
from dgjax.runtime.settings import Count, Fraction, Positive, Whole

FEW_IMAGES, FEW_STEPS, MOST_GROWTH = 800, 300, 3


class Tuning(ERM):
    """All of a small network."""

    name = "tuning"
    averages = True
    stands_alone = False
    milestones: ClassVar[Mapping[str, int]] = {}  # folds run for fewer steps, so a share stays a share

    backbone: str = "resnet18"
    steps: Whole = 0  # with no epochs either, they grow with the data
    lr: Positive = 2e-4
    head_rate: Positive = 10.0
    average_from: Fraction = 1 / 3
    augmentation: Augmentation = "stain_zoom"
    balanced_batches: bool = True
    batch_norm: Literal["frozen", "train"] = "train"
    eval_every: Count = 1_000_000
    selection: Literal["validation", "last"] = "last"

    def sized(self, task: Task) -> Self:
        """The run with its length in steps. Where none was given, it grows with the data."""
        growth = min(max(math.sqrt(sum(task.sizes) / FEW_IMAGES), 1), MOST_GROWTH)
        steps = self._counted(task).steps or round(FEW_STEPS * growth)
        return dataclasses.replace(self, steps=steps, epochs=None)

    def without(self, held: int, sources: int) -> Self:
        """The run on fewer sources, with as many passes over each image."""
        return dataclasses.replace(self, steps=math.ceil(self.steps * (sources - held) / sources))

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        return task.pooled

    def learner(self, task: Task) -> Learner:
        return averaged(super().learner(task), in_steps(self.average_from, self.plan(task).steps))


class LowRank(Tuning):
    """LoRA on a transformer, from a head that is trained first (Kumar et al., 2022)."""

    name = "low_rank"

    steps: Whole = 1000
    batch_size: Count = 64
    lr: Positive = 3e-4
    head_rate: Positive = 1.0
    lora_rank: Whole = 8
    head: Probe | None = Probe()
