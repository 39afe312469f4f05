"""`import_model`: a classifier that was trained in PyTorch, as a `Model`."""

import dataclasses
import math
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import dgjax
from dgjax import weights as sources
from dgjax.errors import ConfigError, WeightsError
from dgjax.model import Model, Spec
from dgjax.nets import backbones, families
from dgjax.nets.families import Design
from dgjax.nets.vit import ViT
from dgjax.runtime import hub, ranges, resizing, settings, storage
from dgjax.runtime.console import log, show_logs
from dgjax.weights import port

Finder = Callable[[str], pathlib.Path | None]
Tensors = Mapping[str, np.ndarray]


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
) -> Model:
    """A timm, torchvision or transformers classifier, with its head. A config supplies what is left out.

    Args:
        weights: A safetensors file or a state dict, a folder that transformers or timm saved, or a hub id.
        backbone: Its architecture, by dgjax's, timm's or torchvision's name, or by a hub id.
        classes: The names of its outputs, in their order.
        image_size: The side of the square images that it takes.
        resize: How images become square, as in `load_data`.
        mean: What it subtracts from red, green and blue in [0, 1].
        std: What it then divides by.
        pixel_range: Black and white in images of more than 8 bits, as in `load_data`.
    """
    show_logs()
    source, find = _files(os.fspath(weights))
    config = families.read_json(find("config.json"))
    design = families.from_files(os.fspath(weights), find) if config else _named(backbone)
    tensors = port.plain_names(sources.read_tensors(source))
    design = _fitted(design, tensors, from_config=bool(config))
    if config and backbone and _outline(_named(backbone)) != _outline(design):
        raise ConfigError(f"The config of {weights} gives {design.network}, not {backbone}. Leave it out.")
    colours = dict(mean=mean, std=std)
    given: dict[str, Any] = {name: _colour(name, each) for name, each in colours.items() if each is not None}
    name = _define(backbone, dataclasses.replace(design, **given))
    ported = port.port(name, tensors, source)
    if (head := ported.get("head")) is None:
        raise WeightsError(f"{weights} has no classifier. To train one on it, give it as algorithm.weights.")
    spec = Spec(
        _classes(classes, config, head["kernel"].shape[1]),
        (),
        name,
        _size(image_size or design.image_size, name),
        str(resizing.parse(resize or design.resize or "squash")._replace(whole=True)),
        pixel_range=ranges.parse(pixel_range),
    )
    if head["kernel"].shape[0] != spec.width or not all(np.isfinite(each).all() for each in head.values()):
        raise WeightsError(f"The classifier in {weights} is no finite linear layer on {spec.width} features.")
    _say_what_was_assumed(spec, design, normalised=bool(given), resized=bool(resize))
    card = {
        "algorithm": "imported",
        "pretrained": [os.fspath(weights)],
        "classes": spec.classes,
        "unknown_sources": True,
        "versions": {"dgjax": dgjax.__version__},
    }
    return Model(spec, {"encoder": ported["params"], "head": head}, {"encoder": ported["stats"]}, card)


def _files(source: str) -> tuple[str, Finder]:
    """Where the tensors are, and how to find the files that describe them."""
    path = pathlib.Path(source).expanduser()
    if path.is_dir():
        files = [path / name for name in ("model.safetensors", "pytorch_model.bin") if (path / name).exists()]
        if not files:
            raise WeightsError(
                f"{source} has no model.safetensors or pytorch_model.bin. Give the file itself."
            )
        return str(files[0]), lambda file: path / file if (path / file).exists() else None
    if hub.is_id(source) and not path.exists():
        return source, lambda file: hub.download(source, file, "give the path of a folder or file.")
    return source, lambda file: None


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


def _fitted(design: Design, tensors: Tensors, *, from_config: bool) -> Design:
    """A transformer's details differ between libraries, and the tensors' names tell which one saved it."""
    if not isinstance(vit := design.network, ViT):
        return design
    positions = next((each for name, each in tensors.items() if "pos" in name and "embed" in name), None)
    head = tensors.get("classifier.weight")  # as transformers calls it
    changes: dict[str, Any] = {
        "grid": vit.grid if positions is None else math.isqrt(positions.size // vit.width),
        "concat": head is not None and vit.layer_scale,
        "mean_pool": head is not None and vit.siglip,
    }
    if not from_config and not (vit.layer_scale or vit.siglip):
        changes["epsilon"] = 1e-6 if head is None else 1e-12
    if "class_token" in tensors:  # torchvision's
        design = dataclasses.replace(design, mean=families.IMAGENET_MEAN, std=families.IMAGENET_STD)
    return dataclasses.replace(design, network=dataclasses.replace(vit, **changes))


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


def _classes(given: Sequence[str] | None, config: Mapping[str, Any], outputs: int) -> tuple[str, ...]:
    if config.get("problem_type") not in (None, "single_label_classification"):
        raise ConfigError(f"This model does {config['problem_type']}. dgjax gives each image one class.")
    listed = config.get("label_names") or [
        name for _, name in sorted(config.get("id2label", {}).items(), key=lambda pair: int(pair[0]))
    ]
    names = [str(name).strip() for name in (given.split(",") if isinstance(given, str) else given or listed)]
    if len(names) != outputs or not all(names):
        raise ConfigError(
            f"The classifier has {outputs} outputs, and {sum(map(bool, names))} classes are named. "
            "Name each, in the order of the outputs: --classes=A,B,…"
        )
    if given and listed and names != listed and sorted(names) == sorted(listed):
        raise ConfigError(f"The model's config has these classes in another order: {', '.join(listed)}.")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        if given:
            raise ConfigError(f"{repeated[0]!r} names two classes. Give each a name of its own.")
        log.warning("These names stand for several outputs, and get their numbers: %s", ", ".join(repeated))
    return tuple(f"{name} ({i})" if name in repeated else name for i, name in enumerate(names))


def _size(size: int | None, name: str) -> int:
    if size is None:
        raise ConfigError("Give the size of the images that it was trained on, as in --image-size=224.")
    backbone, size = backbones.get_backbone(name), settings.check("image_size", size, settings.Count)
    if not backbone.min_size <= size <= 4096 or size % backbone.patch:
        patches = f", in whole patches of {backbone.patch}" if backbone.patch > 1 else ""
        raise ConfigError(f"{name} takes images of {backbone.min_size} to 4096 px{patches}, not {size}.")
    return size


def _say_what_was_assumed(spec: Spec, design: Design, *, normalised: bool, resized: bool) -> None:
    if design.resize:  # the config described the input
        return
    if not normalised:
        log.warning(
            "Assuming mean %s and std %s. If training used others, give --mean and --std.",
            design.mean,
            design.std,
        )
    if not resized:
        log.info(
            "Assuming that whole images are squashed to %d px. Otherwise, give --resize.", spec.image_size
        )
