"""Optimisers and schedules as PyTorch computes them, and freezing."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import GradientTransformation, OptState

from dgjax.model import Tree

Optimizer = Literal["adam", "adamw", "sgd"]
Schedule = Literal["constant", "cosine", "steps", "triangular"]
Frozen = Callable[[tuple[str, ...]], bool]  # takes a weight's path, such as ("encoder", "stem", …)


def direction(
    kind: Optimizer, weight_decay: float, b1: float = 0.9, b2: float = 0.999
) -> GradientTransformation:
    """An update before its learning rate, which stays outside so that a reset leaves the schedule alone.

    Decay joins the gradient before Adam or momentum, as in PyTorch. Only AdamW adds it afterwards.
    """
    decay = optax.add_decayed_weights(weight_decay)
    if kind == "sgd":
        return optax.chain(decay, optax.trace(b1, nesterov=True))
    adam = optax.scale_by_adam(b1, b2)
    return optax.chain(adam, decay) if kind == "adamw" else optax.chain(decay, adam)


def descend(
    optimizer: GradientTransformation, state: OptState, params: Tree, grads: Tree, lr: Array | float
) -> tuple[Tree, OptState]:
    """The weights and the optimiser's state after one update."""
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, optax.tree.scale(-lr, updates)), state


def factor(schedule: Schedule, step: Array, steps: int, warmup: float = 0) -> Array:
    """The share of the full learning rate to use after `step` updates of `steps`."""
    match schedule:
        case "constant":
            share = jnp.ones(())
        case "cosine":
            share = (1 + jnp.cos(jnp.pi * step / steps)) / 2
        case "steps":
            # DeepDG divides by ten after epochs 84 and 108 of 120, counted from 0.
            share = 0.1 ** jnp.sum(step >= jnp.array([steps * 85 // 120, steps * 109 // 120]))
        case "triangular":
            # LRDG makes three cycles from a hundredth of the rate, set at the start of each of 1,200 epochs.
            epoch = jnp.floor(step / (steps / 1200))
            share = 0.01 + 0.99 * (1 - jnp.abs(epoch % 400 / 200 - 1))
    return share * jnp.minimum(1, (step + 1) / (warmup + 1))


def _by_path(params: Tree, chosen: Callable[[tuple[str, ...]], Any]) -> Tree:
    return jax.tree.map_with_path(lambda path, _: chosen(tuple(entry.key for entry in path)), params)


def scale_each(
    optimizer: GradientTransformation, rate: Callable[[tuple[str, ...]], float]
) -> GradientTransformation:
    """Gives each weight its own multiple of the learning rate."""
    scale = optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, _by_path(updates, rate)))
    return optax.chain(optimizer, scale)


def freeze(optimizer: GradientTransformation, frozen: Frozen) -> GradientTransformation:
    """Keeps frozen weights exactly as they are. `masked` alone would add their raw gradient to them."""
    return optax.chain(
        optax.masked(optimizer, lambda params: _by_path(params, lambda path: not frozen(path))),
        optax.masked(optax.set_to_zero(), lambda params: _by_path(params, frozen)),
    )


def only(part: str, optimizer: GradientTransformation) -> GradientTransformation:
    """Moves one top-level part of the weights, and keeps no state for the others."""

    def update(grads: Any, state: OptState, params: Any = None) -> tuple[Tree, OptState]:
        updates, state = optimizer.update({part: grads[part]}, state, {part: params[part]})
        return optax.tree.zeros_like(grads) | dict(updates), state

    return GradientTransformation(lambda params: optimizer.init({part: dict(params)[part]}), update)


def stop_gradient(params: Tree, frozen: Frozen) -> Tree:
    """Stops gradients at frozen *weights*. They still flow through those layers into their inputs."""
    return jax.tree.map(
        lambda p, stop: jax.lax.stop_gradient(p) if stop else p, params, _by_path(params, frozen)
    )
