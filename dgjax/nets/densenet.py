"""DenseNet-BC (Huang et al., 2017), as torchvision and timm lay it out."""

import dataclasses
import re
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.nets import ops, resnet
from dgjax.nets.layers import Chain, Conv, GlobalMean, Mode, Shapes, numbered

_Conv = partial(Conv, use_bias=False, kernel_init=nn.initializers.he_normal())


@dataclass(frozen=True)
class DenseNet:
    """Calling it builds the network."""

    landmark: ClassVar[str] = r"denseblock1\.denselayer1\.conv\.?2\.weight"

    stem: int = 0  # channels
    growth: int = 0  # the channels that each unit adds
    lengths: tuple[int, ...] = ()  # the units in each dense block
    last_relu: bool = True

    def sized(self, shapes: Shapes) -> Self:
        growth = next(shape[0] for name, shape in shapes.items() if re.fullmatch(self.landmark, name))
        blocks = numbered(shapes, "denseblock")
        lengths = tuple(len(numbered(shapes, f"denseblock{i}.denselayer")) for i in blocks)
        return dataclasses.replace(self, stem=shapes["conv0.weight"][0], growth=growth, lengths=lengths)

    def __call__(self) -> Chain:
        stages = [(f"layer{i + 1}", partial(Stage, self, i)) for i in range(len(self.lengths))]
        return Chain((("stem", partial(resnet.Stem, self.stem)), *stages, ("pool", GlobalMean)))


class Stage(nn.Module):
    """A dense block, after the transition that halves its input."""

    net: DenseNet
    index: int

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        if self.index:
            # The paper pools after the convolution. They commute, and this leaves it a quarter of the work.
            x = ops.halve(nn.relu(mode.batch_norm("transition_bn")(x)))
            x = _Conv(x.shape[-1] // 2, 1, name="transition_conv")(x)
        for i in range(self.net.lengths[self.index]):
            x = jnp.concatenate([x, Unit(self.net.growth, name=f"unit{i}")(x, mode)], -1)
        if self.index < len(self.net.lengths) - 1:
            return x
        x = mode.batch_norm("last_bn")(x)
        return nn.relu(x) if self.net.last_relu else x


class Unit(nn.Module):
    growth: int

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        x = nn.relu(mode.batch_norm("bn1")(x))
        x = nn.relu(mode.batch_norm("bn2")(x, _Conv(4 * self.growth, 1, name="conv1")))
        return _Conv(self.growth, 3, name="conv2")(x)
