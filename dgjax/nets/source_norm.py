"""DSON's layer, which takes the place of each batch norm. The equations are in algorithms/dson.py."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.nets.layers import MOMENTUM, BatchNorm, Conv


class SourceNorm(BatchNorm):
    """Every array has a row for each source, and the batch's rows take turns among the sources."""

    @nn.compact
    def __call__(self, x: jax.Array, conv: Conv | None = None) -> jax.Array:
        maps = conv(x) if conv else x
        scale, bias, mix = (self.variables["params"][name] for name in ("scale", "bias", "mix"))
        y = maps.astype(jnp.float32).reshape(-1, len(scale), math.prod(maps.shape[1:3]), maps.shape[3])
        image_mean = y.mean(2)
        image_var = jnp.square(y - image_mean[:, :, None]).mean(2)
        batch_mean, batch_var = self._batch_moments(image_mean, image_var)
        shares = jax.nn.sigmoid(mix)
        mean = image_mean + shares[:, :1] * (batch_mean - image_mean)
        var = image_var + shares[:, 1:] * (batch_var - image_var)
        gain = scale * jax.lax.rsqrt(var + self.epsilon)
        y = y * gain[:, :, None] + (bias - gain * mean)[:, :, None]
        return y.astype(maps.dtype).reshape(maps.shape)

    def _batch_moments(self, image_mean: jax.Array, image_var: jax.Array) -> tuple[jax.Array, jax.Array]:
        stored_mean = self.variable("batch_stats", "mean", jnp.zeros, image_mean.shape[1:])
        stored_var = self.variable("batch_stats", "var", jnp.ones, image_var.shape[1:])
        if not self.train:
            return stored_mean.value, stored_var.value
        mean = image_mean.mean(0)
        var = (image_var + jnp.square(image_mean - mean)).mean(0)
        stored_mean.value += MOMENTUM * (mean - stored_mean.value)
        stored_var.value += MOMENTUM * (var - stored_var.value)
        return mean, var
