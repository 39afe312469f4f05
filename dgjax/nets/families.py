"""The families of networks that dgjax implements, and what timm and torchvision call them."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dgjax.errors import ConfigError
from dgjax.nets.alexnet import AlexNet
from dgjax.nets.resnet import ResNet
from dgjax.nets.vit import ViT

Colour = tuple[float, float, float]
Json = Mapping[str, Any]
Network = ResNet | ViT | AlexNet

IMAGENET_MEAN: Colour = (0.485, 0.456, 0.406)
IMAGENET_STD: Colour = (0.229, 0.224, 0.225)
HALF: Colour = (0.5, 0.5, 0.5)

SUPPORTED = (
    "From transformers, dgjax reads the model types resnet, vit, dinov2, siglip and clip. From timm and "
    "torchvision, it reads alexnet, resnet18, resnet34, resnet50, resnet101, resnet152, plain ViTs such as "
    "vit_base_patch16_224 and vit_b_16, and DINOv2s such as vit_small_patch14_dinov2."
)
_KINDS = {"resnet": ResNet, "vit": ViT, "alexnet": AlexNet}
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

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"family": type(self.network).__name__.lower()}

    @classmethod
    def from_dict(cls, fields: Json) -> "Design":
        own = {name: tuple(v) if isinstance(v, list) else v for name, v in fields["network"].items()}
        colours = colour(fields["mean"]), colour(fields["std"])
        return cls(_KINDS[fields["family"]](**own), *colours, fields["image_size"], fields["resize"])


def colour(values: Any) -> Colour:
    red, green, blue = map(float, values)
    return red, green, blue


def named(name: str) -> Design | None:
    """The architecture that timm or torchvision calls `name`, with its usual normalisation."""
    if name in RESNETS or name == "alexnet":
        return Design(RESNETS.get(name, AlexNet()))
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


def unsupported(name: str, what: str) -> ConfigError:
    return ConfigError(f"{name} has {what}, which dgjax does not implement. {SUPPORTED}")
