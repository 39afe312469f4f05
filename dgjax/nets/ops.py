"""Convolution and pooling: the only operations whose implementation depends on the platform.

One CPU in float32 gets the special cases of `cpu.py`, which XLA cannot split across devices. GPUs get those
of `gpu.py`. Everything else gets XLA's own operations.
"""

import contextlib
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.nets import cpu, gpu

# Part of the key of JAX's caches, so a function traced in one mode is traced again in the other.
_stock = jax.make_user_context(default_value=False)


def stock() -> contextlib.AbstractContextManager[None]:
    """Whatever is traced inside uses XLA's own operations, as export and forward-mode derivatives need."""
    return _stock(True)


def _on_one_cpu() -> bool:
    return not _stock.value and jax.default_backend() == "cpu" and jax.device_count() == 1


def _on_gpus() -> bool:
    return not _stock.value and jax.default_backend() == "gpu"


def _special(x: jax.Array) -> bool:
    # Winograd rounds too much for 16 bits, and the copies count their rows in 32.
    return _on_one_cpu() and x.dtype == jnp.float32 and 0 < math.prod(x.shape[:-1]) < 2**25


def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    """A square convolution of NHWC maps with an HWIO kernel, in the dtype of `x`."""
    kernel = kernel.astype(x.dtype)
    if _special(x):
        (size, _, channels, features), (images, height, width, _) = kernel.shape, x.shape
        plain = (size, stride, padding) == (3, 1, 1)
        # Winograd first transforms the kernel, which only enough whole tiles pay for.
        tiled = min(height, width) > 2 and images * height * width >= 256
        if plain and tiled and channels >= 16 and features >= 32:
            return cpu.winograd_conv(x, kernel)
        # With fewer output channels, a whole batch's windows cost more to copy than to multiply.
        if features >= 32 or size == 1:
            return cpu.windowed_conv(x, kernel, stride, padding)
        if plain:
            return cpu.narrow_conv(x, kernel)
    stem = (*kernel.shape[:3], stride, padding) == (7, 7, 3, 2, 3)
    if _on_gpus() and stem and x.shape[1] % 2 == x.shape[2] % 2 == 0:
        return gpu.stem_conv(x, kernel)
    return cpu.xla_conv(x, kernel, (stride, stride), padding)


def max_pool(x: jax.Array, size: int, stride: int, padding: int) -> jax.Array:
    if _special(x):
        return cpu.max_pool(x, size, stride, padding)
    if _on_gpus():
        return gpu.max_pool(x, size, stride, padding)
    return nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)
