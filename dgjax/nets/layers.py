"""Layers that behave as PyTorch's do, since the pretrained weights and every reference come from there.

Weights and statistics are float32. Each layer computes in the dtype of its input.

`train_bn` is False for batch norm's stored statistics and True for the batch's own. A number n says that the
rows take turns among n domains, each with statistics of its own, as if it had a pass to itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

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
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", uniform(x.shape[-1]), (x.shape[-1], self.features))
        y = x @ kernel.astype(x.dtype)
        if self.use_bias:
            y += self.param("bias", uniform(x.shape[-1]), (self.features,)).astype(x.dtype)
        return y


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
    def __call__(self, conv: Conv, x: jax.Array, train: int) -> jax.Array:
        if self.has_variable("params", "mix"):
            return self._by_source(conv(x), train)
        shape = (conv.features,)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        var = self.variable("batch_stats", "var", jnp.ones, shape)
        if not train:
            gain = scale * jax.lax.rsqrt(var.value + EPSILON)
            # Scale whichever is smaller, the kernel or the output. The gradient then reads that one too.
            outputs = math.prod(x.shape[:-1]) // conv.stride**2
            fold = ops.is_exported(x) or outputs > conv.size**2 * x.shape[-1]
            y = conv(x, gain) if fold else conv(x) * gain
            return (y + (bias - gain * mean.value)).astype(x.dtype)
        y, means, variances = _normalise(conv(x), scale, bias, int(train))
        count = math.prod(y.shape[:-1]) // train
        # The same as one update for each domain in turn.
        weights = MOMENTUM * (1 - MOMENTUM) ** np.arange(len(means), dtype=np.float32)[::-1, None]
        mean.value += (weights * (means - mean.value)).sum(0)
        var.value += (weights * (variances * (count / max(count - 1, 1)) - var.value)).sum(0)
        return y

    def _by_source(self, maps: jax.Array, train: int) -> jax.Array:
        """DSON's layer (see algorithms/dson.py). Its arrays have a row for each source."""
        scale, bias, mix = (self.variables["params"][name] for name in ("scale", "bias", "mix"))
        mean, var = (self.variables["batch_stats"][name] for name in ("mean", "var"))
        y = maps.astype(jnp.float32).reshape(-1, len(scale), math.prod(maps.shape[1:3]), maps.shape[3])
        own_mean = y.mean(2)
        own_var = jnp.square(y - own_mean[:, :, None]).mean(2)
        if train:
            stored_mean = mean
            stored_var = var
            mean = own_mean.mean(0)
            var = (own_var + jnp.square(own_mean - mean)).mean(0)
            self.put_variable("batch_stats", "mean", stored_mean + MOMENTUM * (mean - stored_mean))
            self.put_variable("batch_stats", "var", stored_var + MOMENTUM * (var - stored_var))
        shares = jax.nn.sigmoid(mix)
        mean = own_mean + shares[:, :1] * (mean - own_mean)
        var = own_var + shares[:, 1:] * (var - own_var)
        gain = scale * jax.lax.rsqrt(var + EPSILON)
        return (
            (y * gain[:, :, None] + (bias - gain * mean)[:, :, None]).astype(maps.dtype).reshape(maps.shape)
        )


def _normalise(
    maps: jax.Array, scale: jax.Array, bias: jax.Array, domains: int = 1
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """scale·(y − mean)/√(var + ε) + bias, and each domain's mean and biased variance.

    Moments are taken about a constant `centre`, which spares the backward pass several sweeps over `y`.
    """
    y = maps.astype(jnp.float32)

    def average(y: jax.Array) -> jax.Array:
        if domains == 1:
            return y.mean((0, 1, 2))[None]
        return y.mean((1, 2)).reshape(-1, domains, y.shape[-1]).mean(0)

    def spread(by_domain: jax.Array) -> jax.Array:
        return (by_domain if domains == 1 else jnp.tile(by_domain, (len(y) // domains, 1)))[:, None, None]

    mean = average(y)
    # About zero, one sweep gives both moments. That loses digits, but only ones that 16 bits never had.
    centre = jax.lax.stop_gradient(mean) if maps.dtype == jnp.float32 else jnp.zeros_like(mean)
    centred = y - spread(centre)
    offset = mean - centre
    var = jnp.maximum(average(jnp.square(centred)) - jnp.square(offset), 0)
    gain = scale * jax.lax.rsqrt(var + EPSILON)
    return (centred * spread(gain) + spread(bias - offset * gain)).astype(maps.dtype), mean, var


class GlobalMean(nn.Module):
    def __call__(self, x: jax.Array, train_bn: int) -> jax.Array:
        return x.mean((1, 2), dtype=jnp.float32)


class Chain(nn.Module):
    """Named blocks, each `(x, train_bn) -> y`, of which any slice can run alone."""

    blocks: Sequence[tuple[str, Callable[..., nn.Module]]]

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train_bn: int = False,
        start: int = 0,
        stop: int | None = None,
        remat: bool = False,
    ) -> jax.Array:
        for name, block in self.blocks[start:stop]:
            x = run_block(block(name=name), x, train_bn, remat)
        return x


def run_block(block: nn.Module, x: Any, train_bn: int, remat: bool) -> jax.Array:
    """With `remat`, the backward pass computes the block's inner activations again, and keeps none."""

    def call(block: nn.Module, x: Any) -> jax.Array:
        return block(x, train_bn)

    if not remat:
        return call(block, x)
    if jax.default_backend() != "cpu":
        return nn.remat(call)(block, x)
    # XLA's CPU compiler would merge the second pass with the first, but it keeps a branch apart.
    return nn.cond(jax.lax.optimization_barrier(True), nn.remat(call), nn.remat(call), block, x)


def init(module: nn.Module, key: jax.Array, image_size: int) -> tuple[Tree, Tree]:
    """New (params, stats). The forward pass that finds their shapes is traced and never computed."""
    with ops.stock():
        variables = module.lazy_init(key, jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32))
    return dict(variables.get("params", {})), dict(variables.get("batch_stats", {}))


def apply(
    module: nn.Module,
    params: Tree,
    stats: Tree,
    x: jax.Array,
    *args: Any,
    dropout_key: jax.Array | None = None,
) -> tuple[jax.Array, Tree]:
    """The module's output and all of its statistics, updated or not."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    # By default a TPU rounds float32 operands to bfloat16, and a GPU to TF32.
    with jax.default_matmul_precision("default" if x.dtype.itemsize == 2 else "highest"):
        variables = {"params": params, "batch_stats": stats}
        y, updated = module.apply(variables, x, *args, rngs=rngs, mutable="batch_stats")
    return y, dict(updated.get("batch_stats", {}))
