"""The most that the recipe may do, and how that shrinks to fit a time limit.

Time is counted in operations at a stated speed, and not by a clock, so equal settings give equal models.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dgjax.algorithms.core.folds import held_sources
from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.recipe.tuning import Tuning
from dgjax.model import Spec
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.words import count, listed

LEAST_STEPS = 100
PASSES_PER_UPDATE = 3
SECONDS_TO_START = 20  # loading, compiling and saving a network


@dataclass(frozen=True)
class Work:
    task: Task
    views: Mapping[Spec, int]  # the frozen encoders, and how many images of each source they are tried on
    small: tuple[Tuning, ...]  # a run for each augmentation
    small_size: int
    low_rank: tuple[Tuning, ...]  # likewise, on whichever view is best
    folds: int

    def on(self, view: Spec) -> list[tuple[tuple[Tuning, ...], int]]:
        """The runs of each network and their image size, if this is the best view."""
        adapts = get_backbone(view.backbone).patch > 1
        low_rank = tuple(dataclasses.replace(run, backbone=view.backbone) for run in self.low_rank if adapts)
        families = (self.small, self.small_size), (low_rank, self.task.image_size)
        return [(runs, size) for runs, size in families if runs]

    def runs(self) -> list[tuple[Tuning, Task]]:
        """Every run on every fold, and the best two on all sources."""
        task, found = self.task, []
        held_out = [held for held in held_sources(len(task.sources), self.folds) if held]
        for runs, size in self.on(self._dearest):
            final = [(run, ()) for run in (runs[:2] if held_out else runs)]
            for run, held in [*((run, held) for held in held_out for run in runs), *final]:
                kept = [i for i in range(len(task.sources)) if i not in held]
                sources, sizes = tuple(task.sources[i] for i in kept), tuple(task.sizes[i] for i in kept)
                part = dataclasses.replace(task, sources=sources, sizes=sizes, image_size=size)
                found.append((run.without(len(held), len(task.sources)), part))
        return found

    def minutes(self, gflops: float) -> float:
        whole = [size * 5 / 4 for size in self.task.sizes]  # with the validation images
        operations, runs = 0.0, self.runs()
        for view, sample in self.views.items():
            images = sum(whole if view is self._dearest else (min(size, sample) for size in whole))
            operations += images * _operations(view)
        for run, part in runs:
            images = PASSES_PER_UPDATE * run.steps * run.batch_size + sum(whole)
            operations += images * _operations(run.spec(part))
        return (operations / (gflops * 1e9) + SECONDS_TO_START * (len(self.views) + len(runs))) / 60

    def shrinking(self) -> Iterator["Work"]:
        """Itself, then less and less: one augmentation, fewer steps, no LoRA, one view, no fine-tuning."""
        yield (work := self)
        yield (work := dataclasses.replace(work, small=work.small[:1], low_rank=work.low_rank[:1]))
        while any(run.steps >= 2 * LEAST_STEPS for run in work.small + work.low_rank):
            yield (
                work := dataclasses.replace(work, small=_halved(work.small), low_rank=_halved(work.low_rank))
            )
        yield (work := dataclasses.replace(work, low_rank=()))
        while len(work.views) > 1:
            yield (work := dataclasses.replace(work, views=dict([*work.views.items()][:-1])))
        yield dataclasses.replace(work, small=())

    def outline(self) -> list[str]:
        views = listed(f"{view.backbone}{' in grey' * view.grey}" for view in self.views)
        lines = [f"try heads on {views}, with up to {count(max(self.views.values()), 'image')} of a source"]
        for runs in filter(None, (self.small, self.low_rank)):
            what = f"{runs[0].backbone} at {self.small_size} px" if runs is self.small else "the best by LoRA"
            lines.append(
                f"fine-tune {what} for up to {runs[0].steps} steps, with each augmentation of "
                f"{listed(run.augmentation for run in runs)}, unless a head is nearly perfect"
            )
        return lines

    @property
    def _dearest(self) -> Spec:
        return max(self.views, key=_operations) if len(self.views) > 1 else next(iter(self.views))


def _operations(spec: Spec) -> float:
    return get_backbone(spec.backbone).operations(spec.image_size)


def _halved(runs: tuple[Tuning, ...]) -> tuple[Tuning, ...]:
    return tuple(run.without(1, 2) if run.steps >= 2 * LEAST_STEPS else run for run in runs)
