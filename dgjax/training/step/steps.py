"""The compiled training step: from a batch of uint8 images to the next state, over the device mesh."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.interface import Batch, Learner, Metrics, Parents, Plan, State
from dgjax.data.pixels.augment import AUGMENTATIONS, augment
from dgjax.errors import ConfigError
from dgjax.runtime import devices

Rows = dict[str, Array]  # a batch as the host reads it


def compute_dtype(plan: Plan) -> str:
    """What the networks compute in. Weights, statistics, heads, losses and masks are always float32."""
    if plan.precision == "auto":
        return "bfloat16" if devices.has_bfloat16() else "float32"
    return plan.precision


def check_divisible(name: str, plan: Plan) -> None:
    count, size = devices.mesh().size, plan.batch_size
    if size % count:
        nearest = " or ".join(str(n) for n in (size - size % count, size - size % count + count) if n)
        raise ConfigError(
            f"{name}'s batch_size of {size} does not divide over {count} devices. Set it to {nearest}."
        )


def to_batch(key: Array, rows: Rows, plan: Plan, image_size: int) -> Batch:
    """Augments on the device. Each image has its own key, so the device count changes nothing."""
    inputs = {name: array for name, array in rows.items() if name not in ("label", "frame")}
    if augmentation := AUGMENTATIONS[plan.augmentation]:

        def one(key: Array, canvas: Array, frame: Array) -> Array:
            return augment(key, canvas, frame, image_size, augmentation)

        def view(key: Array) -> Array:
            keys = jax.random.split(key, rows["label"].shape)
            return jax.vmap(jax.vmap(one))(keys, rows["image"], rows["frame"])

        inputs["image"] = view(key)
        for number in range(1, plan.views):
            inputs[f"view{number}"] = view(jax.random.fold_in(key, 2**31 + number))
    elif "image" in rows:
        inputs["image"] = rows["image"] / 255
    for name, array in inputs.items():
        if array.ndim > 3:  # images, or cached maps or tokens; finished features stay float32
            inputs[name] = array.astype(compute_dtype(plan))
    return Batch(inputs, rows["label"])


def state_shardings(learner: Learner, parents: Parents, sliced: bool) -> Any:
    """Where the state lives: whole on every device, or with each array sliced over them."""
    if not sliced:
        return devices.replicated()
    shapes = jax.eval_shape(learner.init, jax.random.key(0), parents)
    return jax.tree.map(lambda x: devices.sliced(x.shape), shapes)


def init(learner: Learner, key: Array, parents: Parents) -> State:
    """Its arrays are copies, since the state is donated and may start as a parent's own."""
    return jax.tree.map(lambda x: jnp.array(x, dtype=x.dtype, copy=True), learner.init(key, parents))


def step(
    learner: Learner, plan: Plan, image_size: int, key: Array, state: State, parents: Parents, rows: Rows
) -> tuple[State, Metrics]:
    batch_key, step_key = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(key), state.step))
    with jax.default_matmul_precision("highest"):  # for the products in a method's own loss
        return learner.step(step_key, state, parents, to_batch(batch_key, rows, plan, image_size))
