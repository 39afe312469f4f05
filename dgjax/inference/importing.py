"""`import_model`: a classifier that was trained in PyTorch, as a `Model`."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import dgjax
from dgjax.errors import ConfigError, DataError, WeightsError
from dgjax.inference.evaluation import evaluate
from dgjax.model import Model, Spec
from dgjax.nets import backbones, configs, families, layers
from dgjax.nets.densenet import DenseNet
from dgjax.nets.families import Design
from dgjax.nets.neck import Neck
from dgjax.nets.vit import ViT
from dgjax.runtime import hub, ranges, resizing, settings, storage
from dgjax.runtime.console import log, show_logs
from dgjax.runtime.words import listed
from dgjax.weights import classifier, fetch, layouts, notes, port, sources, stack


def import_model(
    weights: storage.PathLike,
    *,
    backbone: str | None = None,
    classes: Sequence[str] | None = None,
    image_size: int | None = None,
    resize: str | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    pixel_range: str | None = None,
    network: str | None = None,
    head: str | None = None,
    activation: str | None = None,
    check: Any = None,
    **reading: Any,
) -> Model:
    """A timm, torchvision or transformers classifier, with its head. A config supplies what is left out.

    Args:
        weights: A safetensors file or a PyTorch checkpoint, a folder that transformers or timm saved, or a
            hub id.
        backbone: Its architecture, by dgjax's, timm's or torchvision's name, or by a hub id.
        classes: The names of its outputs, in their order. For one output, the negative and the positive
            class.
        image_size: The side of the square images that it takes.
        resize: How images become square, as in `load_data`.
        mean: What it subtracts from red, green and blue in [0, 1], or from grey.
        std: What it then divides by.
        pixel_range: Black and white in images of more than 8 bits, as in `load_data`.
        network: Which of a checkpoint's networks to take, such as "model_ema".
        head: Which linear layer gives the classes, where the checkpoint leaves that in doubt.
        activation: What follows the head's hidden layers, such as "gelu" or "none". By default, "relu".
        check: Labelled images, as in `evaluate`. A model that does no better than chance on them is refused.
        **reading: How to read those images, such as `class_map`, as in `evaluate`.
    """
    show_logs()
    if reading and check is None:
        raise ConfigError(f"Unknown option {listed(reading)}, or one that only --check uses.")
    source, named_in_source = sources.split(os.fspath(weights))
    network = network or named_in_source
    if sources.kind(source) == "hub":
        hub.refresh(source)
    config = _config(source)
    design = _design(source, config, backbone, with_resizing=not resize)
    given_classes = _given_classes(classes)
    tensors, stated = fetch.read(source)

    member = port.sized(design.network, tensors, source, network, "--network=")
    design = _fitted_to_tensors(dataclasses.replace(design, network=member), layouts.plain_names(tensors))
    found = port.find(design.network, tensors, source, backbone or "its config", network)
    stored = notes.stored_classes({**stated, **config.get("pretrained_cfg", {}), **config})
    count = len(given_classes or next(iter(stored.values()), ()))
    head_layers = classifier.find_head(found, source, _widths(design, found), count, head)
    activation = stack.activation(head_layers, found.rest, stated, activation)
    dense = stack.dense_layers(head_layers, found.rest, source, activated=activation != "none")
    *hidden, last = dense
    _check_task(config, len(last["bias"]))
    names = notes.class_names(given_classes, stored, len(last["bias"]))

    width = len(dense[0]["kernel"])
    design = _fitted_to_place(design, found.place, width, from_config=bool(config))
    design, encoder = _with_neck(design, found, width, hidden, activation)
    buffers = _normalising_buffers(found)
    colours = _colours(found.rest, buffers, mean=mean, std=std)
    design = dataclasses.replace(design, **colours)
    if found.grey:
        _check_grey(design, source, known=bool(config) or len(colours) == 2)
    name = _define(backbone, design)
    image_size = notes.image_size(image_size, stated, [len(layer["kernel"]) for layer in dense])
    spec = Spec(
        names,
        (),
        name,
        _size(image_size or design.image_size, name),
        str(resizing.parse(resize or design.resize or "squash")._replace(whole=True)),
        pixel_range=ranges.parse(pixel_range),
    )
    in_head = [name for name in found.rest if name.rpartition(".")[0] in head_layers]
    card = {
        "algorithm": "imported",
        "pretrained": [_provenance(source)],
        "classes": spec.classes,
        "unknown_sources": True,
        "left_out": found.left_out([*in_head, *buffers.values()]),
        "versions": {"dgjax": dgjax.__version__},
    }
    if card["left_out"]:
        log.info("Left out: %s", card["left_out"])
    params = {"encoder": encoder, "head": _for_a_softmax(last)}
    model = Model(spec, params, {"encoder": found.weights["stats"]}, card)
    if not design.resize:  # no config described the input
        _say_what_was_assumed(spec, design, normalised=len(colours) == 2, resized=bool(resize))
    if check is not None:
        return dataclasses.replace(model, card=card | {"check": _checked(model, check, reading)})
    return model


def _provenance(source: str) -> str:
    """A card may be handed to a stranger, so it holds no path, and no address, which may carry a token."""
    if sources.kind(source) == "url":
        return source.partition("?")[0].rpartition("/")[2]
    return source if sources.kind(source) == "hub" else sources.identity(source)


def _config(source: str) -> dict[str, Any]:
    """What transformers or timm saved with the weights. A project's own config.json is not that."""
    if sources.kind(source) == "file" and os.path.basename(source) not in sources.WEIGHTS:
        return {}
    config = configs.read_json(sources.find(source, "config.json"))
    if sources.kind(source) == "file" and not config.keys() & {"transformers_version", "pretrained_cfg"}:
        return {}
    return config if config.keys() & {"model_type", "pretrained_cfg"} else {}


