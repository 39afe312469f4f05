"""Layers that behave as PyTorch's do, since the pretrained weights and every reference come from there.

Weights and statistics are float32. Each layer computes in the dtype of its input.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dgjax.nets import ops

Tree = dict[str, Any]
Initializer = Callable[..., jax.Array]
Shapes = Mapping[str, tuple[int, ...]]  # of a PyTorch network's tensors, by name

EPSILON = 1e-5
MOMENTUM = 0.1
HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def gelu(x: jax.Array) -> jax.Array:
    return x * ((1 + jax.lax.erf(x * 0.5**0.5)) / 2)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "relu6": nn.relu6,
    "leaky_relu": nn.leaky_relu,
    "gelu": gelu,
    "silu": nn.silu,
    "hardswish": lambda x: x * nn.hard_sigmoid(x),  # in this form, it becomes one operation of ONNX
    "tanh": jnp.tanh,
}


def layer_norm(x: jax.Array, epsilon: float, name: str) -> jax.Array:
    return nn.LayerNorm(epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(ops.fence(x))


def numbered(names: Shapes, prefix: str) -> list[int]:
    """The numbers that follow `prefix` in the tensors' names."""
    matches = (re.match(rf"{re.escape(prefix)}(\d+)\.", name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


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
        y = ops.matmul(x, kernel.astype(x.dtype))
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
    depthwise: bool = False  # each channel has a filter of its own
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        y, bias = self.terms(x)
        return y + bias.astype(x.dtype) if self.use_bias else y

    @nn.compact
    def terms(self, x: jax.Array, gain: jax.Array | float = 1.0) -> tuple[jax.Array, jax.Array]:
        """The convolution times `gain`, and the bias. Batch norm adds that to its own, to save a pass."""
        shape = (self.size, self.size, 1 if self.depthwise else x.shape[-1], self.features)
        default = uniform(math.prod(shape[:-1]))
        kernel = self.param("kernel", self.kernel_init or default, shape)
        y = ops.conv(x, kernel * gain, self.stride, self.size // 2 if self.padding is None else self.padding)
        if not self.use_bias:
            return y, jnp.zeros(())
        return y, self.param("bias", self.bias_init or default, (self.features,))


class BatchNorm(nn.Module):
    """Batch norm of `conv(x)`, or else of `x`. Unlike Flax's own, it stores the unbiased variance."""

    train: bool
    domains: int
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, conv: Conv | None = None) -> jax.Array:
        shape = (conv.features if conv else x.shape[-1],)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        var = self.variable("batch_stats", "var", jnp.ones, shape)
        if not self.train:
            gain = scale * jax.lax.rsqrt(var.value + self.epsilon)
            y, offset = _scaled(conv, x, gain) if conv else (x * gain, 0.0)
            return (y + (bias + gain * (offset - mean.value))).astype(x.dtype)
        y, offset = conv.terms(x) if conv else (x, 0.0)
        y, means, variances = _normalise(y, scale, bias, self.domains, self.epsilon)
        count = math.prod(y.shape[:-1]) // self.domains
        # The same as one update for each domain in turn.
        weights = MOMENTUM * (1 - MOMENTUM) ** np.arange(len(means), dtype=np.float32)[::-1, None]
        mean.value += (weights * (means + offset - mean.value)).sum(0)
        var.value += (weights * (variances * (count / max(count - 1, 1)) - var.value)).sum(0)
        return y


class Mode(NamedTuple):
    """How one pass through a network runs its batch norms."""

    train: bool = False  # use the batch's statistics, and update the stored ones
    domains: int = 1  # the rows take turns among this many domains, each with batch statistics of its own
    layer: type[BatchNorm] = BatchNorm

    def batch_norm(self, name: str, epsilon: float = EPSILON) -> BatchNorm:
        return self.layer(self.train, self.domains, epsilon, name=name)


INFERENCE = Mode()


def _scaled(conv: Conv, x: jax.Array, gain: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`conv.terms(x, gain)`, by scaling the kernel or the output, whichever is smaller."""
    outputs = math.prod(x.shape[:-1]) // conv.stride**2
    if ops.is_exported(x) or outputs > conv.size**2 * x.shape[-1]:
        return conv.terms(x, gain)
    y, bias = conv.terms(x)
    return y * gain, bias


def _normalise(
    maps: jax.Array, scale: jax.Array, bias: jax.Array, domains: int = 1, epsilon: float = EPSILON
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
    gain = scale * jax.lax.rsqrt(var + epsilon)
    return (centred * spread(gain) + spread(bias - offset * gain)).astype(maps.dtype), mean, var


class GlobalMean(nn.Module):
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return ops.mean_of_map(x)


class Chain(nn.Module):
    """Named blocks, each `(x, mode) -> y`, of which any slice can run alone."""

    blocks: Sequence[tuple[str, Callable[..., nn.Module]]]

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        mode: Mode = INFERENCE,
        start: int = 0,
        stop: int | None = None,
        remat: bool = False,
    ) -> jax.Array:
        for name, block in self.blocks[start:stop]:
            x = run_block(block(name=name), x, mode, remat)
        return x


def run_block(block: nn.Module, x: Any, mode: Mode, remat: bool) -> jax.Array:
    """With `remat`, the backward pass computes the block's inner activations again, and keeps none."""

    def call(block: nn.Module, x: Any) -> jax.Array:
        return block(x, mode)

    if not remat:
        return call(block, x)
    if jax.default_backend() != "cpu":
        return nn.remat(call)(block, x)
    # XLA's CPU compiler would merge the second pass with the first, but it keeps a branch apart.
    return nn.cond(jax.lax.optimization_barrier(True), nn.remat(call), nn.remat(call), block, x)


@functools.cache
def output(network: Callable[[], nn.Module], image_size: int, stop: int | None = None) -> Any:
    """The shape of a network's output for one image, or that of its first `stop` blocks."""
    image = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    with ops.stock():
        return jax.eval_shape(lambda x: network().init_with_output(jax.random.key(0), x, stop=stop)[0], image)


@functools.cache
def shapes(network: Callable[[], nn.Module], image_size: int = 256) -> Tree:
    """The shapes of the network's `params` and `stats`."""
    params, stats = jax.eval_shape(lambda: init(network(), jax.random.key(0), image_size))
    return {"params": params, "stats": stats}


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
