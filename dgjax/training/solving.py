"""Runs a stage that takes no steps: gives it features and further stages, and validates its model."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from dgjax.algorithms.core.folds import Features, Fold
from dgjax.algorithms.core.interface import Algorithm, Parents, Task
from dgjax.algorithms.core.solver import Sample, Solution, Solver
from dgjax.data import Images, Sources
from dgjax.data.images import join
from dgjax.data.pixels.decode import decode
from dgjax.data.shifts import shifted
from dgjax.inference import passes
from dgjax.inference.features import cached_reader, features
from dgjax.model import Model
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.training.feeding.feed import validate
from dgjax.training.folder.references import rank_in_class
from dgjax.training.loop import Progress


@dataclasses.dataclass(frozen=True)
class Context:
    """The `SolverContext` of one stage."""

    sources: Sources
    finish: Callable[[Algorithm, Sources], Model]

    def embed(self, model: Model, sample: Sample) -> Sequence[Features]:
        return _features(model, sampled(self.sources, sample))

    def sample(self, model: Model, most: int) -> Sequence[Features]:
        sources = sampled(self.sources, Sample(most))
        if len(sources.names) == 1:
            (own,) = sources.validation
            copies = shifted(own, sources.image_size, sources.resize)
            sources = dataclasses.replace(sources, validation=(join([own, copies]),))
        return _features(model, sources)

    def image_side(self) -> float:
        return image_side(self.sources.train)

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


def solve(solver: Solver, task: Task, parents: Parents, ctx: Context) -> tuple[Solution, Progress]:
    start = time.monotonic()
    solution = solver.solve(task, parents, ctx)
    model = solution.validated or solution.model
    sources = sampled(ctx.sources, solution.sample)
    scores = validate(model, sources, cached_reader(model, model.spec.depths, sources.validation))
    progress = Progress(selected_step=0, selected=scores, last=scores, seconds=time.monotonic() - start)
    return solution._replace(model=jax.device_get(solution.model)), progress


def image_side(sets: Sequence[Images]) -> float:
    """The longer side of a typical file."""
    few = join([each.take(np.argsort(each.digests)[:8]) for each in sets])
    files = (decode(few.read(i), few.path(i), None, few.pixel_range) for i in range(len(few)))
    return float(np.median([max(image.size) for image in files]))


def sampled(sources: Sources, sample: Sample) -> Sources:
    """The images with the least digests, which are the same for every seed and so share the cache."""
    train, validation = [], []
    for own, held in zip(sources.train, sources.validation, strict=True):
        last = np.sort(np.concatenate([own.digests, held.digests]))[: sample.most][-1]
        of_rare_classes = rank_in_class(own) < sample.per_class
        train.append(own.take(of_rare_classes | (own.digests <= max(last, own.digests.min()))))
        validation.append(held.take(held.digests <= max(last, held.digests.min())))
    return dataclasses.replace(sources, train=tuple(train), validation=tuple(validation))


def _features(model: Model, sources: Sources) -> list[Features]:
    spec = model.spec
    sets = [*sources.train, *sources.validation]
    images = count(sum(map(len, sets)), "image")
    colour = ", in grey" if spec.grey else ""
    log.info("Features of %s from %s at %d px%s", images, spec.backbone, spec.image_size, colour)
    rows = features(model, "encoder", spec.depths["encoder"], sets)

    def of(train: Images, validation: Images) -> Features:
        both = join([train, validation])
        z = spec.head.reads(np.stack([rows[digest] for digest in both.digests.tolist()]))
        passes.require_finite(z, both)
        labels = np.append(train.labels, validation.labels)
        return Features(z, labels, both.groups, np.arange(len(both)) >= len(train))

    return [of(*pair) for pair in zip(sources.train, sources.validation, strict=True)]