def _design(source: str, config: Mapping[str, Any], backbone: str | None, *, with_resizing: bool) -> Design:
    if not config:
        if sources.kind(source) != "url":
            sources.weight_files(source)  # a folder without weights is the first thing to mend
        return _named(backbone)
    design = configs.design(source, functools.partial(sources.find, source), with_resizing=with_resizing)
    if backbone and _outline(_named(backbone)) != _outline(design):
        raise ConfigError(f"The config of {source} gives another network, not {backbone}. Leave it out.")
    return design


def _named(backbone: str | None) -> Design:
    if not backbone:
        raise ConfigError(
            "Bare weights do not say what network they are. Name it, as in --backbone=resnet50."
        )
    known = backbone in backbones.BUILT_IN or hub.is_id(backbone)
    design = backbones.get_backbone(backbone).design if known else families.named(backbone)
    if design is None:
        raise families.unsupported("This classifier", f"the architecture {backbone}")
    return design


def _outline(design: Design) -> Any:
    net = design.network
    if isinstance(net, ViT):
        return net.width, net.depth, net.patch, net.layer_scale, net.siglip
    return type(net) if isinstance(net, families.Scalable) else net


def _given_classes(classes: Sequence[str] | None) -> list[str]:
    if classes is None:
        return []
    return [str(name).strip() for name in (classes.split(",") if isinstance(classes, str) else classes)]


def _check_task(config: Mapping[str, Any], outputs: int) -> None:
    task = config.get("problem_type") or "single_label_classification"
    if task != "single_label_classification" and (task, outputs) != ("multi_label_classification", 1):
        raise ConfigError(f"This model does {task}. dgjax gives each image one class.")


