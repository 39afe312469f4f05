"""Runs a stage that takes no steps: gives it the sources' features, and validates what it returns."""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.solver import Features, Solution, Solver
from dgjax.data import Images, Sources
from dgjax.data.images import join
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.model.linear import Examples
from dgjax.model.reference import Reference, Trial
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.training.features import cached_reader, features
from dgjax.training.feed import validate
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


BANK = 1200


def spread(images: Images, most: int) -> Images:
    """At most so many images, taken from each class in turn."""
    order = np.lexsort((images.digests, images.labels))
    labels = images.labels[order]
    rank = np.arange(len(order)) - np.searchsorted(labels, labels)
    return images.take(order[np.argsort(rank, kind="stable")[:most]])


def with_reference(model: Model, sources: Sources, cached: Mapping[str, int], trial: Trial | None) -> Model:
    most = max(BANK // len(sources.names), 2 * len(sources.classes))
    train = [spread(images, most) for images in sources.train]
    validation = [images.take(np.argsort(images.digests)[:most]) for images in sources.validation]
    read = cached_reader(model, cached, [*train, *validation])

    def of(sets: Sequence[Images]) -> list[np.ndarray]:
        return [
            passes.features(model, images, read, domain=np.array(i, np.int32))
            for i, images in enumerate(sets)
        ]

    bank = [Examples(z, images.labels) for z, images in zip(of(train), train, strict=True)]
    return dataclasses.replace(model, reference=Reference.of(bank, of(validation), trial))
