"""ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2024), as the transformers library has them.

Blocks pass on tokens, `[N, 1 + patches, width]`, with the class token first.
"""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dgjax.nets.layers import Chain, Conv, Dense

_SMALL_NOISE = nn.initializers.normal(0.02)


@dataclass(frozen=True)
class ViT:
    """The defaults are DINOv2's. Calling it builds the network."""

    width: int
    depth: int
    heads: int
    patch: int = 14
    grid: int = 37  # patches along a side of the stored position embeddings
    layer_scale: bool = True
    epsilon: float = 1e-6
    concat: bool = False  # the features are the class token and then the mean patch token

    def __call__(self) -> Chain:
        layers = ((f"layer{i}", partial(Layer, self)) for i in range(self.depth))
        return Chain((("stem", partial(Stem, self)), *layers, ("pool", partial(Pool, self))))


def bicubic(source: int, size: int) -> np.ndarray:
    """PyTorch's bicubic resizing as a `[size, source]` matrix. `jax.image.resize` has another kernel."""
    a = -0.75
    centres = (np.arange(size) + 0.5) * source / size - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = abs(taps - centres[:, None])
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("yt,yts->ys", weights, np.eye(source)[taps.clip(0, source - 1)]).astype(np.float32)


class Stem(nn.Module):
    vit: ViT

    @nn.compact
    def __call__(self, x: jax.Array, train_bn: int) -> jax.Array:
        width, patch, grid = self.vit.width, self.vit.patch, self.vit.grid
        x = Conv(width, patch, patch, padding=0, name="projection")(x)
        token = self.param("cls_token", _SMALL_NOISE, (1, 1, width))
        positions = self.param("position_embeddings", _SMALL_NOISE, (1, 1 + grid**2, width))
        rows, columns = (bicubic(grid, side) for side in x.shape[1:3])
        stored = positions[0, 1:].reshape(grid, grid, width)
        x += jnp.einsum("yh,hwc,xw->yxc", rows, stored, columns, precision="highest").astype(x.dtype)
        first = jnp.broadcast_to(token + positions[:, :1], (x.shape[0], 1, width)).astype(x.dtype)
        return jnp.concatenate([first, x.reshape(x.shape[0], -1, width)], 1)


class Layer(nn.Module):
    vit: ViT

    @nn.compact
    def __call__(self, x: jax.Array, train_bn: int) -> jax.Array:
        x += self._scaled("1", self._attention(_norm(self.vit, "norm1", x)))
        hidden = Dense(4 * self.vit.width, name="fc1")(_norm(self.vit, "norm2", x))
        hidden *= (1 + jax.lax.erf(hidden * 0.5**0.5)) / 2  # the exact GELU
        return x + self._scaled("2", Dense(self.vit.width, name="fc2")(hidden))

    def _attention(self, x: jax.Array) -> jax.Array:
        width, heads = self.vit.width, self.vit.heads
        q, k, v = (
            Dense(width, name=name)(x).reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        scores = jnp.matmul(
            q * (width // heads) ** -0.5, k.swapaxes(2, 3), preferred_element_type=jnp.float32
        )
        mixed = jax.nn.softmax(scores).astype(x.dtype) @ v
        return Dense(width, name="out")(mixed.swapaxes(1, 2).reshape(x.shape))

    def _scaled(self, suffix: str, y: jax.Array) -> jax.Array:
        if not self.vit.layer_scale:
            return y
        return y * self.param(f"layer_scale{suffix}", nn.initializers.ones, y.shape[-1:]).astype(y.dtype)


class Pool(nn.Module):
    vit: ViT

    @nn.compact
    def __call__(self, x: jax.Array, train_bn: int) -> jax.Array:
        if not self.vit.concat:
            return _norm(self.vit, "norm", x[:, 0])
        x = _norm(self.vit, "norm", x)
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1)


def _norm(vit: ViT, name: str, x: jax.Array) -> jax.Array:
    return nn.LayerNorm(vit.epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(x)
