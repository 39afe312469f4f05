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
from dgjax.nets import backbones, configs, families
from dgjax.nets.families import Design
from dgjax.nets.vit import ViT
from dgjax.runtime import hub, ranges, resizing, settings, storage
from dgjax.runtime.console import log, show_logs
from dgjax.weights import classifier, fetch, layouts, port, sources


def import_model(
    weights: storage.PathLike,
    *,
    backbone: str | None = None,
    classes: Sequence[str] | None = None,
    image_size: int | None = None,
    resize: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pixel_range: str | None = None,
    network: str | None = None,
    head: str | None = None,
    check: Any = None,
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
        mean: What it subtracts from red, green and blue in [0, 1].
        std: What it then divides by.
        pixel_range: Black and white in images of more than 8 bits, as in `load_data`.
        network: Which of a checkpoint's networks to take, such as "model_ema".
        head: Which linear layer gives the classes, where the checkpoint leaves that in doubt.
        check: Labelled images, as in `evaluate`. A model that does no better than chance on them is refused.
    """
    show_logs()
    source, named_in_source = sources.split(os.fspath(weights))
    if sources.kind(source) == "hub":
        hub.refresh(source)
    config = _config(source)
    design = _design(source, config, backbone, with_resizing=not resize)
    given_classes = _given_classes(classes)
    checkpoint = fetch.read(source)

    design = _fitted_to_tensors(design, layouts.plain_names(checkpoint.tensors))
    what = backbone or "its config"
    found = port.find(design.network, checkpoint.tensors, source, what, network or named_in_source)
    stored = classifier.stored_classes({**checkpoint.notes, **config.get("pretrained_cfg", {}), **config})
    count = len(given_classes or next(iter(stored.values()), ()))
    head = classifier.find_head(found, source, _widths(design), count, head)
    outputs, width = found.rest[f"{head}.weight"].shape
    _check_task(config, outputs)
    names = classifier.class_names(given_classes, stored, outputs)

    design = _fitted_to_place(design, found.place, width, from_config=bool(config))
    buffers = _normalising_buffers(found.rest)
    colours = _stored_colours(found.rest, buffers)
    colours |= {
        name: _colour(name, each) for name, each in dict(mean=mean, std=std).items() if each is not None
    }
    design = dataclasses.replace(design, **colours)
    name = _define(backbone, design)
    spec = Spec(
        names,
        (),
        name,
        _size(image_size or design.image_size, name),
        str(resizing.parse(resize or design.resize or "squash")._replace(whole=True)),
        pixel_range=ranges.parse(pixel_range),
    )
    card = {
        "algorithm": "imported",
        "pretrained": [_provenance(source)],
        "classes": spec.classes,
        "unknown_sources": True,
        "left_out": found.left_out([f"{head}.weight", f"{head}.bias", *buffers.values()]),
        "versions": {"dgjax": dgjax.__version__},
    }
    if card["left_out"]:
        log.info("Left out: %s", card["left_out"])
    params = {"encoder": found.weights["params"], "head": classifier.head_weights(found.rest, head, source)}
    model = Model(spec, params, {"encoder": found.weights["stats"]}, card)
    if not design.resize:  # no config described the input
        _say_what_was_assumed(spec, design, normalised=len(colours) == 2, resized=bool(resize))
    if check is not None:
        return dataclasses.replace(model, card=card | {"check": _checked(model, check)})
    return model


def _provenance(source: str) -> str:
    """A card may be handed to a stranger, so it holds no path, and no address, which may carry a token."""
    if sources.kind(source) == "url":
        return source.partition("?")[0].rpartition("/")[2]
    return sources.identity(source)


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
        raise ConfigError(f"The config of {source} gives {design.network}, not {backbone}. Leave it out.")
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
    vit = design.network
    return (vit.width, vit.depth, vit.patch, vit.layer_scale, vit.siglip) if isinstance(vit, ViT) else vit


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


def _widths(design: Design) -> list[int]:
    """How many features a head may take. That of transformers adds the mean patch token to DINOv2's."""
    network = design.network
    if not isinstance(network, ViT):
        return [network.width]
    return [network.width, 2 * network.width] if network.layer_scale else [network.clip or network.width]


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


def _normalising_buffers(tensors: port.Tensors) -> dict[str, str]:
    """The names of the mean and std of a module that normalises its own input."""
    pattern = r"(?<!running_)(mean|std)$"
    matches = (re.search(pattern, name) for name, tensor in tensors.items() if tensor.size == 3)
    names = {match[1]: match.string for match in matches if match}
    return names if len(names) == 2 else {}


def _stored_colours(tensors: port.Tensors, buffers: Mapping[str, str]) -> dict[str, Any]:
    values = {part: tensors[name].astype(float).ravel() for part, name in buffers.items()}
    white = 255 if any(each.max() > 2 for each in values.values()) else 1
    return {part: _colour(part, np.round(each / white, 6).tolist()) for part, each in values.items()}


def _colour(name: str, values: Sequence[float]) -> families.Colour:
    if len(values) != 3 or not all(math.isfinite(each) and (name == "mean" or each > 0) for each in values):
        raise ConfigError(f"{name} takes a number each for red, green and blue, not {values}. No std is 0.")
    return families.colour(values)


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


def _checked(model: Model, images: Any) -> dict[str, Any]:
    """The model's scores, if they are above chance. A constant answer has no balanced accuracy above it."""
    from scipy.stats import binomtest

    scores = evaluate(model, images)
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
