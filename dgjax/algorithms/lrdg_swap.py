"""LRDG's `form="swap"`, which is ours and is not in the paper.

The paper's U-Net M fools its frozen classifiers, while the last classifier F reads a source's cues as before.
This form differs in three ways:

1. No classifier judges M. It must make the mean image of each class the same in every source.
2. F's gradient does not reach M, so M gains nothing by hiding a cue for F.
3. F trains on M(x) + x′ − M(x′), for another image x′ of the batch. What M leaves of a cue is then drowned by
   what it took from an image of any class.

Means of pixels show only cues that look the same in all images of a class, such as a tint or a stamp.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.network import merge


def swapped(key: Array, x: Array, mapped: Array) -> Array:
    """Each mapped image, with what M removed from another. Both are `[example, source, …]`."""
    removed = jax.random.permutation(key, merge(x - mapped))
    return jax.lax.stop_gradient(mapped + removed.reshape(x.shape))


def class_mean_gap(images: Array, labels: Array) -> Array:
    """An unbiased estimate of the squared distance between two sources' means of one class, for each pixel.

    It is the mean squared distance between two images of a class across sources, less that within a source.
    """
    rows = images.reshape(labels.size, -1).astype(jnp.float32)
    lengths = (rows**2).sum(1)
    distances = (lengths[:, None] + lengths - 2 * rows @ rows.T) / rows.shape[1]
    classes = labels.ravel()
    sources = jnp.indices(labels.shape)[1].ravel()
    pairs = (classes[:, None] == classes) & ~jnp.eye(len(rows), dtype=bool)
    same_source = sources[:, None] == sources

    def mean(chosen: Array) -> Array:
        return (chosen * distances).sum() / jnp.maximum(chosen.sum(), 1)

    across, within = pairs & ~same_source, pairs & same_source
    return jnp.where(across.any() & within.any(), mean(across) - mean(within), 0)
