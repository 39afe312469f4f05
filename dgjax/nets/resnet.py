"""ResNets (He et al., 2016) as torchvision and timm lay them out, and a tiny relative."""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax

from dgjax.nets import ops
from dgjax.nets.layers import HE_NORMAL, Chain, Conv, GlobalMean, Mode


def _conv_bn(x: jax.Array, mode: Mode, suffix: str, features: int, size: int, stride: int = 1) -> jax.Array:
    conv = Conv(features, size, stride, use_bias=False, kernel_init=HE_NORMAL, name=f"conv{suffix}")
    return mode.batch_norm(f"bn{suffix}")(x, conv)


class Stem(nn.Module):
    features: int = 64

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        # ReLU commutes with a maximum, and has a quarter of the work after it.
        return nn.relu(ops.max_pool(_conv_bn(x, mode, "1", self.features, 7, 2), 3, 2, 1))


class Residual(nn.Module):
    """Two 3×3 convolutions, or a bottleneck of 1×1, 3×3 (which takes the stride) and 1×1."""

    features: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        if self.bottleneck:
            y = nn.relu(_conv_bn(x, mode, "1", self.features, 1))
            y = nn.relu(_conv_bn(y, mode, "2", self.features, 3, self.stride))
            y = _conv_bn(y, mode, "3", 4 * self.features, 1)
        else:
            y = nn.relu(_conv_bn(x, mode, "1", self.features, 3, self.stride))
            y = _conv_bn(y, mode, "2", self.features, 3)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = _conv_bn(x, mode, "_shortcut", y.shape[-1], 1, self.stride)
        return nn.relu(x + y)


class Stage(nn.Module):
    features: int
    length: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        for i in range(self.length):
            x = Residual(self.features, 1 if i else self.stride, self.bottleneck, name=f"unit{i}")(x, mode)
        return x


@dataclass(frozen=True)
class ResNet:
    """Calling it builds the network."""

    lengths: tuple[int, ...]  # the residual units in each stage
    bottleneck: bool = False

    def __call__(self) -> Chain:
        stages = [
            (f"layer{i + 1}", partial(Stage, 64 * 2**i, length, 2 if i else 1, self.bottleneck))
            for i, length in enumerate(self.lengths)
        ]
        return Chain((("stem", Stem), *stages, ("pool", GlobalMean)))


resnet18 = ResNet((2, 2, 2, 2))
resnet50 = ResNet((3, 4, 6, 3), bottleneck=True)


class Plain(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return nn.relu(_conv_bn(x, mode, "1", self.features, 3, self.stride))


def small() -> Chain:
    """Four convolutions and no shortcuts: enough for digits of 16 to 32 px, and quick to compile."""
    shapes = {"stem": (16, 1), "layer1": (32, 2), "layer2": (32, 1), "layer3": (64, 2)}
    return Chain((*((name, partial(Plain, *shape)) for name, shape in shapes.items()), ("pool", GlobalMean)))
