"""Gives a finished model its reference, from the features of a sample of its sources."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dgjax.data import Images, Sources
from dgjax.inference import passes
from dgjax.inference.features import cached_reader
from dgjax.model import Model
from dgjax.model.linear import Examples
from dgjax.model.reference import LEAST_IMAGES, HeldOut, Reference, Thresholds
from dgjax.scoring.predictions import Predictions

SAMPLE = 1200  # training images in all, and as many validation images


def with_reference(
    model: Model,
    sources: Sources,
    cached: Mapping[str, int],
    held_out: Predictions | None,
    validated: Model | None = None,
) -> Model:
    """`held_out` are predictions on sources that a model like this one was not trained on.

    If the model's head was fitted on the validation images too, `validated` is its copy that was not.
    """
    each = math.ceil(max(SAMPLE, LEAST_IMAGES * len(sources.classes)) / len(sources.names))
    train = _of_every_class(sources, each)
    validation = [images.take(np.argsort(images.digests)[:each]) for images in sources.validation]
    read = cached_reader(model, cached, [*train, *validation])

    def seen_by(model: Model, images: Images, source: int) -> HeldOut:
        found = {"logits": np.zeros((0, len(sources.classes))), "features": np.zeros((0, model.spec.width))}
        if len(images):
            found = passes.gather(passes.outputs, model, images, read, domain=np.array(source, np.int32))
        passes.require_finite(found["features"], images)
        return HeldOut(
            Predictions.of(model.spec.classes, found["logits"], groups=images.groups), found["features"]
        )

    unseen = [seen_by(validated or model, images, i) for i, images in enumerate(validation)]
    reference = Reference.of(
        [Examples(seen_by(model, images, i).features, images.labels) for i, images in enumerate(train)],
        [each.features for each in unseen],
        None if held_out is None else Thresholds.of(held_out.confidence, held_out.correct),
    )
    return dataclasses.replace(model, reference=reference and reference.with_baselines(unseen))


def _of_every_class(sources: Sources, most: int) -> Sequence[Images]:
    """Up to `most` images of each source, from its classes in turn, and enough of each class for a mean."""
    ranks = [rank_in_class(images) for images in sources.train]
    chosen = [np.argsort(rank, kind="stable")[:most] for rank in ranks]
    labels = np.concatenate([images.labels[rows] for images, rows in zip(sources.train, chosen, strict=True)])
    too_few = np.bincount(labels, minlength=len(sources.classes)) < LEAST_IMAGES
    return [
        images.take(np.union1d(rows, np.flatnonzero(too_few[images.labels] & (rank < LEAST_IMAGES))))
        for images, rows, rank in zip(sources.train, chosen, ranks, strict=True)
    ]


def rank_in_class(images: Images) -> np.ndarray:
    """Each image's place among those of its class, by digest."""
    order = np.lexsort((images.digests, images.labels))
    labels = images.labels[order]
    rank = np.empty(len(images), int)
    rank[order] = np.arange(len(images)) - np.searchsorted(labels, labels)
    return rank
