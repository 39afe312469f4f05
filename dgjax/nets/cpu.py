"""Convolution and max pooling for one CPU, as matrix products and plain copies.

XLA's CPU backend multiplies matrices near the processor's peak. Its gradients of a convolution's kernel and
of max pooling are several times slower than that, and it has no Winograd convolution. Most of this file is
built on one pair of linear maps, `_cut` and `_paste`, each the other's gradient. Reverse-mode derivatives of
any order work, and the gradient of a frozen kernel is dead code that is never run.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

CHUNK = 4096  # pixels whose windows stay in the cache
_IN_BOUNDS = "promise_in_bounds"


class _Grid(NamedTuple):
    """Square windows over a `height` × `width` map, `rows` × `columns` of them. A tap is a place in one."""

    height: int
    width: int
    size: int
    stride: int
    padding: int
    rows: int
    columns: int
    taps_first: bool = True


def _grid(x: jax.Array, size: int, stride: int, padding: int, taps_first: bool) -> _Grid:
    rows, columns = ((side + 2 * padding - size) // stride + 1 for side in x.shape[1:3])
    return _Grid(x.shape[1], x.shape[2], size, stride, padding, rows, columns, taps_first)


def _pixels(grid: _Grid) -> np.ndarray:
    """The pixel under each tap, or -1 in the padding: `[taps, windows]`, or else `[1, windows × taps]`."""
    i, j, row, column = np.ogrid[: grid.size, : grid.size, : grid.rows, : grid.columns]
    y = row * grid.stride + i - grid.padding
    x = column * grid.stride + j - grid.padding
    inside = (y >= 0) & (y < grid.height) & (x >= 0) & (x < grid.width)
    pixels = np.where(inside, y * grid.width + x, -1).astype(np.int32).reshape(grid.size**2, -1)
    return pixels if grid.taps_first else pixels.T.reshape(1, -1)


def _readers(grid: _Grid) -> np.ndarray:
    """The inverse table: column p lists the flat positions of p in `_pixels`, filled up with -1."""
    pixels = _pixels(grid).ravel()
    order = np.argsort(pixels, kind="stable")[np.count_nonzero(pixels < 0) :]
    rank = np.arange(len(order)) - np.searchsorted(pixels[order], pixels[order])
    readers = np.full((rank.max(initial=0) + 1, grid.height * grid.width), -1, np.int32)
    readers[rank, pixels[order]] = order
    return readers


def _take(x: jax.Array, rows: np.ndarray, step: int, images: int) -> jax.Array:
    """Rows of `x`, seen as `[-1, channels]`, for each image in turn, `step` rows apart. Row -1 is zeros."""
    rows = rows[..., None, :]
    index = np.maximum(rows, 0) + step * jnp.arange(images)[:, None]
    flat = x.reshape(-1, x.shape[-1])
    taken = flat.at[index.ravel()].get(mode=_IN_BOUNDS, wrap_negative_indices=False)
    if rows.min() >= 0:
        return taken
    return jnp.where(jnp.broadcast_to(rows >= 0, index.shape).reshape(-1, 1), taken, 0)


def unfused(fn: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    """`fn(*args)` as a loop of its own, in a branch that is always taken.

    Fused with its neighbours, a copy recomputes its input for each overlapping window and, after a reshape,
    is not vectorised: about four times slower. XLA drops a plain optimization barrier before it fuses.
    """
    once = jax.jit(fn, inline=True)  # One trace for both branches.
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, once, lambda *args: jnp.zeros_like(once.eval_shape(*args)), *args)


def fence(x: jax.Array) -> jax.Array:
    """`x`, unchanged, through an operation that XLA's library of sums and products lacks.

    XLA would hand that library the arithmetic around them too, which it runs several times slower.
    """
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)


def _linear(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., jax.Array]:
    """The linear map `x -> forward(setting, x)`, given its transpose."""
    there, back = (jax.custom_vjp(fn, nondiff_argnums=(0,)) for fn in (forward, backward))
    there.defvjp(lambda setting, x: (there(setting, x), None), lambda setting, _, g: (back(setting, g),))
    back.defvjp(lambda setting, x: (back(setting, x), None), lambda setting, _, g: (there(setting, g),))
    return there


def _copy_out(grid: _Grid, x: jax.Array) -> jax.Array:
    """NHWC images to their windows, `[taps, N, windows, C]`, or else `[1, N, windows × taps, C]`."""
    pixels = _pixels(grid)
    windows = unfused(lambda x: _take(x, pixels, grid.height * grid.width, len(x)), x)
    return windows.reshape(len(pixels), len(x), pixels.shape[1], x.shape[-1])


def _add_back(grid: _Grid, windows: jax.Array) -> jax.Array:
    """Sums windows into images. Each pixel reads its own terms, as a scatter would use only one core."""
    _, images, length, channels = windows.shape
    readers = _readers(grid)
    rows = np.where(readers < 0, -1, readers // length * (images * length) + readers % length)
    x = unfused(lambda windows: total([_take(windows, row, length, images) for row in rows]), windows)
    return x.reshape(images, grid.height, grid.width, channels)


def total(terms: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


_cut = _linear(_copy_out, _add_back)
_paste = _linear(_add_back, _copy_out)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def windowed_conv(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    """Any square convolution, as one product of the windows with the kernel (im2col)."""
    grid = _grid(x, len(kernel), stride, padding, taps_first=False)
    windows = x if (grid.size, stride, padding) == (1, 1, 0) else _cut(grid, x)
    length = math.prod(kernel.shape[:-1])
    features = kernel.shape[-1]
    y = windows.reshape(-1, length) @ kernel.reshape(length, features)
    return y.reshape(len(x), grid.rows, grid.columns, features)


def _evaluation(terms: int) -> np.ndarray:
    """A polynomial's values at five points and ∞. The usual 0, ±1, ±2 would double the rounding error."""
    points = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
    return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])


