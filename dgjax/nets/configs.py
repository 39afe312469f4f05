"""A network and its input, from the config files of timm and transformers.

A setting may change what a network computes and leave the shape of every weight alone. So each is honoured,
known to be harmless, or refused.
"""

import dataclasses
import json
import math
import pathlib
import re
from collections.abc import Callable, Collection
from typing import Any

from dgjax.errors import ConfigError
from dgjax.nets.families import HALF, IMAGENET_MEAN, IMAGENET_STD, Design, Json, colour, named, unsupported
from dgjax.nets.resnet import ResNet
from dgjax.nets.text import TextTower
from dgjax.nets.vit import ViT
from dgjax.runtime.resizing import FILTERS, Resizing

Finder = Callable[..., pathlib.Path | None]  # gives the first of the named files that a model has

# Records, training, the shape of the outputs, and the settings for text that old configs all carry.
_HARMLESS = re.compile(
    r"""_.* | .*drop.* | initializer_.* | .*_init_value | layerscale_value | .*_token_id | output_(?!stride).*
    | model_type | architectures | transformers_version | (torch_)?dtype | name_or_path | use_bfloat16
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    | return_dict.* | torchscript | tf_legacy_loss | gradient_checkpointing | use_cache | attn_implementation
    | chunk_size_feed_forward | tie_.* | tokenizer_class | prefix | cross_attention_hidden_size
    | out_features | out_indices | stage_names | apply_layernorm | reshape_hidden_states | use_mask_token
    | encoder_stride | pooler_(act|output_size) | (text|vision)_config(_dict)? | projection_(dim|size)
    | (max|min)_length | do_sample | early_stopping | num_(beams|beam_groups|return_sequences) | .*_penalty
    | temperature | top_[kp] | typical_p | .*no_repeat_ngram_size | bad_words_ids | remove_invalid_values
    | .*suppress_tokens | vision_use_head | num_channels""",
    re.VERBOSE,
)
_HARMLESS_IN_TIMM = re.compile(
    r""".*drop.* | num_(classes|features) | label_(names|descriptions) | labels | tag | architecture | source
    | url | file | hf_hub_.* | custom_load | fixed_input_size | (test|min)_.* | pool_size | first_conv
    | classifier | license | description | origin_url | paper_.* | notes | weight_init | zero_init_last
    | dynamic_img_size | in_chans | pretrained.* | model_args""",
    re.VERBOSE,
)
_HARMLESS_IN_PROCESSORS = re.compile(
    r"""_.* | (image_processor|feature_extractor)_type | processor_class | do_convert_rgb
    | (input_)?data_format | device | disable_grouping | return_tensors | (do_)?reduce_labels""",
    re.VERBOSE,
)

# What each config means where it is silent.
_LAYERS = dict(hidden_size=768, num_hidden_layers=12, num_attention_heads=12, intermediate_size=3072)
_IMAGES = dict(image_size=224, patch_size=16)
_CLIP_TEXT = dict(hidden_size=512, num_attention_heads=8, intermediate_size=2048)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": _LAYERS | _IMAGES | dict(layer_norm_eps=1e-12, hidden_act="gelu"),
    "dinov2": _LAYERS | _IMAGES | dict(layer_norm_eps=1e-6, hidden_act="gelu", patch_size=14, mlp_ratio=4),
    "siglip": _LAYERS | _IMAGES | dict(layer_norm_eps=1e-6, hidden_act="gelu_pytorch_tanh"),
    "clip": _LAYERS | _IMAGES | dict(layer_norm_eps=1e-5, hidden_act="quick_gelu", patch_size=32),
}
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "siglip": dict(vocab_size=32000, max_position_embeddings=64),
    "clip": dict(vocab_size=49408, max_position_embeddings=77) | _CLIP_TEXT,
}
# The one value that dgjax implements.
_USUAL: dict[str, Any] = dict(
    qkv_bias=True,
    use_swiglu_ffn=False,
    pruned_heads={},
    is_decoder=False,
    is_encoder_decoder=False,
    add_cross_attention=False,
)
_CLIP_COLOURS = dict(
    image_mean=(0.48145466, 0.4578275, 0.40821073), image_std=(0.26862954, 0.26130258, 0.27577711)
)
_SQUASHING: dict[str, Any] = dict(
    size=224,
    default_to_square=True,
    do_center_crop=False,
    crop_size=224,
    crop_pct=None,
    resample=3,
    do_rescale=True,
    rescale_factor=1 / 255,
    do_normalize=True,
    image_mean=HALF,
    image_std=HALF,
)
_CROPPING = _SQUASHING | _CLIP_COLOURS | dict(default_to_square=False, do_center_crop=True)
_PROCESSORS = {
    "ViT": _SQUASHING | dict(resample=2),
    "Siglip": _SQUASHING,
    "DeiT": _SQUASHING | dict(size=256, do_center_crop=True),
    "ConvNext": _SQUASHING | dict(size=384, default_to_square=False, crop_pct=0.875),
    "CLIP": _CROPPING,
    "Bit": _CROPPING,
}
_USUAL_PROCESSOR = {"vit": "ViT", "siglip": "Siglip", "resnet": "ConvNext", "clip": "CLIP", "dinov2": "Bit"}


