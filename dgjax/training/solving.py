"""Runs a stage that takes no steps: gives it a workbench, and validates what it returns."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from dgjax.algorithms.core.folds import Features, Fold
from dgjax.algorithms.core.interface import Algorithm, Parents, Task
from dgjax.algorithms.core.solver import Solution, Solver
from dgjax.data import Images, Sources
from dgjax.data.images import join
from dgjax.data.shifts import shifted
from dgjax.inference import passes
from dgjax.inference.features import cached_reader, features
from dgjax.model import Model
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.training.feeding.feed import validate
from dgjax.training.loop import Progress


@dataclasses.dataclass(frozen=True)
class Bench:
    """The `Workbench` of one stage."""

    sources: Sources
    finish: Callable[[Algorithm, Sources], Model]

    def embed(self, model: Model, most: int | None = None) -> Sequence[Features]:
        spec, sources = model.spec, self.sources
        pairs = [_sample(*pair, most) for pair in zip(sources.train, sources.validation, strict=True)]
        if most and len(pairs) == 1:
            ((train, validation),) = pairs
            pairs = [[train, join([validation, shifted(validation, sources.image_size, sources.resize)])]]
        sets = [images for pair in pairs for images in pair]
        colour = ", in grey" if spec.grey else ""
        log.info("Features of %s from %s%s", count(sum(map(len, sets)), "image"), spec.backbone, colour)
        rows = features(model, "encoder", spec.depths["encoder"], sets)

        def of(train: Images, validation: Images) -> Features:
            both = join([train, validation])
            z = spec.head.reads(np.stack([rows[digest] for digest in both.digests.tolist()]))
            passes.require_finite(z, both)
            labels = np.append(train.labels, validation.labels)
            return Features(z, labels, both.groups, np.arange(len(both)) >= len(train))

        return [of(*pair) for pair in pairs]

    def train(self, algorithm: Algorithm, image_size: int, fold: Fold) -> Model:
        sources = self.sources
        train = [images.take(~np.isin(images.groups, fold.groups)) for images in sources.train]
        kept = [i for i, images in enumerate(train) if i not in fold.held and len(images)]
        others = dataclasses.replace(
            sources,
            names=tuple(sources.names[i] for i in kept),
            train=tuple(train[i] for i in kept),
            validation=tuple(sources.validation[i] for i in kept),
            image_size=image_size,
        )
        return self.finish(algorithm, others)


def solve(solver: Solver, task: Task, parents: Parents, bench: Bench) -> tuple[Solution, Progress]:
    start, sources = time.monotonic(), bench.sources
    solution = solver.solve(task, parents, bench)
    model = solution.validated or solution.model
    scores = validate(model, sources, cached_reader(model, model.spec.depths, sources.validation))
    progress = Progress(selected_step=0, selected=scores, last=scores, seconds=time.monotonic() - start)
    return solution._replace(model=jax.device_get(solution.model)), progress


def _sample(train: Images, validation: Images, most: int | None) -> list[Images]:
    """The images with the least digests, which are the same for every seed and so share the cache."""
    last = np.sort(np.concatenate([train.digests, validation.digests]))[:most][-1]
    return [part.take(part.digests <= max(last, part.digests.min())) for part in (train, validation)]