# Winograd's F(4, 3) by Toom-Cook: four outputs of a filter of three taps, from six products.
_WINOGRAD = {"input": np.linalg.inv(_evaluation(6)).T, "kernel": _evaluation(3), "output": _evaluation(4).T}


def _transform(name: str) -> np.ndarray:
    """The same along both axes of a flattened tile."""
    return np.kron(_WINOGRAD[name], _WINOGRAD[name]).astype(np.float32)


# Autodiff would leave the transposition to the product, which sends it to a slower library.
_mix = _linear(
    lambda name, x: _transform(name) @ x,
    lambda name, x: np.ascontiguousarray(_transform(name).T) @ x,
)


@functools.partial(jax.jit, inline=True)
def winograd_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution with stride and padding 1, as Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

    A 4×4 tile of the output takes 36 multiplications for each pair of channels, instead of 144.
    """
    images, height, width, channels = x.shape
    features = kernel.shape[-1]
    rows = math.ceil(height / 4)
    columns = math.ceil(width / 4)
    tiles = _cut(_Grid(height, width, 6, 4, 1, rows, columns), x)
    tiles = _mix("input", tiles.reshape(36, -1)).reshape(36, -1, channels)
    weights = _mix("kernel", kernel.reshape(9, -1)).reshape(36, channels, features)
    y = _mix("output", (tiles @ weights).reshape(36, -1))
    return _paste(_Grid(height, width, 4, 4, 0, rows, columns), y.reshape(16, images, -1, features))


def xla_conv(x: jax.Array, kernel: jax.Array, strides: tuple[int, int], padding: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    margins = [(padding, padding)] * 2
    groups = x.shape[3] // kernel.shape[2]
    return jax.lax.conv_general_dilated(x, kernel, strides, margins, None, None, layout, groups)


@jax.custom_vjp
def stem_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A ResNet's first convolution. XLA's own is the quicker, unless a gradient needs the windows anyway."""
    return xla_conv(x, kernel, (2, 2), 3)


stem_conv.defvjp(
    lambda *args: jax.vjp(lambda *args: windowed_conv(*args, 2, 3), *args), lambda pull, g: pull(g)
)


@jax.custom_vjp
def narrow_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution with stride and padding 1, for few output channels and a few images at a time.

    It is Winograd's F(4, 3) down strips of four rows, and im2col along them, so that copies move long runs.
    """
    images, height, width, _ = x.shape
    weights = _strip_weights(kernel)
    size = chunk_size(x, CHUNK)

    def convolve(start: jax.Array) -> jax.Array:
        return _output_rows(_strip_windows(x, start, size) @ weights, width)

    y = jax.lax.map(convolve, jnp.arange(0, images, size))
    return y.reshape(images, -1, width, kernel.shape[-1])[:, :height]


def _narrow_backward(inputs: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both gradients are products with the windows of `g`, whose taps meet the kernel's in reverse."""
    x, kernel = inputs
    images, height, width, channels = x.shape
    weights, to_kernel = jax.vjp(lambda kernel: _strip_weights(kernel[::-1, ::-1].swapaxes(2, 3)), kernel)
    size = chunk_size(x, CHUNK)

    def gradients(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        windows = _strip_windows(g, start, size)
        strips = _strips(_WINOGRAD["output"].T, x, start, size, margin=0).reshape(6, -1, channels)
        return _output_rows(windows @ weights, width), jnp.einsum("apc,apk->ack", strips, windows)

    of_x, of_weights = jax.lax.map(gradients, jnp.arange(0, images, size))
    (of_kernel,) = to_kernel(of_weights.sum(0).swapaxes(1, 2))
    return of_x.reshape(images, -1, width, channels)[:, :height], of_kernel


narrow_conv.defvjp(lambda x, kernel: (narrow_conv(x, kernel), (x, kernel)), _narrow_backward)


def _combine(matrix: np.ndarray, terms: list[jax.Array], axis: int) -> jax.Array:
    """`matrix @ terms`, along a new `axis`. For so small a matrix, one fused loop beats a product."""
    columns = matrix.astype(np.float32).T.reshape(len(terms), -1, *[1] * (terms[0].ndim - axis))
    return total([jnp.expand_dims(term, axis) * column for term, column in zip(terms, columns, strict=True)])


def _strip_weights(kernel: jax.Array) -> jax.Array:
    return _combine(_WINOGRAD["kernel"], list(kernel.reshape(3, -1, kernel.shape[-1])), 0)


def _output_rows(products: jax.Array, width: int) -> jax.Array:
    return _combine(_WINOGRAD["output"], list(products.reshape(6, -1, width * products.shape[-1])), 1)


def _strips(matrix: np.ndarray, x: jax.Array, start: jax.Array, size: int, margin: int) -> jax.Array:
    """`matrix` times the rows of each strip, in `size` images from `start` on, with a margin of zeros."""
    missing = -x.shape[1] % 4
    margins = (0, 0), (margin, margin + missing), (margin, margin), (0, 0)
    end = x.shape[1] + missing - 3

    def padded(x: jax.Array, start: jax.Array) -> jax.Array:
        return jnp.pad(jax.lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False), margins)

    def transformed(x: jax.Array) -> jax.Array:
        return _combine(matrix, [jax.lax.slice_in_dim(x, i, i + end, 4, 1) for i in range(len(matrix.T))], 0)

    x = unfused(padded, x, start)
    return unfused(transformed, x.reshape(*x.shape[:2], -1))


