"""Convolution and pooling: the only operations whose implementation depends on the platform.

One CPU in float32 gets the special cases of `cpu.py`, which XLA cannot split across devices. Any CPUs get
`depthwise.py`, and GPUs `gpu.py`. Everything else gets XLA's own operations.
"""

import contextlib
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp

from dgjax.nets import cpu, depthwise, gpu

CACHED_PIXELS = 2 * 224**2  # of images whose early maps in a ResNet fit a processor's last cache

# Part of the key of JAX's caches, so a function traced in one mode is traced again in the other.
_stock = jax.make_user_context(default_value=False)


def stock() -> contextlib.AbstractContextManager[None]:
    """Whatever is traced inside uses XLA's own operations, as export and forward-mode derivatives need."""
    return _stock(True)


def portable() -> contextlib.AbstractContextManager[None]:
    """As `stock`, for `jax.export`. A depthwise convolution gets a form for CPUs beside XLA's own."""
    return _stock("portable")


def is_exported(x: jax.Array) -> bool:
    """Whether `x` is being traced for batches of any size, which cannot be compared with a number."""
    return jax.export.is_symbolic_dim(x.shape[0])


def _on_cpus() -> bool:
    return not _stock.value and jax.default_backend() == "cpu"


def _on_one_cpu() -> bool:
    return _on_cpus() and jax.device_count() == 1


def _on_gpus() -> bool:
    return not _stock.value and jax.default_backend() == "gpu"


def _special(x: jax.Array) -> bool:
    # Winograd rounds too much for 16 bits, and the copies count their rows in 32.
    return _on_one_cpu() and x.dtype == jnp.float32 and 0 < math.prod(x.shape[:-1]) < 2**25


def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    """A square convolution of NHWC maps with an HWIO kernel, which may be depthwise, in the dtype of `x`."""
    kernel = kernel.astype(x.dtype)
    is_depthwise = kernel.shape[2] < x.shape[3]
    is_stem = (*kernel.shape[:3], stride, padding) == (7, 7, 3, 2, 3)
    if is_depthwise and _on_cpus():
        return depthwise.conv(x, kernel[:, :, 0], stride, padding)
    if is_depthwise and _stock.value == "portable":
        return jax.lax.platform_dependent(
            cpu=lambda: depthwise.conv(x, kernel[:, :, 0], stride, padding),
            default=lambda: cpu.xla_conv(x, kernel, (stride, stride), padding),
        )
    if _special(x):
        return cpu.stem_conv(x, kernel) if is_stem else _conv_on_one_cpu(x, kernel, stride, padding)
    if is_stem and _on_gpus() and x.shape[1] % 2 == x.shape[2] % 2 == 0:
        return gpu.stem_conv(x, kernel)
    return cpu.xla_conv(x, kernel, (stride, stride), padding)


def _conv_on_one_cpu(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    size, _, channels, features = kernel.shape
    images, height, width, _ = x.shape
    plain = (size, stride, padding) == (3, 1, 1)
    # With few output channels, a whole batch's windows cost more to copy than to multiply.
    narrow = features < 32 or (features < 64 and channels >= 2 * features)
    if plain and narrow and images * height * width > cpu.CHUNK:
        return cpu.narrow_conv(x, kernel)
    # Winograd first transforms the kernel, which only enough whole tiles pay for.
    tiled = min(height, width) > 2 and images * height * width >= 256
    if plain and tiled and channels >= 16 and features >= 32:
        return cpu.winograd_conv(x, kernel)
    if features >= 32 or not plain:
        return cpu.windowed_conv(x, kernel, stride, padding)
    return cpu.xla_conv(x, kernel, (stride, stride), padding)


def max_pool(x: jax.Array, size: int, stride: int, padding: int) -> jax.Array:
    if _special(x):
        return cpu.max_pool(x, size, stride, padding)
    if _on_gpus():
        return gpu.max_pool(x, size, stride, padding)
    if is_exported(x):  # the ONNX converter drops a pool's own padding
        padded = pad(pad(x, 1, padding, padding, -jnp.inf), 2, padding, padding, -jnp.inf)
        return nn.max_pool(padded, window_shape=(size, size), strides=(stride, stride))
    return nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)


def fence(x: jax.Array) -> jax.Array:
    """`x`, unchanged. Before a sum on a CPU, it keeps the arithmetic that made `x` fast."""
    return cpu.fence(x) if _on_cpus() and x.dtype == jnp.float32 else x


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A CPU would copy maps to transpose them for the kernel's gradient, but not a matrix."""
    if x.ndim == 4 and _special(x):
        return cpu.windowed_conv(x, kernel[None, None], 1, 0)
    return x @ kernel


def mean_of_map(x: jax.Array) -> jax.Array:
    return fence(x).mean((1, 2), dtype=jnp.float32)


def halve(x: jax.Array) -> jax.Array:
    """The mean of each 2×2 square. An odd row or column is dropped."""
    _, height, width, channels = x.shape
    squares = x[:, : height // 2 * 2, : width // 2 * 2].reshape(-1, height // 2, 2, width // 2, 2, channels)
    return cpu.total([squares[:, :, i, :, j] for i in (0, 1) for j in (0, 1)]) / 4


def in_cache(fn: Callable[[jax.Array], jax.Array], images: jax.Array) -> jax.Array:
    """`fn`, which treats each image alone. One CPU takes a few at a time, to keep their maps in its cache."""
    if not _special(images) or math.prod(images.shape[:-1]) <= CACHED_PIXELS:
        return fn(images)
    chunks = images.reshape(-1, cpu.chunk_size(images, CACHED_PIXELS), *images.shape[1:])
    return jax.lax.collapse(jax.lax.map(fn, chunks), 0, 2)


def pad(x: jax.Array, axis: int, before: int, after: int, value: float = 0.0) -> jax.Array:
    """A negative margin cuts."""
    if not is_exported(x):
        margins = [(before, after, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
        return jax.lax.pad(x, jnp.full((), value, x.dtype), margins)
    # The ONNX converter cannot pad a batch of unknown size.
    edge = jax.lax.full_like(jax.lax.slice_in_dim(x, 0, 1, axis=axis), value)
    kept = jax.lax.slice_in_dim(x, max(-before, 0), x.shape[axis] - max(-after, 0), axis=axis)
    return jax.lax.concatenate([*[edge] * before, kept, *[edge] * after], axis)
