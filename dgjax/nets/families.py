"""The families of networks that dgjax implements, as timm, torchvision and transformers describe them."""

import dataclasses
import json
import math
import pathlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dgjax.errors import ConfigError
from dgjax.nets.alexnet import AlexNet
from dgjax.nets.resnet import ResNet
from dgjax.nets.text import TextTower
from dgjax.nets.vit import ViT
from dgjax.runtime.resizing import Resizing

Colour = tuple[float, float, float]
Json = Mapping[str, Any]

IMAGENET_MEAN: Colour = (0.485, 0.456, 0.406)
IMAGENET_STD: Colour = (0.229, 0.224, 0.225)
HALF: Colour = (0.5, 0.5, 0.5)

SUPPORTED = (
    "From transformers, dgjax reads the model types resnet, vit, dinov2, siglip and clip. From timm and "
    "torchvision, it reads alexnet, resnet18, resnet34, resnet50, resnet101, resnet152, plain ViTs such as "
    "vit_base_patch16_224 and vit_b_16, and DINOv2s such as vit_small_patch14_dinov2."
)
_KINDS = {"resnet": ResNet, "vit": ViT, "alexnet": AlexNet}
_RESNETS = {
    "resnet18": ResNet((2, 2, 2, 2)),
    "resnet34": ResNet((3, 4, 6, 3)),
    "resnet50": ResNet((3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNet((3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNet((3, 8, 36, 3), bottleneck=True),
}
# What a config of CLIP means where it is silent.
_CLIP_IMAGE = dict(
    hidden_size=768, num_attention_heads=12, intermediate_size=3072, patch_size=32, image_size=224
)
_CLIP_TEXT = dict(hidden_size=512, num_attention_heads=8, intermediate_size=2048)
_CLIP_TEXT |= dict(vocab_size=49408, max_position_embeddings=77)
_VITS = {"t": (192, 12, 3), "s": (384, 12, 6), "b": (768, 12, 12), "l": (1024, 24, 16)}


@dataclass(frozen=True)
class Design:
    """A network and the input that it expects: all that a saved model needs to build it again."""

    network: ResNet | ViT | AlexNet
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
    if name in _RESNETS or name == "alexnet":
        return Design(_RESNETS.get(name, AlexNet()))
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


def from_files(name: str, find: Callable[[str], pathlib.Path | None]) -> Design:
    """From the config of a timm or transformers model. `find` gives each of its files, or None."""
    config = read_json(find("config.json"))
    try:
        if "pretrained_cfg" in config:
            return _from_timm(name, config)
        network = _from_transformers(name, config)
        default = Design(network, HALF, HALF) if config["model_type"] not in ("resnet", "dinov2") else None
        return _with_processor(default or Design(network), read_json(find("preprocessor_config.json")))
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The config of {name} is not as timm or transformers writes it: {error!r}."
        ) from error


def read_json(path: pathlib.Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Save or fetch the model again.") from error


def unsupported(name: str, what: str) -> ConfigError:
    return ConfigError(f"{name} has {what}, which dgjax does not implement. {SUPPORTED}")


def _require(name: str, config: Json, **usual: Any) -> None:
    """Another value would change what the network computes, and perhaps not the shape of any weight."""
    for setting, value in usual.items():
        if config.get(setting, value) != value:
            raise unsupported(name, f"{setting}={config[setting]!r}")


def _from_timm(name: str, config: Json) -> Design:
    if (design := named(config["architecture"])) is None:
        raise unsupported(name, f"the architecture {config['architecture']}")
    pool, arguments = "token" if isinstance(design.network, ViT) else "avg", config.get("model_args", {})
    others = {k: None for k in arguments if k not in ("num_classes", "img_size") and "drop" not in k}
    _require(name, {**config, **arguments}, **others | {"global_pool": pool, "in_chans": 3})
    own = config["pretrained_cfg"]
    crop = own.get("crop_mode", "center") == "center"
    resize = Resizing(crop, own.get("crop_pct", 1) if crop else 1, own.get("interpolation") == "bicubic")
    size = arguments.get("img_size", own["input_size"])
    side = size if isinstance(size, int) else size[-1]
    return Design(design.network, colour(own["mean"]), colour(own["std"]), side, str(resize))


def _from_transformers(name: str, config: Json) -> ResNet | ViT:
    kind = config.get("model_type")
    if kind == "resnet":
        _require(name, config, hidden_act="relu", downsample_in_bottleneck=False)
        return ResNet(tuple(config["depths"]), config["layer_type"] == "bottleneck")
    if kind == "clip":
        own = _CLIP_IMAGE | config["vision_config"]
        return dataclasses.replace(
            _clip_layers(name, own, config),
            patch=own["patch_size"],
            grid=own["image_size"] // own["patch_size"],
        )
    if kind not in ("vit", "dinov2", "siglip", "siglip_vision_model"):
        raise unsupported(name, f"the model type {kind}")
    own, siglip = config.get("vision_config", config), kind.startswith("siglip")
    _require(name, own, hidden_act="gelu_pytorch_tanh" if siglip else "gelu", use_swiglu_ffn=False)
    width, patch = own.get("hidden_size", 768), own.get("patch_size", 16)  # a config omits its defaults
    hidden = int(width * own.get("mlp_ratio", 4)) if kind == "dinov2" else own.get("intermediate_size", 3072)
    return ViT(
        width,
        own.get("num_hidden_layers", 12),
        own.get("num_attention_heads", 12),
        patch,
        grid=own.get("image_size", 224) // patch,
        layer_scale=kind == "dinov2",
        epsilon=own.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
        siglip=siglip,
        hidden=None if hidden == 4 * width else hidden,
    )


def _clip_layers(name: str, own: Json, config: Json) -> ViT:
    activation = own.get("hidden_act", "quick_gelu")
    if activation not in ("quick_gelu", "gelu"):
        raise unsupported(name, f"hidden_act={activation!r}")
    return ViT(
        own["hidden_size"],
        own.get("num_hidden_layers", 12),
        own["num_attention_heads"],
        layer_scale=False,
        epsilon=own.get("layer_norm_eps", 1e-5),
        hidden=own["intermediate_size"],
        clip=config.get("projection_dim", 512),
        quick_gelu=activation == "quick_gelu",
    )


def text_tower(name: str, config: Json) -> TextTower:
    """From the config of a whole SigLIP or CLIP."""
    if config.get("model_type") == "clip":
        own = _CLIP_TEXT | config["text_config"]
        layers = dataclasses.replace(_clip_layers(name, own, config), causal=True)
        return TextTower(layers, own["vocab_size"], own["max_position_embeddings"])
    if config.get("model_type") != "siglip":
        raise ConfigError(f"The config of {name} has no text tower. Choose a whole SigLIP or CLIP.")
    own = config.get("text_config", {})
    like_its_images = _from_transformers(name, {"model_type": "siglip", "vision_config": own})
    assert isinstance(like_its_images, ViT)
    return TextTower(like_its_images, own.get("vocab_size", 32000), own.get("max_position_embeddings", 64))


def _with_processor(design: Design, processor: Json) -> Design:
    if not processor:
        return design
    mean, std = processor.get("image_mean", design.mean), processor.get("image_std", design.std)
    if not processor.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    scale = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    mean, std = (colour(round(value / scale, 9) for value in values) for values in (mean, std))
    size, share = _side(processor.get("size", 224)), None
    if processor.get("do_center_crop"):
        size, share = _side(processor["crop_size"]), _side(processor["crop_size"]) / size
    elif size < 384:  # from there on, the processor of ResNets squashes
        share = processor.get("crop_pct")
    # Rounded down, so that size / share is never a pixel short.
    kept = min(math.floor(1e5 * (share or 1)) / 1e5, 1)
    resize = Resizing(share is not None, kept, processor.get("resample") == 3, floor=share is not None)
    return Design(design.network, mean, std, size, str(resize))


def _side(size: int | Json) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
