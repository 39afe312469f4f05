"""DISPEL's masks, from the generator's logits a. The probability of dropping a feature is p = σ(a)."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

Inference = Literal["expected", "noise_free", "threshold", "sampled"]


def relax(a: Array, noise: Array, tau: float) -> Array:
    """Eq. 1, given the difference h − h′ of its two Gumbel vectors.

    The paper's ratio of exponentials overflows at τ = 0.1. Divided through by its numerator it is
    m = σ((h − h′ − a)/τ), which does not.
    """
    return jax.nn.sigmoid((noise - a.astype(jnp.float32)) / tau)


def sample(key: Array, a: Array, tau: float) -> Array:
    """A training mask. The difference of two standard Gumbel variables (Eq. 2) is standard logistic."""
    return relax(a, jax.random.logistic(key, a.shape), tau)


def infer(a: Array, rule: Inference, tau: float, samples: int) -> Array:
    """The mask at inference, which the paper leaves open."""
    match rule:
        case "expected":
            return jax.nn.sigmoid(-a)
        case "noise_free":
            return jax.nn.sigmoid(-a / tau)
        case "threshold":
            return (a < 0).astype(jnp.float32)
        case "sampled":
            # Every image meets the same draws, so a prediction is repeatable and ignores its batch.
            with jax.ensure_compile_time_eval():  # so an export holds the draws, and no generator
                noise = jax.random.logistic(jax.random.key(0), (samples, a.shape[-1]))
            return relax(a[..., None, :], noise, tau).mean(-2)
