"""LRDG's mapping network: a U-Net from images to images of the same size."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dgjax.errors import ConfigError
from dgjax.nets import layers, ops
from dgjax.nets.layers import INFERENCE, Conv, Mode, Tree


@dataclass(frozen=True)
class UNet:
    """The defaults are the paper's network, with 17,267,523 parameters."""

    width: int = 64
    """Channels at full resolution. They double at each level but the lowest."""
    depth: int = 4
    """How many times the image is halved."""
    residual: bool = False
    """Return x + net(x), with an output layer of zeros, so that training starts from the identity."""

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Random (params, stats), which fit images of any size."""
        return layers.init(_Network(self), key, 2**self.depth)

    def apply(
        self,
        params: Tree,
        stats: Tree,
        x: jax.Array,
        *,
        train_bn: bool = False,
        domains: int = 1,
        remat: bool = False,
    ) -> tuple[jax.Array, Tree]:
        """The mapped NHWC images, in the dtype of `x`, and the statistics."""
        if min(x.shape[1:3]) < 2**self.depth:
            raise ConfigError(
                f"A U-Net of depth {self.depth} needs images of at least {2**self.depth} px, "
                f"not {min(x.shape[1:3])}. Lower the depth or raise the image size."
            )
        return layers.apply(_Network(self), params, stats, x, Mode(train_bn, domains), remat)


def upsample(x: jax.Array, height: int, width: int) -> jax.Array:
    """Bilinear ×2 with corners aligned, which `jax.image.resize` lacks. An odd side ends in zeros."""
    return _doubled(_doubled(x, 2, width), 1, height)


def _doubled(x: jax.Array, axis: int, padded: int) -> jax.Array:
    """Output j lies at j·(n − 1)/(2n − 1). So pixel k gives two, each leaning towards one neighbour."""
    n = x.shape[axis]
    k = np.arange(n).reshape(n, *[1] * (x.ndim - axis - 1))
    back, forth = (jnp.asarray(share / (2 * n - 1), x.dtype) for share in (k, n - 1 - k))
    before = ops.pad(x, axis, 1, -1)
    after = ops.pad(x, axis, -1, 1)
    pairs = jnp.stack([x + back * (before - x), x + forth * (after - x)], axis + 1)
    return ops.pad(jax.lax.collapse(pairs, axis, axis + 2), axis, 0, padded - 2 * n)


class _Block(nn.Module):
    channels: tuple[int, int]

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        for i, channels in enumerate(self.channels, 1):
            x = nn.relu(mode.batch_norm(f"bn{i}")(x, Conv(channels, name=f"conv{i}")))
        return x


class _Network(nn.Module):
    settings: UNet

    @nn.compact
    def __call__(self, images: jax.Array, mode: Mode = INFERENCE, remat: bool = False) -> jax.Array:
        width = self.settings.width
        depth = self.settings.depth
        residual = self.settings.residual

        def block(name: str, x: jax.Array, *channels: int) -> jax.Array:
            return layers.run_block(_Block((channels[0], channels[1]), name=name), x, mode, remat)

        x = block("in", images, width, width)
        skips = []
        for level in range(1, depth + 1):
            skips.append(x)
            channels = width * 2 ** min(level, depth - 1)
            x = block(f"down{level}", ops.max_pool(x, 2, 2, 0), channels, channels)
        for level, skip in enumerate(reversed(skips), 1):
            x = jnp.concatenate([skip, upsample(x, *skip.shape[1:3])], axis=-1)
            x = block(f"up{level}", x, skip.shape[-1], max(skip.shape[-1] // 2, width))
        start = nn.initializers.zeros if residual else None
        x = Conv(3, 1, kernel_init=start, bias_init=start, name="out")(x)
        return images + x if residual else x
