"""Dense layers, alone and stacked. They start as PyTorch's do, which every reference relies on."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array

Dense = dict[str, Array]


def init_dense(key: Array, inputs: int, outputs: int, *, bias: bool = True) -> Dense:
    """Weights and bias from U(±1/√inputs)."""
    bound = inputs**-0.5
    shapes = {"kernel": (inputs, outputs), "bias": (outputs,)} if bias else {"kernel": (inputs, outputs)}
    return {
        name: jax.random.uniform(jax.random.fold_in(key, i), shape, minval=-bound, maxval=bound)
        for i, (name, shape) in enumerate(shapes.items())
    }


def dense(layer: Dense, x: Array) -> Array:
    # A TPU would otherwise round the operands to bfloat16, and logits feed losses and masks.
    return jnp.matmul(x, layer["kernel"], precision="highest") + layer.get("bias", 0.0)


def dropout(key: Array | None, x: Array, rate: float | Array) -> Array:
    """A traced `rate` lets a search over it compile once."""
    if key is None or (isinstance(rate, int | float) and rate == 0):
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def init_mlp(key: Array, widths: Sequence[int]) -> dict[str, Dense]:
    """One dense layer between each two neighbours of `widths`."""
    return {
        f"dense{i}": init_dense(jax.random.fold_in(key, i), *sizes)
        for i, sizes in enumerate(pairwise(widths))
    }


def init_mlps(key: Array, count: int, widths: Sequence[int]) -> dict[str, Dense]:
    """Several of one shape, stacked along a first axis for `jax.vmap`. Two widths make a linear layer."""
    return jax.vmap(lambda own: init_mlp(own, widths))(jax.random.split(key, count))


def mlp(layers: dict[str, Dense], x: Array, key: Array | None = None, rate: float = 0.0) -> Array:
    """Every layer but the last is followed by dropout and ReLU."""
    for i in range(len(layers) - 1):
        x = dense(layers[f"dense{i}"], x)
        x = jax.nn.relu(dropout(None if key is None else jax.random.fold_in(key, i), x, rate))
    return dense(layers[f"dense{len(layers) - 1}"], x)


def project(layer: Dense, z: Array) -> Array:
    """ReLU, dense, ReLU: what DA-ERM puts after each of its two backbones."""
    return jax.nn.relu(dense(layer, jax.nn.relu(z)))
