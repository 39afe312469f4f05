"""EfficientNet and EfficientNetV2 (Tan and Le, 2019 and 2021), and MobileNetV3 (Howard et al., 2019).

All are stages of inverted residual units. A block of ours holds the stages that share a resolution.
"""

import dataclasses
import re
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax

from dgjax.nets import ops
from dgjax.nets.layers import ACTIVATIONS, HE_NORMAL, Chain, Conv, Dense, Mode, Shapes, numbered

Strides = dict[int, tuple[int, ...]]  # of each stage's first unit, by the number of stages


class Unit(NamedTuple):
    """The channels of a unit's parts, in the order in which they run. A part that it lacks has none."""

    expand: int
    depthwise: int
    squeeze: int
    project: int
    size: int  # of the depthwise kernel, or else of the expansion's

    @classmethod
    def read(cls, shapes: Shapes, prefix: str) -> "Unit":
        own = {name.removeprefix(prefix): shapes[name] for name in sorted(shapes) if name.startswith(prefix)}
        kernels = {name: shape for name, shape in own.items() if len(shape) == 4}
        convs = [shape for name, shape in kernels.items() if not re.search(r"fc\d|se\.", name)]
        squeeze = sum(shape[0] for name, shape in kernels.items() if re.search("fc1|conv_reduce", name))
        depthwise = sum(shape[0] for shape in convs if shape[1] == 1)
        plain = [shape[0] for shape in convs if shape[1] > 1]
        if len(plain) == 1:
            plain = [0, *plain] if depthwise else [*plain, 0]
        expand, project = plain
        return cls(expand, depthwise, squeeze if depthwise else 0, project, max(shape[2] for shape in convs))


@dataclass(frozen=True)
class EfficientNet:
    """Calling it builds the network."""

    landmark: ClassVar[str] = r"(conv_stem|1\.0\.block\.0\.0)\.weight"
    strides: ClassVar[Strides] = {6: (1, 2, 2, 2, 1, 2), 7: (1, 2, 2, 2, 1, 2, 1)}

    activation: str = "silu"
    same_padding: bool = False  # as in TensorFlow: an odd margin goes at the bottom and the right
    epsilon: float = 1e-5
    stem: int = 0  # channels
    stages: tuple[tuple[Unit, ...], ...] = dataclasses.field(default=(), repr=False)
    features: int = 0  # the channels of the last convolution
    hidden: int = 0  # the width of a dense layer after pooling

    def sized(self, shapes: Shapes) -> Self:
        if "conv_stem.weight" in shapes:
            stages = _stages(shapes, "blocks.", numbered(shapes, "blocks."))
            return self._with(shapes["conv_stem.weight"][0], stages, shapes["conv_head.weight"][0])
        _, *numbers, last = numbered(shapes, "")  # torchvision's, whose epsilon depends on the member
        net = self._with(shapes["0.0.weight"][0], _stages(shapes, "", numbers), shapes[f"{last}.0.weight"][0])
        is_b0_to_b4 = net.stages[0][0].depthwise and len(net.stages[0]) < 3
        return dataclasses.replace(net, same_padding=False, epsilon=1e-5 if is_b0_to_b4 else 1e-3)

    def _with(self, stem: int, stages: tuple[tuple[Unit, ...], ...], features: int, hidden: int = 0) -> Self:
        """An activation leaves no tensor. But the variants with ReLU alone are those that never squeeze."""
        squeezes = any(unit.squeeze for stage in stages for unit in stage)
        if squeezes == self.activation.startswith("relu") or len(stages) not in self.strides:
            raise ValueError("its units are those of another variant")
        return dataclasses.replace(self, stem=stem, stages=stages, features=features, hidden=hidden)

    def activation_of(self, stage: int) -> str:
        return self.activation

    def __call__(self) -> Chain:
        halving = [i for i, stride in enumerate(self.strides[len(self.stages)]) if stride == 2]
        spans = pairwise([0, *halving, len(self.stages)])
        blocks = [(f"layer{i}" if i else "stem", partial(Block, self, *span)) for i, span in enumerate(spans)]
        return Chain((*blocks, ("pool", partial(Pool, self))))


