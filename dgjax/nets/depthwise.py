"""Depthwise convolution for CPUs, as fused sums of shifted maps. XLA's own is about 20 times slower there."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.nets.cpu import fence, total, unfused

STRIP = 64  # pixels. A longer sum compiles slowly, and is not vectorised


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def conv(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """`kernel` is `[size, size, channels]`. It computes in float32."""
    y = _conv(stride, padding, x.astype(jnp.float32), kernel.astype(jnp.float32))
    return fence(y).astype(x.dtype)


def _padded(x: Array, before: int, height: int, width: int) -> Array:
    """An update of zeros, at an offset that XLA cannot see. It would compute a pad again for every tap."""
    zeros = jnp.zeros((x.shape[0], height, width, x.shape[3]), x.dtype)
    offset = jax.lax.optimization_barrier(before)
    return jax.lax.dynamic_update_slice(zeros, x, (0, offset, offset, 0), allow_negative_indices=False)


def _correlate(x: Array, kernel: Array, stride: int) -> Array:
    """Without padding. Axes 1 and 2 of `x` slide under the first two of `kernel`, and the rest broadcast."""
    size = len(kernel)

    def under(x: Array, axis: int, tap: int) -> Array:
        return jax.lax.slice_in_dim(x, tap, x.shape[axis] - size + tap + 1, stride, axis)

    def row(i: int) -> Array:
        rows = under(x, 1, i)
        return total([under(rows, 2, j) * kernel[i, j] for j in range(size)])

    return total([row(i) for i in range(size)])


def _forward(stride: int, padding: int, x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    x = _padded(x, padding, x.shape[1] + 2 * padding, x.shape[2] + 2 * padding)
    return _correlate(x, kernel, stride), (x, kernel)


def _backward(stride: int, padding: int, inputs: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    height, width = (side - 2 * padding for side in x.shape[1:3])
    return _input_gradient(g, kernel, stride, padding, height, width), _kernel_gradient(
        x, g, len(kernel), stride
    )


def _input_gradient(g: Array, kernel: Array, stride: int, padding: int, height: int, width: int) -> Array:
    """The input is cut into squares of stride × stride. Each place in one meets its own share of taps."""
    channels = g.shape[3]
    lead = -padding % stride
    size = math.ceil((lead + len(kernel)) / stride)
    margin = lead, size * stride - lead - len(kernel)
    shares = jnp.pad(kernel, (margin, margin, (0, 0))).reshape(size, stride, size, stride, channels)
    shares = unfused(lambda shares: shares[::-1, :, ::-1].swapaxes(1, 2), shares)
    rows = math.ceil(height / stride)
    columns = math.ceil(width / stride)
    g = _padded(g, size - 1 - (padding + lead) // stride, rows + size - 1, columns + size - 1)
    if stride == 1:
        return fence(_correlate(g, shares[:, :, 0, 0], 1))
    squares = unfused(
        lambda g, shares: _correlate(g[:, :, :, None, None], shares, 1).swapaxes(2, 3), g, shares
    )
    return squares.reshape(len(g), rows * stride, columns * stride, channels)[:, :height, :width]


def _kernel_gradient(x: Array, g: Array, size: int, stride: int) -> Array:
    """A strip of rows at a time, whose pixels are summed for every tap in one fused loop."""
    _, height, width, _ = g.shape
    rows = max(n for n in range(1, max(STRIP // width, 1) + 1) if height % n == 0)

    def products(x: Array, g: Array) -> Array:
        def term(i: int, j: int) -> Array:
            window = x[:, i * stride : i * stride + size, j * stride : j * stride + size]
            return window * g[:, i : i + 1, j : j + 1]

        return total([total([term(i, j) for j in range(width)]) for i in range(rows)])

    def of_strip(start: Array) -> Array:
        inputs = jax.lax.dynamic_slice_in_dim(x, start * stride, (rows - 1) * stride + size, axis=1)
        return unfused(products, inputs, jax.lax.dynamic_slice_in_dim(g, start, rows, axis=1)).sum(0)

    return jax.lax.map(of_strip, jnp.arange(0, height, rows)).sum(0)


_conv = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(0, 1))
_conv.defvjp(_forward, _backward)
