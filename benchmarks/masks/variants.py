"""The objectives that were tried for DISPEL's generator, and their training on frozen features.

As in the `cpu` preset, only the generator's last layer trains, and source validation picks the step.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dgjax.nets import gumbel, heads
from dgjax.nets.heads import Dense

ROUNDS, STEPS_PER_ROUND, BATCH_SIZE, LR, TAU = 10, 100, 128, 1e-3, 0.1
BUDGET_WEIGHT = 10.0


class Rows(NamedTuple):
    """Images, as the two frozen networks see them."""

    features: np.ndarray  # from the base's encoder
    style: np.ndarray  # from the generator's backbone
    labels: np.ndarray


class Variant(NamedTuple):
    trains: Literal["mask", "head", "wide head"]  # a wide head also reads the generator's backbone
    target: Literal["agreement", "labels"]  # agreement is with the base's prediction on the clean image
    budget: float | None = None  # the share of its features that each image should keep
    restyled: bool = False  # half of the training images are restyled


def logits(variant: Variant, layer: Dense, head: Dense, rows: Rows, key: Array | None = None) -> Array:
    """With a key the mask is drawn, as in training. Without, it is the probability of keeping."""
    if variant.trains == "head":
        return heads.dense(layer, jnp.asarray(rows.features))
    if variant.trains == "wide head":
        return heads.dense(layer, jnp.concatenate([rows.features, rows.style], -1))
    a = heads.dense(layer, jnp.asarray(rows.style))
    mask = gumbel.infer(a, "expected", TAU, samples=1) if key is None else gumbel.sample(key, a, TAU)
    return heads.dense(head, mask * rows.features)


def loss(variant: Variant, layer: Dense, head: Dense, rows: Rows, targets: Array, key: Array) -> Array:
    value = optax.softmax_cross_entropy(logits(variant, layer, head, rows, key), targets).mean()
    if variant.budget is None:
        return value
    kept = gumbel.infer(heads.dense(layer, jnp.asarray(rows.style)), "expected", TAU, samples=1).mean(-1)
    return value + BUDGET_WEIGHT * jnp.mean((kept - variant.budget) ** 2)


def correct(variant: Variant, layer: Dense, head: Dense, rows: Rows) -> np.ndarray:
    return np.asarray(logits(variant, layer, head, rows)).argmax(-1) == rows.labels


def join(sets: Sequence[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*sets, strict=True)))


def fit(
    variant: Variant, head: Dense, clean: Rows, restyled: Rows | None, validation: Sequence[Rows], seed: int
) -> Dense:
    """The trained layer. `restyled` holds the images of `clean`, in the same order."""
    base = jax.nn.softmax(heads.dense(head, jnp.asarray(clean.features)))
    targets = base if variant.target == "agreement" else jax.nn.one_hot(clean.labels, base.shape[-1])
    train = clean
    if variant.restyled:
        assert restyled is not None
        train, targets = join([clean, restyled]), jnp.concatenate([targets, targets])
    layer_key, key = jax.random.split(jax.random.key(seed))
    layer = _initial(variant, layer_key, head, clean)
    state, layers = (layer, optax.adam(LR).init(layer)), []
    for keys in jax.random.split(key, (ROUNDS, STEPS_PER_ROUND)):
        state = _round(variant, state, head, train, targets, keys)
        layers.append(state[0])
    return max(layers, key=lambda each: np.mean([correct(variant, each, head, v).mean() for v in validation]))


def _initial(variant: Variant, key: Array, head: Dense, rows: Rows) -> Dense:
    """A generator starts at random, and either head as the base's."""
    if variant.trains == "mask":
        return heads.init_dense(key, rows.style.shape[-1], rows.features.shape[-1])
    added = rows.style.shape[-1] * (variant.trains == "wide head")
    return head | {"kernel": jnp.pad(head["kernel"], ((0, added), (0, 0)))}


@functools.partial(jax.jit, static_argnums=0)
def _round(variant: Variant, state: tuple, head: Dense, train: Rows, targets: Array, keys: Array) -> tuple:
    def step(state: tuple, key: Array) -> tuple[tuple, None]:
        (layer, optimizer), (batch_key, mask_key) = state, jax.random.split(key)
        at = jax.random.randint(batch_key, (BATCH_SIZE,), 0, len(targets))
        batch = Rows(*(column[at] for column in train))
        grads = jax.grad(loss, 1)(variant, layer, head, batch, targets[at], mask_key)
        updates, optimizer = optax.adam(LR).update(grads, optimizer)
        return (optax.apply_updates(layer, updates), optimizer), None

    return jax.lax.scan(step, state, keys)[0]