@dataclass(frozen=True)
class MobileNetV3(EfficientNet):
    landmark: ClassVar[str] = r"(conv_stem|1\.block\.0\.0)\.weight"
    strides: ClassVar[Strides] = {5: (2, 2, 2, 1, 2), 6: (1, 2, 2, 2, 1, 2)}  # small and large

    activation: str = "hardswish"

    def sized(self, shapes: Shapes) -> Self:
        if "conv_stem.weight" in shapes:
            *numbers, last = numbered(shapes, "blocks.")
            ends = shapes[f"blocks.{last}.0.conv.weight"][0], shapes["conv_head.weight"][0]
            return self._with(shapes["conv_stem.weight"][0], _stages(shapes, "blocks.", numbers), *ends)
        # torchvision numbers units and not stages. A hidden layer of another width is the user's own.
        _, *numbers, last = numbered(shapes, "")
        units = [Unit.read(shapes, f"{i}.") for i in numbers]
        stages = tuple(tuple(stage) for _, stage in groupby(units, lambda unit: unit.project))
        usual = 1024 if len(stages) == 5 else 1280
        hidden = usual if shapes.get("classifier.0.bias") == (usual,) else 0
        net = self._with(shapes["0.0.weight"][0], stages, shapes[f"{last}.0.weight"][0], hidden)
        return dataclasses.replace(net, same_padding=False, epsilon=1e-3)

    def activation_of(self, stage: int) -> str:
        return "relu" if stage < len(self.stages) - 3 else self.activation


def _stages(shapes: Shapes, prefix: str, numbers: list[int]) -> tuple[tuple[Unit, ...], ...]:
    stages = [f"{prefix}{number}." for number in numbers]
    return tuple(tuple(Unit.read(shapes, f"{at}{i}.") for i in numbered(shapes, at)) for at in stages)


class ConvNorm(nn.Module):
    net: EfficientNet
    features: int
    size: int = 1
    stride: int = 1
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        padding = self.size // 2
        if self.net.same_padding and self.stride == 2:
            for axis in (1, 2):
                x = ops.pad(x, axis, padding - 1 + x.shape[axis] % 2, padding)
            padding = 0
        shape = self.features, self.size, self.stride, padding
        conv = Conv(*shape, depthwise=self.depthwise, use_bias=False, kernel_init=HE_NORMAL, name="conv")
        return mode.batch_norm("bn", self.net.epsilon)(x, conv)


class InvertedResidual(nn.Module):
    net: EfficientNet
    unit: Unit
    stride: int
    activation: str

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        unit = self.unit
        activate = ACTIVATIONS[self.activation]
        y = x
        if unit.expand:
            window = (1, 1) if unit.depthwise else (unit.size, self.stride)
            y = activate(ConvNorm(self.net, unit.expand, *window, name="expand")(y, mode))
        if unit.depthwise:
            conv = ConvNorm(
                self.net, unit.depthwise, unit.size, self.stride, depthwise=True, name="depthwise"
            )
            y = activate(conv(y, mode))
        if unit.squeeze:
            y *= self._excitation(ops.mean_of_map(y))[:, None, None].astype(y.dtype)
        if unit.project:
            y = ConvNorm(self.net, unit.project, name="project")(y, mode)
        return x + y if self.stride == 1 and x.shape[-1] == y.shape[-1] else y

    def _excitation(self, means: jax.Array) -> jax.Array:
        inner, gate = (
            (nn.relu, nn.hard_sigmoid) if isinstance(self.net, MobileNetV3) else (nn.silu, nn.sigmoid)
        )
        squeezed = inner(Dense(self.unit.squeeze, name="squeeze")(means))
        return gate(Dense(means.shape[-1], name="excite")(squeezed))


class Block(nn.Module):
    """The stages from `start` up to `stop`, with the network's first or last convolution."""

    net: EfficientNet
    start: int
    stop: int

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        net = self.net
        activate = ACTIVATIONS[net.activation]
        if self.name == "stem":
            x = activate(ConvNorm(net, net.stem, 3, 2, name="first")(x, mode))
        for stage in range(self.start, self.stop):
            for i, unit in enumerate(net.stages[stage]):
                stride = 1 if i else net.strides[len(net.stages)][stage]
                name = f"unit{stage}_{i}"
                x = InvertedResidual(net, Unit(*unit), stride, net.activation_of(stage), name=name)(x, mode)
        if self.stop == len(net.stages):
            x = activate(ConvNorm(net, net.features, name="last")(x, mode))
        return x


class Pool(nn.Module):
    net: EfficientNet

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        x = ops.mean_of_map(x)
        if not self.net.hidden:
            return x
        return ACTIVATIONS[self.net.activation](Dense(self.net.hidden, name="hidden")(x))