def read_json(path: pathlib.Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Save or fetch the model again.") from error


def design(name: str, find: Finder, *, with_resizing: bool = True) -> Design:
    """Without `with_resizing`, the caller says how images become square, whatever the config asks for."""
    config = read_json(find("config.json"))
    if not config:
        raise ConfigError(f"{name} has no config.json (HTTP 404), so its network is unknown. Check the name.")
    try:
        if "pretrained_cfg" in config:
            return _from_timm(name, config, with_resizing)
        kind = str(config.get("model_type")).removesuffix("_vision_model")
        network = _resnet(name, config) if kind == "resnet" else _image_tower(name, kind, config)
        return _with_processor(
            name, kind, _usual_input(network, kind, config), _processor(find), with_resizing
        )
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(
            f"The config of {name} is not as timm or transformers writes it: {error!r}."
        ) from error


def _check(name: str, config: Json, read: Collection[str], usual: Json, harmless: re.Pattern[str]) -> None:
    for setting, value in config.items():
        if value is None or setting in read:
            continue
        if setting in usual:
            if value != usual[setting]:
                raise unsupported(name, f"{setting}={value!r}")
        elif not harmless.fullmatch(setting):
            raise ConfigError(
                f"The config of {name} has {setting}={value!r}, which dgjax does not know, and which may "
                "change the answers. If it changes none, delete it from a copy of the model's folder."
            )


def _cannot_resize(name: str, what: str) -> ConfigError:
    return ConfigError(
        f"{name} prepares images with {what}, which dgjax does not implement. "
        "To import it with other resizing, give --resize and --image-size, and test that with --check."
    )


def _from_timm(name: str, config: Json, with_resizing: bool) -> Design:
    found = named(config["architecture"])
    if found is None:
        raise unsupported(name, f"the architecture {config['architecture']}")
    arguments = config.get("model_args", {})
    own = config["pretrained_cfg"]
    usual = dict(global_pool="token" if isinstance(found.network, ViT) else "avg")
    read = ("img_size", "input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
    _check(name, {**own, **config, **arguments}, read, usual, _HARMLESS_IN_TIMM)
    found = Design(found.network, colour(own["mean"]), colour(own["std"]))
    if not with_resizing:
        return found
    size = arguments.get("img_size") or own["input_size"][1:]
    height, width = (size, size) if isinstance(size, int) else size
    mode = own.get("crop_mode", "center")
    share = own.get("crop_pct", 0.875)
    method = own.get("interpolation", "bicubic")
    if height != width:
        raise _cannot_resize(name, f"an input of {height} × {width} px")
    if mode not in ("center", "squash") or not 0.1 <= share <= 1 or method not in FILTERS:
        raise _cannot_resize(name, f"crop_mode={mode!r}, crop_pct={share} and interpolation={method!r}")
    resize = Resizing(mode == "center", _share(height, math.floor(height / share), share), method)
    return dataclasses.replace(found, image_size=height, resize=str(resize))


def _share(size: int, resized: int, stated: float) -> float:
    """A share of few digits from which `size / share` gives `resized`, and not a pixel less."""
    rounded = math.floor(1e5 * stated) / 1e5
    return rounded if int(size / rounded) == resized else math.floor(1e5 * size / (resized + 0.5)) / 1e5


def _resnet(name: str, config: Json) -> ResNet:
    usual = _USUAL | dict(hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False)
    # Other widths show in the weights, and a ResNet takes images of any size.
    read = ("depths", "layer_type", "embedding_size", "hidden_sizes", "image_size")
    _check(name, config, read, usual, _HARMLESS)
    return ResNet(tuple(config.get("depths", (3, 4, 6, 3))), config.get("layer_type") != "basic")


def _image_tower(name: str, kind: str, config: Json) -> ViT:
    if kind not in _DEFAULTS:
        raise unsupported(name, f"the model type {config.get('model_type')}")
    if "CLIPForImageClassification" in (config.get("architectures") or ()):
        raise unsupported(name, "a classifier on the mean of CLIP's patches")
    own = _DEFAULTS[kind] | _tower(name, config, "vision_config")
    layers = _layers(name, kind, own, config, _DEFAULTS[kind])
    return dataclasses.replace(layers, patch=own["patch_size"], grid=own["image_size"] // own["patch_size"])


def _tower(name: str, config: Json, key: str) -> dict[str, Any]:
    """The settings of one tower of a model that may have two."""
    if key not in config:
        return dict(config)
    _check(name, config, (), _USUAL, _HARMLESS)
    return (config[key] or {}) | (config.get(f"{key}_dict") or {})


def _layers(name: str, kind: str, own: Json, config: Json, read: Collection[str]) -> ViT:
    _check(name, own, read, _USUAL, _HARMLESS)
    activation = own["hidden_act"]
    if activation != _DEFAULTS[kind]["hidden_act"] and (kind, activation) != ("clip", "gelu"):
        raise unsupported(name, f"hidden_act={activation!r}")
    width = own["hidden_size"]
    hidden = int(width * own["mlp_ratio"]) if kind == "dinov2" else own["intermediate_size"]
    return ViT(
        width,
        own["num_hidden_layers"],
        own["num_attention_heads"],
        layer_scale=kind == "dinov2",
        epsilon=own["layer_norm_eps"],
        siglip=kind == "siglip",
        hidden=hidden if kind == "clip" or hidden != 4 * width else None,
        clip=config.get("projection_dim", 512) if kind == "clip" else None,
        quick_gelu=activation == "quick_gelu",
    )


def text_tower(name: str, config: Json) -> TextTower:
    """From the config of a whole SigLIP or CLIP."""
    kind = config.get("model_type")
    if kind not in _TEXT_DEFAULTS:
        raise ConfigError(f"The config of {name} has no text tower. Choose a whole SigLIP or CLIP.")
    defaults = _DEFAULTS[kind] | _TEXT_DEFAULTS[kind]
    own = defaults | _tower(name, {"text_config": {}, **config}, "text_config")
    layers = dataclasses.replace(_layers(name, kind, own, config, defaults), causal=kind == "clip")
    return TextTower(layers, own["vocab_size"], own["max_position_embeddings"])


def _usual_input(network: ResNet | ViT, kind: str, config: Json) -> Design:
    """What holds for a model that was saved without its processor."""
    if kind in ("resnet", "dinov2"):  # their configs do not give the size that they were trained at
        return Design(network, IMAGENET_MEAN, IMAGENET_STD)
    usual = _PROCESSORS[_USUAL_PROCESSOR[kind]]
    size = (config.get("vision_config") or config).get("image_size", 224)
    return Design(network, usual["image_mean"], usual["image_std"], size)


def _processor(find: Finder) -> Json:
    """transformers 5 nests the settings in processor_config.json, and reads those first."""
    nested = read_json(find("processor_config.json", "preprocessor_config.json")).get("image_processor")
    return nested or read_json(find("preprocessor_config.json"))


def _with_processor(name: str, kind: str, found: Design, processor: Json, with_resizing: bool) -> Design:
    if not processor:
        return found
    stated = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    maker = re.sub("(ImageProcessor|FeatureExtractor).*", "", stated or _USUAL_PROCESSOR[kind])
    if maker not in _PROCESSORS and with_resizing:
        raise _cannot_resize(name, f"the processor {stated}")
    defaults = _PROCESSORS.get(maker, _SQUASHING)
    own = defaults | {setting: value for setting, value in processor.items() if value is not None}
    _check(name, own, [*defaults, "do_resize"], dict(do_pad=False), _HARMLESS_IN_PROCESSORS)
    mean, std = (own["image_mean"], own["image_std"]) if own["do_normalize"] else (0, 1)
    scale = 255 * own["rescale_factor"] if own["do_rescale"] else 255
    found = dataclasses.replace(found, mean=_divided(mean, scale), std=_divided(std, scale))
    if not with_resizing:
        return found
    size, resize = _resizing(name, own, convnext=maker == "ConvNext")
    return dataclasses.replace(found, image_size=size, resize=str(resize))


def _divided(values: Any, scale: float) -> tuple[float, float, float]:
    return colour([round(value / scale, 9) for value in colour(values)])


def _resizing(name: str, processor: Json, *, convnext: bool) -> tuple[int, Resizing]:
    if not processor.get("do_resize", True):
        raise _cannot_resize(name, "do_resize=False")
    if processor["resample"] not in range(len(FILTERS)):
        raise _cannot_resize(name, f"resample={processor['resample']!r}")
    method = FILTERS[processor["resample"]]
    resized, square = _side(name, processor["size"], processor["default_to_square"])
    size = resized
    share = 1.0
    if convnext and size < 384:
        share = processor["crop_pct"]
        resized = int(size / share)
        square = False
    elif convnext:  # from 384 px on, it squashes
        square = True
    if processor["do_center_crop"] and _side(name, processor["crop_size"], True)[0] != size:
        if convnext:
            raise _cannot_resize(name, "both crop_pct and crop_size")
        size, _ = _side(name, processor["crop_size"], True)
        share = size / resized
    if not (square or convnext or processor["do_center_crop"]):
        raise _cannot_resize(name, f"size={processor['size']} and no centre crop")
    if not 0.1 <= share <= 1:
        raise _cannot_resize(name, f"a crop of {size} px from {resized}")
    return size, Resizing(not square, _share(size, resized, share), method, floor=not square or share < 1)


def _side(name: str, size: Any, default_to_square: bool) -> tuple[int, bool]:
    """The length, and whether both sides get it."""
    if isinstance(size, int):
        return size, default_to_square
    given = {key: each for key, each in size.items() if each} if isinstance(size, dict) else {}
    if given.keys() == {"shortest_edge"}:
        return given["shortest_edge"], False
    sides = [given["height"], given["width"]] if given.keys() == {"height", "width"} else size
    if not isinstance(sides, list) or len(set(sides)) != 1:
        raise _cannot_resize(name, f"the size {size}")
    return sides[0], True
