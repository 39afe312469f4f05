"""A small network from a change in a backbone's early maps to a change in the image, for style transfer."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.nets import heads, ops
from dgjax.nets.layers import Tree


def init(key: Array, maps: tuple[int, int, int], width: int, image_size: int) -> Tree:
    """Three 3×3 convolutions. The last gives each position its square of pixels, and starts at zero."""
    channels = maps[-1], width, width, 3 * math.ceil(image_size / maps[0]) ** 2
    layers = {
        f"conv{i}": heads.init_dense(jax.random.fold_in(key, i), 9 * inputs, outputs)
        for i, (inputs, outputs) in enumerate(pairwise(channels))
    }
    return layers | {"conv2": jax.tree.map(jnp.zeros_like, layers["conv2"])}


def apply(params: Tree, x: Array, image_size: int) -> Array:
    for i in range(len(params)):
        kernel = params[f"conv{i}"]["kernel"]
        bias = params[f"conv{i}"]["bias"].astype(x.dtype)
        x = ops.conv(jax.nn.relu(x) if i else x, kernel.reshape(3, 3, -1, len(bias)), 1, 1) + bias
    side = x.shape[1]
    square = math.isqrt(x.shape[-1] // 3)
    x = x.reshape(-1, side, side, square, square, 3).swapaxes(2, 3)
    x = x.reshape(-1, side * square, side * square, 3)
    return jax.image.resize(x, (len(x), image_size, image_size, 3), "bilinear")
