"""LoRA: "Low-Rank Adaptation of Large Language Models" (Hu et al., 2022), for any method's transformer.

    W = W₀ + A·B

Only A and B train, for the query and the value of each attention layer. They live with the optimiser, which
adds each change of A·B to W. So a method sees ordinary weights, and the saved model has them merged.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from optax import GradientTransformation, OptState

from dgjax.algorithms.core import optimizers
from dgjax.model import Tree

ADAPTED = (("query", "kernel"), ("value", "kernel"))


class LoRAState(NamedTuple):
    factors: Tree  # {"a": A, "b": B} in the place of each adapted kernel
    inner: OptState


def init(
    optimizer: GradientTransformation, params: Tree, parts: list[str], rank: int, key: Array
) -> LoRAState:
    """B is zero, so training starts from W₀."""
    factors = {}
    for i, (path, kernel) in enumerate(flatten_dict({part: params[part] for part in parts}).items()):
        if path[-2:] in ADAPTED:
            inputs, outputs = kernel.shape
            a = jax.random.normal(jax.random.fold_in(key, i), (inputs, rank)) / jnp.sqrt(inputs)
            factors[path] = {"a": a, "b": jnp.zeros((rank, outputs))}
    return LoRAState(unflatten_dict(factors), optimizer.init(params | unflatten_dict(factors)))


def descend(
    optimizer: GradientTransformation, state: LoRAState, params: Tree, grads: Tree, lr: Array | float
) -> tuple[Tree, LoRAState]:
    """As `optimizers.descend`. In the adapted parts, all other weights stay as they are."""
    old = _by_kernel(state.factors)
    slopes = flatten_dict(grads)
    chain_rule = {
        path: {"a": slopes[path] @ f["b"].T, "b": f["a"].T @ slopes[path]} for path, f in old.items()
    }
    moved, inner = optimizers.descend(
        optimizer, state.inner, params | state.factors, grads | unflatten_dict(chain_rule), lr
    )
    factors = {part: moved[part] for part in state.factors}
    weights = flatten_dict({part: params[part] for part in factors}, keep_empty_nodes=True)
    for path, new in _by_kernel(factors).items():
        weights[path] += new["a"] @ new["b"] - old[path]["a"] @ old[path]["b"]
    return moved | unflatten_dict(weights), LoRAState(factors, inner)


def _by_kernel(factors: Tree) -> dict[tuple[str, ...], Tree]:
    return flatten_dict(factors, is_leaf=lambda path, _: path[-2:] in ADAPTED)
