"""Runs a stage that takes no steps: gives it the sources' features, and validates what it returns."""

import functools
import time
from collections.abc import Sequence

import jax
import numpy as np

from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.solver import Features, Solution, Solver
from dgjax.data import Images, Sources
from dgjax.data.images import join
from dgjax.inference import passes
from dgjax.inference.features import cached_reader, features
from dgjax.model import Model
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.training.feeding.feed import validate
from dgjax.training.loop import Progress


def solve(solver: Solver, task: Task, sources: Sources, parents: Parents) -> tuple[Solution, Progress]:
    start = time.monotonic()
    solution = solver.solve(task, parents, functools.partial(embed, sources))
    model = solution.validated or solution.model
    scores = validate(model, sources, cached_reader(model, model.spec.depths, sources.validation))
    progress = Progress(selected_step=0, selected=scores, last=scores, seconds=time.monotonic() - start)
    return solution._replace(model=jax.device_get(solution.model)), progress


def embed(sources: Sources, model: Model, most: int | None) -> Sequence[Features]:
    """`Embed`, on these sources."""
    spec = model.spec
    pairs = [_sample(*pair, most) for pair in zip(sources.train, sources.validation, strict=True)]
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


def _sample(train: Images, validation: Images, most: int | None) -> list[Images]:
    """The images with the least digests, which are the same for every seed and so share the cache."""
    last = np.sort(np.concatenate([train.digests, validation.digests]))[:most][-1]
    return [part.take(part.digests <= max(last, part.digests.min())) for part in (train, validation)]
