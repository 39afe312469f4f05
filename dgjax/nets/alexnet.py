"""AlexNet in torchvision's single-tower form (Krizhevsky, 2014), up to its last hidden layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dgjax.nets import ops
from dgjax.nets.layers import Chain, Conv, Dense, Mode


class ConvBlock(nn.Module):
    features: int
    size: int = 3
    stride: int = 1
    padding: int = 1
    pool: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        x = Conv(self.features, self.size, self.stride, self.padding, name="conv")(x)
        return nn.relu(ops.max_pool(x, 3, 2, 0) if self.pool else x)


def _bins(size: int, count: int) -> np.ndarray:
    """Adaptive pooling as a matrix: row i averages positions ⌊i·size/count⌋ up to ⌈(i + 1)·size/count⌉."""
    row, position = np.ogrid[:count, :size]
    inside = (row * size // count <= position) & (position * count < (row + 1) * size)
    return inside / inside.sum(1, keepdims=True)


class DenseBlock(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        rows, columns = (jnp.asarray(_bins(size, 6), x.dtype) for size in x.shape[1:3])
        # Channels first, the order in which the pretrained weights expect the flattened map.
        x = jnp.einsum("nhwc,ih,jw->ncij", x, rows, columns).reshape(-1, x.shape[-1] * 36)
        for name in ("dense1", "dense2"):
            x = nn.Dropout(0.5, deterministic=not self.has_rng("dropout"))(x)
            x = nn.relu(Dense(4096, name=name)(x))
        return x


@dataclass(frozen=True)
class AlexNet:
    """A family of one. Calling it builds the network."""

    def __call__(self) -> Chain:
        blocks: dict[str, Callable[..., nn.Module]] = {
            "stem": partial(ConvBlock, 64, size=11, stride=4, padding=2, pool=True),
            "layer1": partial(ConvBlock, 192, size=5, padding=2, pool=True),
            "layer2": partial(ConvBlock, 384),
            "layer3": partial(ConvBlock, 256),
            "layer4": partial(ConvBlock, 256, pool=True),
            "dense": DenseBlock,
        }
        return Chain(tuple(blocks.items()))
