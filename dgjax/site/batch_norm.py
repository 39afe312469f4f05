"""AdaBN (Li et al., 2017), taken halfway: batch norm's statistics move towards those of a new site."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from dgjax.data import Images
from dgjax.data.batches import Reader
from dgjax.model import Model, Tree

BATCH = 32
SITE_SHARE = 0.5


def with_site_statistics(model: Model, images: Images) -> Model:
    """Features change with the statistics, so the old reference no longer holds."""
    read = Reader(model.spec.image_size, model.spec.resize)
    size = min(BATCH, len(images))
    shuffled = np.argsort(images.digests)[: len(images) // size * size]
    weights = jax.device_put(model)
    measured = []
    for rows in shuffled.reshape(-1, size).tolist():
        batch = np.stack([read(images, row)["image"] for row in rows])
        measured.append(jax.device_get(batch_statistics(weights, batch)))

    def mix(old: np.ndarray, *new: np.ndarray) -> np.ndarray:
        return old + SITE_SHARE * (np.mean(new, 0) - old)

    stats = model.stats | {"encoder": jax.tree.map(mix, model.stats["encoder"], *measured)}
    return dataclasses.replace(model, stats=stats, reference=None)


@jax.jit
def batch_statistics(model: Model, images: jax.Array) -> Tree:
    """What the encoder's batch norm measures on one batch."""

    def measure(member: Model) -> Tree:
        def after(value: float) -> Tree:
            stats = jax.tree.map(lambda old: jnp.full_like(old, value), member.stats["encoder"])
            filled = Model(member.spec, member.params, member.stats | {"encoder": stats})
            return filled.encode(images, train_bn=True)[1]

        # An update gives (1 − m) · old + m · measured, whatever the layer's momentum m.
        return jax.tree.map(lambda zero, one: zero / (1 - one + zero), after(0), after(1))

    measured = [measure(member) for member in model.members]
    return measured[0] if len(measured) == 1 else jax.tree.map(lambda *each: jnp.stack(each), *measured)
