"""Permutation importance of features, and the global mask it gives (DISPEL, section 2.2)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.model import Inputs, Model


def permutation_importance(key: Array, model: Model, z: Array, labels: Array, inputs: Inputs) -> Array:
    """For each feature k, the rise in cross-entropy when column k of `z` is shuffled over its rows.

    Cross-entropy stands in for accuracy, which one feature among hundreds seldom moves at all.
    """
    change = jax.random.permutation(key, z) - z
    logits = model.classify(z, inputs)

    def loss(logits: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def shuffled(k: Array) -> Array:
        return loss(model.spec.head.moved(model.params, z, inputs, k, change[:, k]))

    return jax.lax.map(shuffled, jnp.arange(z.shape[1]), batch_size=32) - loss(logits)


def keep_important(importance: Array, share: Array | float) -> Array:
    """Zeros for the least important `share` of the features, ones for the rest. Ties go by index."""
    rank = jnp.argsort(jnp.argsort(importance, stable=True))
    return (rank >= jnp.round(share * importance.size)).astype(jnp.float32)
