"""Layers that behave as PyTorch's do, since the pretrained weights and every reference come from there.

Weights and statistics are float32. Each layer computes in the dtype of its input.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.nets import ops

Tree = dict[str, Any]
Initializer = Callable[..., jax.Array]

EPSILON = 1e-5
MOMENTUM = 0.1


def uniform(fan_in: int) -> Initializer:
    """PyTorch's default for the weights and the bias of a new layer: U(±1/√fan_in)."""
    bound = fan_in**-0.5
    return lambda key, shape: jax.random.uniform(key, shape, jnp.float32, -bound, bound)


class Dense(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", uniform(x.shape[-1]), (x.shape[-1], self.features))
        bias = self.param("bias", uniform(x.shape[-1]), (self.features,))
        return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)


class Conv(nn.Module):
    """A square convolution. The padding is symmetric, by default half the kernel's size."""

    features: int
    size: int = 3
    stride: int = 1
    padding: int | None = None
    use_bias: bool = True
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: jax.Array, gain: jax.Array | float = 1.0) -> jax.Array:
        """`gain` multiplies each channel of the output."""
        shape = (self.size, self.size, x.shape[-1], self.features)
        default = uniform(math.prod(shape[:-1]))
        kernel = self.param("kernel", self.kernel_init or default, shape)
        y = ops.conv(x, kernel * gain, self.stride, self.size // 2 if self.padding is None else self.padding)
        if self.use_bias:
            y += (gain * self.param("bias", self.bias_init or default, (self.features,))).astype(x.dtype)
        return y


class BatchNorm(nn.Module):
    """Batch norm of `conv(x)`. Unlike Flax's own, it stores the unbiased variance."""

    @nn.compact
    def __call__(self, conv: Conv, x: jax.Array, train: bool) -> jax.Array:
        shape = (conv.features,)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        var = self.variable("batch_stats", "var", jnp.ones, shape)
        if not train:
            gain = scale * jax.lax.rsqrt(var.value + EPSILON)
            # Scale whichever is smaller, the kernel or the output. The gradient then reads that one too.
            fold = math.prod(x.shape[:-1]) // conv.stride**2 > conv.size**2 * x.shape[-1]
            y = conv(x, gain) if fold else conv(x) * gain
            return (y + (bias - gain * mean.value)).astype(x.dtype)
        y, batch_mean, batch_var = _normalise(conv(x).astype(jnp.float32), scale, bias)
        count = math.prod(y.shape[:-1])
        mean.value += MOMENTUM * (batch_mean - mean.value)
        var.value += MOMENTUM * (batch_var * (count / max(count - 1, 1)) - var.value)
        return y.astype(x.dtype)


def _normalise(y: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """scale·(y − mean)/√(var + ε) + bias, with the batch's mean and biased variance.

    The mean's gradient travels in `zero`, a vector, which spares the backward pass several sweeps over `y`.
    """
    mean = y.mean((0, 1, 2))
    centred, zero = y - jax.lax.stop_gradient(mean), mean - jax.lax.stop_gradient(mean)
    var = jnp.square(centred).mean((0, 1, 2)) - jnp.square(zero)
    gain = scale * jax.lax.rsqrt(var + EPSILON)
    return centred * gain + (bias - zero * gain), mean, var


class GlobalMean(nn.Module):
    def __call__(self, x: jax.Array, train_bn: bool) -> jax.Array:
        return x.mean((1, 2), dtype=jnp.float32)


class Chain(nn.Module):
    """Named blocks, each `(x, train_bn) -> y`, of which any slice can run alone."""

    blocks: Sequence[tuple[str, Callable[..., nn.Module]]]

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train_bn: bool = False,
        start: int = 0,
        stop: int | None = None,
        remat: bool = False,
    ) -> jax.Array:
        for name, block in self.blocks[start:stop]:
            x = run_block(block(name=name), x, train_bn, remat)
        return x


def run_block(block: nn.Module, x: Any, train_bn: bool, remat: bool) -> jax.Array:
    """With `remat`, the backward pass computes the block's inner activations again, and keeps none."""

    def call(block: nn.Module, x: Any) -> jax.Array:
        return block(x, train_bn)

    return (nn.remat(call) if remat else call)(block, x)


def init(module: nn.Module, key: jax.Array, image_size: int) -> tuple[Tree, Tree]:
    """New (params, stats). The forward pass that finds their shapes is traced and never computed."""
    with ops.stock():
        variables = module.lazy_init(key, jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32))
    return dict(variables.get("params", {})), dict(variables.get("batch_stats", {}))


def apply(
    module: nn.Module, params: Tree, stats: Tree, *args: Any, dropout_key: jax.Array | None = None
) -> tuple[jax.Array, Tree]:
    """The module's output and all of its statistics, updated or not."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    y, updated = module.apply(
        {"params": params, "batch_stats": stats}, *args, rngs=rngs, mutable="batch_stats"
    )
    return y, dict(updated.get("batch_stats", {}))
