"""D-SAM's side chains of 1×1 convolutions. They take the place, and the name, of a backbone's last block."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.nets import heads
from dgjax.nets.backbones import Backbone
from dgjax.nets.layers import Tree

WIDENING = 2  # a link has this many times the channels of the map that it takes in


def width(backbone: Backbone, image_size: int) -> int:
    """The features of one chain."""
    return WIDENING * backbone.map_shapes(image_size)[-1][-1]


def init(key: Array, backbone: Backbone, image_size: int) -> Tree:
    """One chain."""
    shapes = backbone.map_shapes(image_size)
    links = {}
    carried = shapes[0][-1]
    for i, (before, after) in enumerate(pairwise(shapes)):
        join_key, shrink_key = jax.random.split(jax.random.fold_in(key, i))
        links[f"join{i}"] = heads.init_dense(join_key, carried + after[-1], WIDENING * after[-1])
        if after[0] < before[0]:
            links[f"shrink{i}"] = heads.init_dense(shrink_key, carried, carried)
        carried = WIDENING * after[-1]
    return links


def run(links: Tree, maps: Sequence[Array], key: Array | None = None, dropout: float = 0.0) -> Array:
    """One chain's features, from the maps after each block. Dropout takes whole channels."""
    x = maps[0]
    for i, taken in enumerate(maps[1:]):
        if f"shrink{i}" in links:
            side = taken.shape[1]
            stride = round(x.shape[1] / taken.shape[1])
            end = stride * (side - 1) + 1
            x = jax.lax.slice_in_dim(jax.lax.slice_in_dim(x, 0, end, stride, 1), 0, end, stride, 2)
            x = _layer(links[f"shrink{i}"], x)
        x = jnp.concatenate([x, taken], -1)
        if key is not None:
            x *= heads.dropout(jax.random.fold_in(key, i), jnp.ones_like(x[:, :1, :1]), dropout)
        x = _layer(links[f"join{i}"], x)
    return x.mean((1, 2), dtype=jnp.float32)


def _layer(layer: heads.Dense, x: Array) -> Array:
    return jax.nn.relu(heads.dense({name: array.astype(x.dtype) for name, array in layer.items()}, x))


def encode(backbone: Backbone, params: Tree, stats: Tree, x: Array, train_bn: bool) -> tuple[Array, Tree]:
    """All chains' features side by side, scaled so that a linear head averages their logits."""
    maps = []
    chains = params[backbone.blocks[-1]]
    for level in range(len(backbone.blocks) - 1):
        x, stats = backbone.apply(params, stats, x, start=level, stop=level + 1, train_bn=train_bn)
        maps.append(x)
    features = [run(chains[f"chain{i}"], maps) for i in range(len(chains))]
    return jnp.concatenate(features, -1) / len(chains), stats
