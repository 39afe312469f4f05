"""Gives features to a solver, and makes any finished model's reference from the same kind of sample."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from dgjax.algorithms.core.interface import Algorithm, Task
from dgjax.algorithms.core.solver import Features, Solver
from dgjax.data import Images, Sources
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.model.linear import Examples
from dgjax.model.reference import Reference, Trial
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.training.features import cached_reader, features

BANK = 1200  # training images in a reference, and as many validation images set its limits


def cached_blocks(algorithm: Algorithm, task: Task, model: Model) -> Mapping[str, int]:
    """The blocks of a finished model whose outputs its training has cached."""
    return model.spec.depths if isinstance(algorithm, Solver) else algorithm.plan(task).cached


def embed(sources: Sources, model: Model, most: int | None) -> Sequence[Features]:
    """`Embed`, on these sources."""
    pairs = [_sample(*pair, most) for pair in zip(sources.train, sources.validation, strict=True)]
    spec, sets = model.spec, [images for pair in pairs for images in pair]
    log.info(
        "Features of %s from %s%s",
        count(sum(map(len, sets)), "image"),
        spec.backbone,
        ", in grey" if spec.grey else "",
    )
    rows = features(model, "encoder", spec.depths["encoder"], sets)

    def examples(images: Images) -> Examples:
        return Examples(spec.head.reads(np.stack([rows[d] for d in images.digests.tolist()])), images.labels)

    return [Features(examples(train), examples(validation)) for train, validation in pairs]


def _sample(train: Images, validation: Images, most: int | None) -> tuple[Images, Images]:
    """The images with the least digests, which are the same for every seed and so share the cache."""
    last = np.sort(np.concatenate([train.digests, validation.digests]))[:most][-1]
    first, second = (each.take(each.digests <= max(last, each.digests.min())) for each in (train, validation))
    return first, second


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
            passes.gather(passes.verdict, model, images, read, domain=np.array(i, np.int32)).features
            for i, images in enumerate(sets)
        ]

    bank = [Examples(z, images.labels) for z, images in zip(of(train), train, strict=True)]
    return dataclasses.replace(model, reference=Reference.of(bank, of(validation), trial))
