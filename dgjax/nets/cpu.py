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
    taken = flat.at[index.ravel()].get(mode="promise_in_bounds", wrap_negative_indices=False)
    if rows.min() >= 0:
        return taken
    return jnp.where(jnp.broadcast_to(rows >= 0, index.shape).reshape(-1, 1), taken, 0)


def _unfused(fn: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    """`fn(*args)` as a loop of its own, in a branch that is always taken.

    Fused with its neighbours, a copy recomputes its input for each overlapping window and, after a reshape,
    is not vectorised: about four times slower. XLA drops a plain optimization barrier before it fuses.
    """
    once = jax.jit(fn, inline=True)  # One trace for both branches.
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, once, lambda *args: jnp.zeros_like(once.eval_shape(*args)), *args)


def _linear(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., jax.Array]:
    """The linear map `x -> forward(setting, x)`, given its transpose."""
    there, back = (jax.custom_vjp(fn, nondiff_argnums=(0,)) for fn in (forward, backward))
    there.defvjp(lambda setting, x: (there(setting, x), None), lambda setting, _, g: (back(setting, g),))
    back.defvjp(lambda setting, x: (back(setting, x), None), lambda setting, _, g: (there(setting, g),))
    return there


def _copy_out(grid: _Grid, x: jax.Array) -> jax.Array:
    """NHWC images to their windows, `[taps, N, windows, C]`, or else `[1, N, windows × taps, C]`."""
    pixels = _pixels(grid)
    windows = _unfused(lambda x: _take(x, pixels, grid.height * grid.width, len(x)), x)
    return windows.reshape(len(pixels), len(x), pixels.shape[1], x.shape[-1])


def _add_back(grid: _Grid, windows: jax.Array) -> jax.Array:
    """Sums windows into images. Each pixel reads its own terms, as a scatter would use only one core."""
    _, images, length, channels = windows.shape
    readers = _readers(grid)
    rows = np.where(readers < 0, -1, readers // length * (images * length) + readers % length)
    x = _unfused(lambda windows: _total([_take(windows, row, length, images) for row in rows]), windows)
    return x.reshape(images, grid.height, grid.width, channels)


def _total(terms: list[jax.Array]) -> jax.Array:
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


@functools.cache
def _transform(name: str) -> np.ndarray:
    """Winograd's matrices for flattened tiles, by Toom-Cook: evaluate at five points and ∞, and interpolate.

    These points give about half the float32 rounding error of the usual 0, ±1, ±2.
    """
    points = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    matrix = {"input": np.linalg.inv(evaluate(6)).T, "kernel": evaluate(3), "output": evaluate(4).T}[name]
    return np.kron(matrix, matrix).astype(np.float32)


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
    return jax.lax.conv_general_dilated(
        x, kernel, strides, [(padding, padding)] * 2, dimension_numbers=layout
    )


@jax.custom_vjp
def narrow_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution with stride and padding 1, as im2col of so few images that it stays in the cache."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return in_chunks(lambda x: _windows(x) @ matrix, x, pixels=CHUNK).reshape(*x.shape[:-1], -1)


def _narrow_backward(inputs: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both gradients are products with the windows of `g`, whose taps meet the kernel's in reverse."""
    x, kernel = inputs
    channels = x.shape[-1]
    matrix = kernel[::-1, ::-1].swapaxes(2, 3).reshape(-1, channels)

    def gradients(x: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        windows = _windows(g)
        return windows @ matrix, x.reshape(-1, channels).T @ windows

    of_x, of_kernel = in_chunks(gradients, x, g, pixels=CHUNK)
    return of_x.reshape(x.shape), of_kernel.sum(0).reshape(channels, 3, 3, -1).transpose(1, 2, 0, 3)[
        ::-1, ::-1
    ]


narrow_conv.defvjp(lambda x, kernel: (narrow_conv(x, kernel), (x, kernel)), _narrow_backward)


def _windows(x: jax.Array) -> jax.Array:
    x = _unfused(lambda x: jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x)  # so that the copy tests nothing
    return _cut(_grid(x, 3, 1, 0, taps_first=False), x).reshape(-1, 9 * x.shape[-1])


def in_chunks(fn: Callable[..., Any], *maps: jax.Array, pixels: int) -> Any:
    """Stacks `fn` of equal parts of a batch, each of up to `pixels` or else one image."""
    images, height, width, _ = maps[0].shape
    size = max(n for n in range(1, max(pixels // (height * width), 1) + 1) if images % n == 0)
    return jax.lax.map(lambda parts: fn(*parts), [x.reshape(-1, size, *x.shape[1:]) for x in maps])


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
    y = _unfused(lambda x: functools.reduce(jnp.maximum, _taps(grid, x)), x)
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
    return y, _unfused(winners, *jax.lax.stop_gradient((x, y)))


def _max_pool_backward(grid: _Grid, winner: jax.Array, g: jax.Array) -> tuple[jax.Array]:
    images = len(g)
    length = grid.rows * grid.columns
    taps, windows = np.divmod(_readers(grid), length)  # A missing reader becomes tap -1, which never wins.

    def share(tap: np.ndarray, window: np.ndarray, winner: jax.Array, g: jax.Array) -> jax.Array:
        won = _take(winner, window, length, images) == jnp.tile(tap.astype(np.int8), images)[:, None]
        return jnp.where(won, _take(g, window, length, images), 0)

    x = _unfused(
        lambda *args: _total([share(*at, *args) for at in zip(taps, windows, strict=True)]), winner, g
    )
    return (x.reshape(images, grid.height, grid.width, g.shape[-1]),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)
