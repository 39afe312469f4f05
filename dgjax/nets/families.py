"""The families of networks that dgjax implements, and what timm and torchvision call them."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgjax.errors import ConfigError, WeightsError
from dgjax.nets import layers
from dgjax.nets.alexnet import AlexNet
from dgjax.nets.convnext import ConvNeXt
from dgjax.nets.densenet import DenseNet
from dgjax.nets.efficientnet import EfficientNet, MobileNetV3
from dgjax.nets.layers import Chain, Shapes
from dgjax.nets.neck import Neck
from dgjax.nets.resnet import ResNet
from dgjax.nets.vit import ViT

Colour = tuple[float, float, float]
Json = Mapping[str, Any]
Scalable = DenseNet | EfficientNet | ConvNeXt  # their widths and depths are read from the tensors
Network = ResNet | ViT | AlexNet | Scalable

IMAGENET_MEAN: Colour = (0.485, 0.456, 0.406)
IMAGENET_STD: Colour = (0.229, 0.224, 0.225)
HALF: Colour = (0.5, 0.5, 0.5)

SUPPORTED = (
    "From transformers, dgjax reads the model types resnet, vit, dinov2, siglip and clip. From timm and "
    "torchvision, it reads alexnet, resnet18, resnet34, resnet50, resnet101, resnet152, and the plain "
    "members of DenseNet, EfficientNet, ConvNeXt, MobileNetV3, ViT and DINOv2, such as densenet121, "
    "efficientnet_b0, convnext_tiny, mobilenetv3_small_100, vit_b_16 and vit_small_patch14_dinov2."
)
_KINDS = {kind.__name__.lower(): kind for kind in (*Network.__args__, MobileNetV3)}
_SCALABLE: dict[str, Scalable] = {
    r"densenet\d+": DenseNet(),
    r"efficientnet_(b\d|l2|v2_[sml])|efficientnetv2_(b\d|[sml]|xl|rw_[tsm])": EfficientNet(),
    r"efficientnet_lite\d": EfficientNet("relu6"),
    r"mobilenetv3_(small|large)_\d+|mobilenet_v3_(small|large)": MobileNetV3(),
    r"mobilenetv3_(small|large)_minimal_100": MobileNetV3("relu"),
    r"convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|x?large|huge)": ConvNeXt(),
    r"convnext_xxlarge": ConvNeXt(epsilon=1e-5),
}
RESNETS = {
    "resnet18": ResNet((2, 2, 2, 2)),
    "resnet34": ResNet((3, 4, 6, 3)),
    "resnet50": ResNet((3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNet((3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNet((3, 8, 36, 3), bottleneck=True),
}
_VITS = {"t": (192, 12, 3), "s": (384, 12, 6), "b": (768, 12, 12), "l": (1024, 24, 16)}


@dataclass(frozen=True)
class Design:
    """A network and the input that it expects: all that a saved model needs to build it again."""

    network: Network
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    image_size: int | None = dataclasses.field(default=None, compare=False)
    resize: str | None = dataclasses.field(default=None, compare=False)
    neck: Neck | None = None

    def __call__(self) -> Chain:
        return self.neck.on(self.network()) if self.neck else self.network()

    def as_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"family": type(self.network).__name__.lower()}
        return {name: value for name, value in fields.items() if name != "neck" or value}

    @classmethod
    def from_dict(cls, fields: Json) -> "Design":
        network = _rebuilt(_KINDS[fields["family"]], fields["network"])
        neck = _rebuilt(Neck, fields["neck"]) if "neck" in fields else None
        colours = colour(fields["mean"]), colour(fields["std"])
        return cls(network, *colours, fields["image_size"], fields["resize"], neck)


def _rebuilt(kind: Callable[..., Any], fields: Json) -> Any:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return kind(**{name: frozen(value) for name, value in fields.items()})


def colour(values: Any) -> Colour:
    """One number stands for all three."""
    red, green, blue = map(float, np.broadcast_to(values, 3))
    return red, green, blue


def named(name: str) -> Design | None:
    """The architecture that timm or torchvision calls `name`, with its usual normalisation."""
    if name in RESNETS or name == "alexnet":
        return Design(RESNETS.get(name, AlexNet()))
    for pattern, network in _SCALABLE.items():
        if re.fullmatch(pattern, name):
            return Design(network)
        if isinstance(network, EfficientNet) and re.fullmatch(f"tf_({pattern})", name):
            return Design(dataclasses.replace(network, same_padding=True, epsilon=1e-3))
    if found := re.fullmatch(r"vit_(tiny|small|base|large)_patch(\d+)_(\d+|dinov2)", name):
        vit = ViT(*_VITS[found[1][0]], patch=int(found[2]))
        if found[3] == "dinov2":
            return Design(vit)
        return Design(
            dataclasses.replace(vit, grid=int(found[3]) // vit.patch, layer_scale=False), HALF, HALF
        )
    if found := re.fullmatch(r"vit_([bl])_(16|32)", name):
        return Design(
            ViT(*_VITS[found[1]], patch=int(found[2]), grid=224 // int(found[2]), layer_scale=False)
        )
    return None


def sized(network: Network, shapes: Shapes, source: str) -> dict[str, Network]:
    """The member of the network's family that lies under each prefix of a checkpoint, if any does.

    Each family has a `landmark`, a tensor that all of its members have, and reads a member in `sized`.
    """
    if not isinstance(network, Scalable):
        return {}
    found: dict[str, Network] = {}
    for landmark in shapes:
        if match := re.fullmatch(rf"((?:.*?\.)??)(?:features\.)?{network.landmark}", landmark):
            names = {name: name.removeprefix(match[1]).removeprefix("features.") for name in shapes}
            own = {names[name]: shape for name, shape in shapes.items() if name.startswith(match[1])}
            try:
                found[match[1]] = network.sized(own)
                layers.shapes(found[match[1]])  # which fails if its layers do not connect
            except (LookupError, ValueError, TypeError) as error:
                raise WeightsError(
                    f"{source} holds another variant of {type(network).__name__} than the one named, "
                    f"or one that was changed. Check its name. {SUPPORTED}"
                ) from error
    return found


def unsupported(name: str, what: str) -> ConfigError:
    return ConfigError(f"{name} has {what}, which dgjax does not implement. {SUPPORTED}")
