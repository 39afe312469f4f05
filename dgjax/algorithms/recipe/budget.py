"""The most that the recipe may do, and how that shrinks to fit a time limit.

Time is counted in operations at a stated speed, and not by a clock, so equal settings give equal models.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dgjax.algorithms.core import cost
from dgjax.algorithms.core.folds import held_sources
from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.recipe.tuning import Tuning
from dgjax.model import Spec
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.words import count, listed

LEAST_STEPS = 100
TRACING_SECONDS = 0.8


@dataclass(frozen=True)
class Budget:
    task: Task
    encoders: Mapping[Spec, int]  # the frozen ones, each with how many images of a source it is tried on
    tunings: tuple[Tuning, ...]  # of the small network, one for each augmentation
    tuning_size: int
    low_rank: tuple[Tuning, ...]  # likewise, for whichever frozen encoder is best
    folds: int

    def fine_tunings(self, best: Spec) -> list[tuple[tuple[Tuning, ...], int]]:
        """The runs of each network and their image size, given the best frozen encoder."""
        found = [(self.tunings, self.tuning_size)] if self.tunings else []
        if self.low_rank and get_backbone(best.backbone).patch > 1:
            runs = tuple(dataclasses.replace(run, backbone=best.backbone) for run in self.low_rank)
            found.append((runs, best.image_size))
        return found

    def runs(self) -> list[tuple[Tuning, Task]]:
        """Every run on every fold, and the best two on all sources."""
        sources = len(self.task.sources)
        largest = max(self.encoders, key=lambda spec: get_backbone(spec.backbone).operations(spec.image_size))
        folds = [held for held in held_sources(sources, self.folds) if held]
        found = []
        for runs, size in self.fine_tunings(largest):
            for held in [*folds, ()]:
                task = _without(self.task, held, size)
                last_two = folds and not held
                found += [(run.without(len(held), sources), task) for run in (runs[:2] if last_two else runs)]
        return found

    def minutes(self, gflops: float) -> float:
        def speed(backbone: Any, size: int) -> cost.Timing:
            return cost.Timing(get_backbone(backbone).operations(size) / (gflops * 1e9), TRACING_SECONDS)

        seconds = sum(cost.feature_seconds(self.encoders, self.task, speed, {}).values())
        seconds += cost.START * TRACING_SECONDS * len(self.encoders)
        seconds += sum(cost.stage_seconds(run, task, speed) for run, task in self.runs())
        return seconds / 60

    def shrinking(self) -> Iterator["Budget"]:
        """Itself, then less and less: one augmentation, fewer steps, no LoRA, one encoder, no fine-tuning."""
        yield self
        less = dataclasses.replace(self, tunings=self.tunings[:1], low_rank=self.low_rank[:1])
        yield less
        while any(run.steps >= 2 * LEAST_STEPS for run in less.tunings + less.low_rank):
            less = dataclasses.replace(less, tunings=_halved(less.tunings), low_rank=_halved(less.low_rank))
            yield less
        less = dataclasses.replace(less, low_rank=())
        yield less
        while len(less.encoders) > 1:
            less = dataclasses.replace(less, encoders=dict([*less.encoders.items()][:-1]))
            yield less
        yield dataclasses.replace(less, tunings=())

    def outline(self) -> list[str]:
        names = listed(spec.backbone + (" in grey" if spec.grey else "") for spec in self.encoders)
        sample = count(max(self.encoders.values()), "image")
        lines = [f"try linear heads on {names}, with up to {sample} of each source"]
        networks = {"the best of those by LoRA": self.low_rank}
        if self.tunings:
            networks = {f"{self.tunings[0].backbone} at {self.tuning_size} px": self.tunings} | networks
        for network, runs in networks.items():
            if runs:
                lines.append(
                    f"fine-tune {network} for up to {runs[0].steps} steps, with the augmentation "
                    f"{listed(run.augmentation for run in runs)}, unless a head is nearly perfect"
                )
        return lines


def _without(task: Task, held: tuple[int, ...], image_size: int) -> Task:
    kept = [i for i in range(len(task.sources)) if i not in held]
    sources = tuple(task.sources[i] for i in kept)
    sizes = tuple(task.sizes[i] for i in kept)
    return dataclasses.replace(task, sources=sources, sizes=sizes, image_size=image_size)


def _halved(runs: tuple[Tuning, ...]) -> tuple[Tuning, ...]:
    return tuple(run.without(1, 2) if run.steps >= 2 * LEAST_STEPS else run for run in runs)