def _fitted_to_tensors(design: Design, tensors: port.Tensors) -> Design:
    """The size that a transformer was trained at shows in its position embeddings."""
    vit = design.network
    if not isinstance(vit, ViT):
        return design
    for name, tensor in tensors.items():
        is_position = re.search(r"pos(ition)?_embed", name) and "text_model." not in name
        if is_position and tensor.ndim > 1 and tensor.shape[-1] == vit.width:
            vit = dataclasses.replace(vit, grid=math.isqrt(tensor.size // vit.width))
            break
    # The classifier of transformers takes SigLIP's mean token, and lies beside its layers.
    beside = (
        name.removesuffix("classifier.weight") for name in tensors if name.endswith("classifier.weight")
    )
    if vit.siglip and any(f"{prefix}post_layernorm.weight" in tensors for prefix in beside):
        vit = dataclasses.replace(vit, mean_pool=True)
    return dataclasses.replace(design, network=vit)


def _is_fastais(found: port.Found) -> bool:
    """fastai saves `Sequential(body, head)`. The body ends in maps, which the head pools."""
    body = r"0\." if found.place.layout is layouts.NUMBERED_RESNET else r"0\.(0|model|model\.features)\."
    holder = re.fullmatch(rf"(.*\.)??{body}", found.place.prefix)
    heads = [f"{holder[1] or ''}1.{number}.weight" for number in (2, 3, 4)] if holder else []
    return any(name in found.rest for name in heads)


def _channels(design: Design) -> int:
    return layers.output(design.network, 64, stop=-1).shape[-1]


def _widths(design: Design, found: port.Found) -> list[int]:
    """How many features a head may take. That of transformers adds the mean patch token to DINOv2's."""
    network = design.network
    if isinstance(network, ViT):
        return [network.width, 2 * network.width] if network.layer_scale else [network.clip or network.width]
    if _is_fastais(found):
        return [_channels(design), 2 * _channels(design)]
    return [layers.output(network, 64).shape[-1]]


def _with_neck(
    design: Design, found: port.Found, width: int, hidden: Sequence[stack.Dense], activation: str
) -> tuple[Design, dict[str, Any]]:
    """The design and the encoder's weights, with all that the head does before its last layer."""
    params = dict(found.weights["params"])
    network = design.network
    last = network().blocks[-1][0]
    neck = Neck(tuple(len(layer["bias"]) for layer in hidden), activation)
    if _is_fastais(found) and not isinstance(network, ViT):
        if params.pop(last, None) or width != _channels(design):
            neck = dataclasses.replace(neck, pooling="mean" if width == _channels(design) else "max_and_mean")
        if isinstance(network, DenseNet) and not found.place.prefix.endswith("features."):
            network = dataclasses.replace(network, last_relu=False)  # torchvision's is outside the body
    if neck == Neck():
        return dataclasses.replace(design, network=network), params
    block = {"own": params.pop(last)} if last in params else {}
    block |= {f"dense{i}": layer for i, layer in enumerate(hidden)}
    return dataclasses.replace(design, network=network, neck=neck), params | ({last: block} if block else {})


def _for_a_softmax(head: stack.Dense) -> stack.Dense:
    """One output z becomes the logits 0 and z, whose softmax gives the second class sigmoid(z)."""
    if len(head["bias"]) > 1:
        return head
    return {name: np.concatenate([np.zeros_like(each), each], -1) for name, each in head.items()}


def _fitted_to_place(design: Design, place: port.Place, width: int, *, from_config: bool) -> Design:
    """A transformer's details differ between libraries, and the tensors' names tell which one saved it."""
    vit = design.network
    if not isinstance(vit, ViT):
        return design
    vit = dataclasses.replace(vit, concat=vit.layer_scale and width == 2 * vit.width)
    if not (from_config or vit.layer_scale or vit.siglip or vit.clip):
        by_transformers = f"{place.prefix}embeddings.cls_token" in place.shapes
        vit = dataclasses.replace(vit, epsilon=1e-12 if by_transformers else 1e-6)
    if f"{place.prefix}class_token" in place.shapes:  # torchvision's
        design = dataclasses.replace(design, mean=families.IMAGENET_MEAN, std=families.IMAGENET_STD)
    return dataclasses.replace(design, network=vit)


def _normalising_buffers(found: port.Found) -> dict[str, str]:
    """The names of the mean and std of a module that normalises its own input."""
    pattern = r"(?<!running_)(mean|std)$"
    channels = 1 if found.grey else 3
    matches = (re.search(pattern, name) for name, tensor in found.rest.items() if tensor.size == channels)
    names = {match[1]: match.string for match in matches if match}
    return names if len(names) == 2 else {}


def _colours(tensors: port.Tensors, buffers: Mapping[str, str], **given: Any) -> dict[str, Any]:
    """The mean and std that the user gave, or else those in the buffers."""
    stored = {part: tensors[name].astype(float).ravel() for part, name in buffers.items()}
    white = 255 if any(each.max() > 2 for each in stored.values()) else 1
    values = {part: np.round(each / white, 6).tolist() for part, each in stored.items()}
    values |= {part: each for part, each in given.items() if each is not None}
    return {part: _colour(part, each) for part, each in values.items()}


def _colour(name: str, values: Sequence[float] | float) -> families.Colour:
    numbers = np.ravel(values)
    if len(numbers) not in (1, 3) or not np.isfinite(numbers).all() or (name == "std" and min(numbers) <= 0):
        raise ConfigError(
            f"{name} takes one number, or three for red, green and blue, not {values}. No std is 0."
        )
    return families.colour(numbers)


def _check_grey(design: Design, source: str, *, known: bool) -> None:
    if not known or len({*design.mean}) > 1 or len({*design.std}) > 1:
        raise ConfigError(
            f"{source} takes grey images, which have no usual normalisation. Give the two numbers that "
            "training used, as in --mean=0.5 --std=0.25."
        )


def _define(backbone: str | None, design: Design) -> str:
    """A built-in backbone's name, or else a new one that no other design can have."""
    if same := [name for name, each in backbones.BUILT_IN.items() if each.design == design]:
        return same[0]
    family = (backbone or design.as_dict()["family"]).rpartition("/")[2]
    name = f"{family}-{storage.digest(design.as_dict())[:8]}"
    backbones.define(name, design)
    return name


def _size(size: int | None, name: str) -> int:
    if size is None:
        raise ConfigError("Give the size of the images that it was trained on, as in --image-size=224.")
    size = settings.check("image_size", size, settings.Count)
    backbone = backbones.get_backbone(name)
    if not backbone.min_size <= size <= 4096 or not backbone.takes(size):
        patches = f", in whole patches of {backbone.patch}" if backbone.patch > 1 else ""
        raise ConfigError(f"{name} takes images of {backbone.min_size} to 4096 px{patches}, not {size}.")
    return size


def _say_what_was_assumed(spec: Spec, design: Design, *, normalised: bool, resized: bool) -> None:
    if not normalised:
        log.warning(
            "Assuming mean %s and std %s. If training used others, give --mean and --std. "
            "--check=FOLDER tests the import on a few labelled images.",
            design.mean,
            design.std,
        )
    if not resized:
        log.info(
            "Assuming that whole images are squashed to %d px. Otherwise, give --resize.", spec.image_size
        )


def _checked(model: Model, images: Any, reading: Mapping[str, Any]) -> dict[str, Any]:
    """The model's scores, if they are above chance. A constant answer has no balanced accuracy above it."""
    from scipy.stats import binomtest

    scores = evaluate(model, images, **reading)
    count = scores["images"]
    balanced = scores["balanced_accuracy"]
    if len(scores["recall"]) < 2:
        raise DataError("The check needs images of two classes or more. Give about five of each.")
    chance = 1 / len(scores["recall"])
    by_luck = binomtest(round(balanced * count), count, chance, alternative="greater").pvalue
    if balanced < 1 and by_luck > 0.05:
        raise WeightsError(
            f"On the {count} images of the check, the accuracy is {scores['accuracy']:.1%} and the balanced "
            f"accuracy {balanced:.1%}, which cannot be told from chance ({chance:.1%}). Compare the order of "
            "--classes, and --mean, --std, --image-size and --resize, with the training code. If they are "
            "right, check on more images, like those that it was trained on."
        )
    return {"images": count, "accuracy": scores["accuracy"], "balanced_accuracy": balanced, "chance": chance}
