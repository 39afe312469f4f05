"""A ResNet's first convolution and max pooling, in forms that a GPU runs faster than XLA's own."""

import functools
import itertools

import jax
import jax.numpy as jnp

from dgjax.nets.cpu import xla_conv


def stem_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 7×7 convolution of three channels, with stride 2 and padding 3, over even sides.

    Tensor cores want channels in eights. Each 2×2 block of pixels becomes one pixel of 16 channels, which
    makes this a 4×4 convolution with stride 1.
    """
    x = _blocks(jnp.pad(x, ((0, 0), (4, 2), (4, 2), (0, 1))))
    filters = _blocks(jnp.pad(jnp.moveaxis(kernel, 3, 0), ((0, 0), (1, 0), (1, 0), (0, 1))))
    return xla_conv(x, jnp.moveaxis(filters, 0, 3), (1, 1), 0)


def _blocks(x: jax.Array) -> jax.Array:
    images, height, width, channels = x.shape
    x = x.reshape(images, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
    return x.reshape(images, height // 2, width // 2, 4 * channels)


def max_pool(x: jax.Array, size: int, stride: int, padding: int) -> jax.Array:
    """Keeps which tap of each window won. Each pixel then reads its gradient, where XLA scatters it."""
    forward = functools.partial(_maxima, size, stride, padding)
    pool = jax.custom_vjp(lambda x: forward(x)[0])
    backward = functools.partial(_gradient, x.shape, size, stride, padding)
    pool.defvjp(lambda x: (pool(x), forward(x)[1]), backward)
    return pool(x)


def _maxima(size: int, stride: int, padding: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first maximum of each window, and its tap, row × size + column."""
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)), constant_values=-jnp.inf)

    def under(i: int, j: int) -> jax.Array:
        ends = len(x), x.shape[1] - size + i + 1, x.shape[2] - size + j + 1, x.shape[3]
        return jax.lax.slice(x, (0, i, j, 0), ends, (1, stride, stride, 1))

    y, *others = itertools.starmap(under, itertools.product(range(size), repeat=2))
    winner = jnp.zeros(y.shape, jnp.int8)
    for tap, values in enumerate(others, 1):
        winner = jnp.where(values > y, jnp.int8(tap), winner)
        y = jnp.maximum(y, values)
    return y, winner


def _gradient(
    shape: tuple[int, ...], size: int, stride: int, padding: int, winner: jax.Array, g: jax.Array
) -> tuple[jax.Array]:
    def to_pixels(windows: jax.Array, i: int, j: int) -> jax.Array:
        """Each window's value, on the stride × stride pixels that start at its tap (i, j)."""
        windows = windows.repeat(stride, 1).repeat(stride, 2)
        starts = 0, i - padding, j - padding, 0
        margins = [(s, to - s - now, 0) for s, to, now in zip(starts, shape, windows.shape, strict=True)]
        return jax.lax.pad(windows, jnp.zeros((), windows.dtype), margins)

    total = jnp.zeros(shape, g.dtype)
    for i, j in itertools.product(range(0, size, stride), repeat=2):
        row = ((jnp.arange(shape[1]) + padding) % stride + i)[:, None, None]
        column = ((jnp.arange(shape[2]) + padding) % stride + j)[:, None]
        tap = jnp.where((row < size) & (column < size), row * size + column, -1).astype(jnp.int8)
        total += jnp.where(to_pixels(winner, i, j) == tap, to_pixels(g, i, j), 0)
    return (total,)
