"""Changes of colour that hide a camera or a stain from the encoder. Each maps NHWC images in [0, 1]."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

Change = Literal["grey", "levelled"]
LUMA = (0.299, 0.587, 0.114)


def grey(images: Array) -> Array:
    luma = (images * jnp.array(LUMA, images.dtype)).sum(-1, keepdims=True)
    return jnp.broadcast_to(luma, images.shape)


def levelled(images: Array) -> Array:
    """Gives each channel of each image one mean and one contrast."""
    centred = images - images.mean((1, 2), keepdims=True)
    spread = jnp.sqrt(jnp.square(centred).mean((1, 2), keepdims=True) + 1e-4)
    return 0.5 + 0.2 * centred / spread


CHANGES = {"grey": grey, "levelled": levelled}
