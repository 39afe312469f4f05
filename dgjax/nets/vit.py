"""ViT (Dosovitskiy et al., 2021), DINOv2 (Oquab et al., 2024), and the image towers of SigLIP (Zhai et al.,
2023) and CLIP (Radford et al., 2021).

They follow the transformers library. Blocks pass on tokens, `[N, tokens, width]`, any class token first.
"""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dgjax.nets.layers import Chain, Conv, Dense, Mode, gelu, layer_norm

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
    siglip: bool = False  # no class token, GELU by tanh, and pooling by attention
    mean_pool: bool = False  # the features are the mean token, as in SigLIP's classifier
    hidden: int | None = None  # the width inside each MLP, if not four times `width`
    clip: int | None = None  # the width of CLIP's last projection. Its stem has no bias, and ends in a norm
    quick_gelu: bool = False  # x·sigmoid(1.702x), as in OpenAI's CLIP
    causal: bool = False  # a token attends only to those before it, as in CLIP's text tower

    def __call__(self) -> Chain:
        layers = ((f"layer{i}", partial(Layer, self)) for i in range(self.depth))
        pool = AttentionPool if self.siglip and not self.mean_pool else Pool
        return Chain((("stem", partial(Stem, self)), *layers, ("pool", partial(pool, self))))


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
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        width = self.vit.width
        patch = self.vit.patch
        grid = self.vit.grid
        x = Conv(width, patch, patch, padding=0, use_bias=not self.vit.clip, name="projection")(x)
        if self.vit.siglip:
            return _placed(x, self.param("position_embeddings", _SMALL_NOISE, (width, grid**2)).T, grid)
        if self.vit.clip:
            token = self.param("cls_token", _SMALL_NOISE, (width,))
            positions = self.param("position_embeddings", _SMALL_NOISE, (width, 1 + grid**2)).T
            return norm(self.vit, "norm", _after_token(token, x, positions, grid))
        token = self.param("cls_token", _SMALL_NOISE, (1, 1, width))
        positions = self.param("position_embeddings", _SMALL_NOISE, (1, 1 + grid**2, width))
        return _after_token(token, x, positions[0], grid)


def _after_token(token: jax.Array, x: jax.Array, positions: jax.Array, grid: int) -> jax.Array:
    first = jnp.broadcast_to(token + positions[:1], (x.shape[0], 1, x.shape[-1])).astype(x.dtype)
    return jnp.concatenate([first, _placed(x, positions[1:], grid)], 1)


def _placed(x: jax.Array, positions: jax.Array, grid: int) -> jax.Array:
    """Maps as tokens, each plus the embedding of its position."""
    rows, columns = (bicubic(grid, side) for side in x.shape[1:3])
    stored = positions.reshape(grid, grid, -1)
    x += jnp.einsum("yh,hwc,xw->yxc", rows, stored, columns, precision="highest").astype(x.dtype)
    return x.reshape(x.shape[0], -1, x.shape[-1])


class Layer(nn.Module):
    vit: ViT

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        normed = norm(self.vit, "norm1", x)
        x += self._scaled("1", _attention(self.vit, normed, normed))
        return x + self._scaled("2", _mlp(self.vit, norm(self.vit, "norm2", x)))

    def _scaled(self, suffix: str, y: jax.Array) -> jax.Array:
        if not self.vit.layer_scale:
            return y
        return y * self.param(f"layer_scale{suffix}", nn.initializers.ones, y.shape[-1:]).astype(y.dtype)


class Pool(nn.Module):
    vit: ViT

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        if self.vit.mean_pool:
            return norm(self.vit, "norm", x).mean(1)
        if self.vit.clip:
            return Dense(self.vit.clip, use_bias=False, name="projection")(norm(self.vit, "norm", x[:, 0]))
        if not self.vit.concat:
            return norm(self.vit, "norm", x[:, 0])
        x = norm(self.vit, "norm", x)
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1)


class AttentionPool(nn.Module):
    """One learned query attends to every patch."""

    vit: ViT

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        probe = self.param("probe", _SMALL_NOISE, (1, 1, self.vit.width)).astype(x.dtype)
        x = _attention(self.vit, probe, norm(self.vit, "norm", x))[:, 0]
        return x + _mlp(self.vit, norm(self.vit, "norm2", x))


def _attention(vit: ViT, asking: jax.Array, x: jax.Array) -> jax.Array:
    q, k, v = (
        Dense(vit.width, name=name)(tokens).reshape(*tokens.shape[:2], vit.heads, -1).swapaxes(1, 2)
        for name, tokens in (("query", asking), ("key", x), ("value", x))
    )
    scores = jnp.matmul(q * q.shape[-1] ** -0.5, k.swapaxes(2, 3), preferred_element_type=jnp.float32)
    if vit.causal:
        scores = jnp.where(np.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
    # The softmax's division comes after the product, where there are fewer numbers to divide.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = (weights.astype(x.dtype) @ v / weights.sum(-1, keepdims=True)).astype(x.dtype)
    return Dense(vit.width, name="out")(mixed.swapaxes(1, 2).reshape(x.shape[0], -1, vit.width))


def _mlp(vit: ViT, x: jax.Array) -> jax.Array:
    x = Dense(vit.hidden or 4 * vit.width, name="fc1")(x)
    return Dense(vit.width, name="fc2")(_gelu(vit, x))


def _gelu(vit: ViT, x: jax.Array) -> jax.Array:
    if vit.quick_gelu:
        return x * jax.nn.sigmoid(1.702 * x)
    return jax.nn.gelu(x) if vit.siglip else gelu(x)


def norm(vit: ViT, name: str, x: jax.Array) -> jax.Array:
    return layer_norm(x, vit.epsilon, name)
