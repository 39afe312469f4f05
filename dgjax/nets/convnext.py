"""ConvNeXt (Liu et al., 2022) and ConvNeXt V2 (Woo et al., 2023)."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.nets import ops
from dgjax.nets.layers import Chain, Conv, Dense, Mode, Shapes, gelu, layer_norm, numbered


@dataclass(frozen=True)
class ConvNeXt:
    """Calling it builds the network."""

    landmark: ClassVar[str] = r"(stages\.0\.blocks\.0\.conv_dw|1\.0\.block\.0)\.weight"

    epsilon: float = 1e-6
    widths: tuple[int, ...] = ()  # the channels in each stage
    lengths: tuple[int, ...] = ()  # its units
    v2: bool = False  # global response normalisation takes the place of the layer scale
    last_norm: bool = True  # after pooling. It goes when a user replaces the whole head

    def sized(self, shapes: Shapes) -> Self:
        stages = [f"stages.{i}.blocks." for i in numbered(shapes, "stages.")]
        stages = stages or [f"{i}." for i in numbered(shapes, "")[1::2]]
        first_units = [
            shapes.get(f"{at}0.conv_dw.weight") or shapes[f"{at}0.block.0.weight"] for at in stages
        ]
        norm = shapes.get("head.norm.weight") or shapes.get("classifier.0.weight", ())
        return dataclasses.replace(
            self,
            widths=tuple(shape[0] for shape in first_units),
            lengths=tuple(len(numbered(shapes, stage)) for stage in stages),
            v2="stages.0.blocks.0.mlp.grn.weight" in shapes,
            last_norm=len(norm) == 1 and "classifier.0.running_mean" not in shapes,
        )

    def __call__(self) -> Chain:
        stages = [(f"layer{i + 1}", partial(Stage, self, i)) for i in range(len(self.widths))]
        return Chain((("stem", partial(Stem, self)), *stages, ("pool", partial(Pool, self))))


class Stem(nn.Module):
    net: ConvNeXt

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return layer_norm(Conv(self.net.widths[0], 4, 4, padding=0, name="conv")(x), self.net.epsilon, "norm")


class Stage(nn.Module):
    net: ConvNeXt
    index: int

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        if self.index:
            x = layer_norm(x, self.net.epsilon, "norm")
            x = Conv(self.net.widths[self.index], 2, 2, padding=0, name="conv")(x)
        for i in range(self.net.lengths[self.index]):
            x += Unit(self.net, name=f"unit{i}")(x)
        return x


class Unit(nn.Module):
    net: ConvNeXt

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        x = Conv(width, 7, depthwise=True, name="conv")(x)
        x = gelu(Dense(4 * width, name="fc1")(layer_norm(x, self.net.epsilon, "norm")))
        if self.net.v2:
            return Dense(width, name="fc2")(ResponseNorm(name="grn")(x))
        layer_scale = self.param("layer_scale", nn.initializers.constant(1e-6), (width,))
        return Dense(width, name="fc2")(x) * layer_scale.astype(x.dtype)


class ResponseNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = (self.param(name, nn.initializers.zeros, x.shape[-1:]) for name in ("scale", "bias"))
        energy = jnp.square(x.astype(jnp.float32)).sum((1, 2), keepdims=True)
        length = jnp.sqrt(energy + 1e-30)  # whose gradient must be finite for a channel of zeros
        gain = 1 + scale * length / (length.mean(-1, keepdims=True) + 1e-6)
        return (x * gain + bias).astype(x.dtype)


class Pool(nn.Module):
    net: ConvNeXt

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        x = ops.mean_of_map(x)
        return layer_norm(x, self.net.epsilon, "norm") if self.net.last_norm else x
