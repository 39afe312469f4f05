"""For each training image, the nearest image of its class in every source."""

from collections.abc import Sequence

import numpy as np

from dgjax.data import Images
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.model.heads import unit
from dgjax.model.linear import Examples


def matches(sources: Sequence[Images], model: Model | None, seed: int) -> list[np.ndarray]:
    """For each source, indices as `[image, source]`. Without a model, features are random."""
    random = np.random.default_rng(seed)

    def features(images: Images) -> np.ndarray:
        if model is None:
            return random.normal(size=(len(images), 16))
        return passes.features(model, images)

    sets = [Examples(features(images), images.labels) for images in sources]
    return [
        np.stack([np.arange(len(own.labels)) if other is own else nearest(own, other) for other in sets], 1)
        for own in sets
    ]


def nearest(own: Examples, other: Examples) -> np.ndarray:
    """By cosine. Where `other` lacks a class, its images take turns."""
    found = np.arange(len(own.labels)) % len(other.labels)
    for label in np.intersect1d(own.labels, other.labels):
        rows, candidates = np.flatnonzero(own.labels == label), np.flatnonzero(other.labels == label)
        directions = unit(other.features[candidates].astype(np.float64))
        for some in np.array_split(rows, len(rows) // 1024 + 1):  # which bounds the memory
            found[some] = candidates[(own.features[some] @ directions.T).argmax(1)]
    return found
