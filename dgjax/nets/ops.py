"""Convolution, pooling and `jit`: the only operations whose implementation depends on the platform."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax


@contextlib.contextmanager
def stock() -> Iterator[None]:
    """Whatever is traced inside uses XLA's own operations, which lower to every platform."""
    yield


def jit(fn: Callable[..., Any], **jit_kwargs: Any) -> Any:
    """`jax.jit` with the settings that suit the platform, for a whole training or inference step."""
    return jax.jit(fn, **jit_kwargs)


def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def max_pool(x: jax.Array, window: int, stride: int, padding: int) -> jax.Array:
    return nn.max_pool(x, (window, window), (stride, stride), [(padding, padding)] * 2)
