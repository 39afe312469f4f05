"""Terms that several objectives share."""

import jax
import jax.numpy as jnp
import optax
from jax import Array


def example_losses(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The mean over all examples and domains."""
    return example_losses(logits, labels).mean()


def risks(logits: Array, labels: Array) -> Array:
    """R_e: the mean cross-entropy of each domain."""
    return example_losses(logits, labels).mean(0)


def domain_labels(labels: Array) -> Array:
    """An example's domain is its position along the second axis."""
    return jnp.broadcast_to(jnp.arange(labels.shape[1]), labels.shape)


def class_totals(values: Array, labels: Array, classes: int) -> tuple[Array, Array]:
    """The sums of `[example, domain, …]` as `[domain, class, …]`, and how many examples each has."""
    members = jax.nn.one_hot(labels, classes)
    return jnp.einsum("edc,ed...->dc...", members, values), members.sum(0)


def mean_of_means(sums: Array, counts: Array) -> Array:
    """A mean along the last axis in which every group that has examples weighs the same."""
    return (sums / jnp.maximum(counts, 1)).sum(-1) / (counts > 0).sum(-1)


def scale_gradient(x: Array, scale: Array | float) -> Array:
    """x itself, with its gradient multiplied on the way back. A negative scale is a reversal layer."""
    fixed = jax.lax.stop_gradient(x)
    return fixed + scale * (x - fixed)


def ramp(progress: Array) -> Array:
    """DANN's schedule for a reversed gradient, 2 / (1 + exp(−10p)) − 1, from 0 to nearly 1."""
    return jnp.tanh(5 * progress)


def logit_gradients(logits: Array, labels: Array) -> Array:
    """The derivative of each example's cross-entropy in its logits."""
    return jax.nn.softmax(logits) - jax.nn.one_hot(labels, logits.shape[-1])


def mean_over_pairs(matrix: Array) -> Array:
    """The mean of a symmetric `[domain, domain]` matrix, off its diagonal."""
    return matrix[jnp.triu_indices(len(matrix), 1)].mean()


def ring(key: Array, domains: int) -> tuple[Array, Array]:
    """Pairs each domain, in a random order, with the next one round."""
    order = jax.random.permutation(key, domains)
    return order, jnp.roll(order, -1)


def negative_entropy(logits: Array) -> Array:
    """Σ p log p, in [−log C, 0], averaged over examples. Minimising it makes predictions uniform."""
    log_p = jax.nn.log_softmax(logits)
    return (jnp.exp(log_p) * log_p).sum(-1).mean()


def least_likely(logits: Array) -> Array:
    """Cross-entropy towards the class that each prediction finds least probable."""
    return cross_entropy(logits, logits.argmin(-1))


def is_zero(weight: float | Array) -> bool:
    """Whether a term may be left out of the step. Any other weight is traced."""
    return isinstance(weight, float) and weight == 0