def _strip_windows(x: jax.Array, start: jax.Array, size: int) -> jax.Array:
    """`[6, pixels, 3 × channels]`: each pixel of the transformed strips, between its two neighbours."""
    _, _, width, channels = x.shape
    strips = _strips(_WINOGRAD["input"], x, start, size, margin=1).reshape(-1, (width + 2) * channels)

    def copy(strips: jax.Array) -> jax.Array:
        starts = channels * (jnp.arange(len(strips))[:, None] * (width + 2) + jnp.arange(width))
        runs = jax.lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
        return jax.lax.gather(strips.ravel(), starts.reshape(-1, 1), runs, (3 * channels,), mode=_IN_BOUNDS)

    return unfused(copy, strips).reshape(6, -1, 3 * channels)


def chunk_size(x: jax.Array, pixels: int) -> int:
    """The most images that divide the batch evenly and have up to `pixels` in all, or else one."""
    images, height, width, _ = x.shape
    return max(n for n in range(1, max(pixels // (height * width), 1) + 1) if images % n == 0)


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def max_pool(x: jax.Array, size: int, stride: int, padding: int) -> jax.Array:
    """Its gradient goes to the first maximum of each window, as in XLA and PyTorch."""
    return _max_pool(_grid(x, size, stride, padding, taps_first=True), x)


def _taps(grid: _Grid, x: jax.Array) -> list[jax.Array]:
    """Each tap of every window. One in the padding repeats a pixel of its window, so changes no maximum."""
    pixels = _pixels(grid)
    pixels = np.where(pixels < 0, pixels.max(0), pixels)
    return [_take(x, tap, grid.height * grid.width, len(x)) for tap in pixels]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_pool(grid: _Grid, x: jax.Array) -> jax.Array:
    y = unfused(lambda x: functools.reduce(jnp.maximum, _taps(grid, x)), x)
    return y.reshape(len(x), grid.rows, grid.columns, x.shape[-1])


def _max_pool_forward(grid: _Grid, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Keeps one byte for each output, the tap that won, instead of the input."""
    real = _pixels(grid) >= 0

    def winners(x: jax.Array, y: jax.Array) -> jax.Array:
        y = y.reshape(-1, y.shape[-1])
        winner = jnp.zeros(y.shape, jnp.int8)
        for tap, values in reversed(list(enumerate(_taps(grid, x)))):
            winner = jnp.where((values == y) & jnp.tile(real[tap], len(x))[:, None], tap, winner)
        return winner

    y = _max_pool(grid, x)
    return y, unfused(winners, *jax.lax.stop_gradient((x, y)))


def _max_pool_backward(grid: _Grid, winner: jax.Array, g: jax.Array) -> tuple[jax.Array]:
    images = len(g)
    length = grid.rows * grid.columns
    taps, windows = np.divmod(_readers(grid), length)  # A missing reader becomes tap -1, which never wins.

    def share(tap: np.ndarray, window: np.ndarray, winner: jax.Array, g: jax.Array) -> jax.Array:
        won = _take(winner, window, length, images) == jnp.tile(tap.astype(np.int8), images)[:, None]
        return jnp.where(won, _take(g, window, length, images), 0)

    x = unfused(lambda *args: total([share(*at, *args) for at in zip(taps, windows, strict=True)]), winner, g)
    return (x.reshape(images, grid.height, grid.width, g.shape[-1]),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)
