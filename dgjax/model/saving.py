"""A model's folder: its weights, its reference if it has one, its card, and `spec.json`, written last."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from dgjax.errors import ConfigError, StorageError
from dgjax.model import Mask, Model, Spec
from dgjax.model.card import markdown
from dgjax.model.reference import Reference
from dgjax.model.spec import LATER
from dgjax.nets.backbones import BUILT_IN, define, get_backbone
from dgjax.nets.families import Design
from dgjax.nets.unet import UNet
from dgjax.runtime import ranges, resizing, storage
from dgjax.runtime.settings import RESIZE_MODES

# Version 2 added designs, more ways to resize and the later fields of a spec. A model with none is written as
# version 1. A reference changes no prediction, so either may have one.
MODEL_VERSION = 2
CARD_VERSION = 1
WEIGHTS, CARD, SPEC = "weights.safetensors", "card.json", "spec.json"
REFERENCE, REFERENCE_VERSION = "reference.safetensors", 1


def named_arrays(model: Model) -> dict[str, np.ndarray]:
    """Every array under its path, such as `params/head/kernel`."""
    flat = traverse_util.flatten_dict({"params": model.params, "stats": model.stats}, sep="/")
    return {name: np.asarray(array, order="C") for name, array in flat.items()}


def fingerprint(tree: Any) -> str:
    """A hash of a pytree's arrays and of where they are in it."""
    hashed = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        hashed.update(f"{jax.tree_util.keystr(path)}{leaf.shape}".encode())
        hashed.update(np.asarray(leaf).tobytes())
    return hashed.hexdigest()[:16]


def save(model: Model, path: storage.PathLike, *, overwrite: bool = False) -> None:
    """Writes a self-contained folder. A different model that is already there stays, unless `overwrite`."""
    folder = storage.resolve(path)
    weights = safetensors.numpy.save(named_arrays(model))
    checksum = hashlib.sha256(weights).hexdigest()
    if not overwrite and (folder / SPEC).exists():
        there = storage.read_record(folder / SPEC, "model", MODEL_VERSION)
        if there["sha256"] != checksum or _parse_spec(there["spec"]) != model.spec:
            raise StorageError(f"{folder} holds another model. Choose a new folder, or pass overwrite=True.")
    storage.write_bytes(folder / WEIGHTS, weights)
    save_card(folder, model.card)
    fields = {"spec": model.spec.as_dict(), "normalisation": _normalisation(model.spec)}
    if designs := _designs(model.spec):
        fields["designs"] = designs
    if model.reference:
        content = safetensors.numpy.save(model.reference.as_arrays())
        storage.write_bytes(folder / REFERENCE, content)
        fields["reference"] = {"version": REFERENCE_VERSION, "sha256": hashlib.sha256(content).hexdigest()}
    later = designs or fields["spec"].keys() & LATER or model.spec.resize not in RESIZE_MODES
    version = MODEL_VERSION if later else 1
    storage.write_record(folder / SPEC, "model", version, fields | {"sha256": checksum})


def save_card(folder: storage.PathLike, card: Mapping[str, Any]) -> None:
    storage.write_record(storage.resolve(folder) / CARD, "card", CARD_VERSION, {"card": dict(card)})
    storage.write_bytes(storage.resolve(folder) / "card.md", markdown(card).encode(errors="backslashreplace"))


def load_card(folder: storage.PathLike) -> dict[str, Any]:
    return storage.read_record(storage.resolve(folder) / CARD, "card", CARD_VERSION)["card"]


def load(path: storage.PathLike) -> Model:
    """Opens a model's folder. It holds JSON and plain arrays, so opening it runs nobody's code."""
    folder = storage.resolve(path)
    if not (folder / SPEC).exists():
        raise StorageError(
            f"No model in {folder}: it has no {SPEC}. Give the folder that training printed as its model, "
            "or one written by dgjax.save."
        )
    record = storage.read_record(folder / SPEC, "model", MODEL_VERSION)
    try:
        spec, checksum, normalisation = _parse_spec(record["spec"]), record["sha256"], record["normalisation"]
        designs = {name: Design.from_dict(each) for name, each in record.get("designs", {}).items()}
        weights = (folder / WEIGHTS).read_bytes()
    except (KeyError, TypeError, ValueError, OSError, ConfigError) as error:
        raise StorageError(f"The model in {folder} is incomplete ({error}). Copy it again.") from error
    if hashlib.sha256(weights).hexdigest() != checksum:
        raise StorageError(f"{folder / WEIGHTS} does not match its checksum. Copy the model again.")
    for name, design in designs.items():
        define(name, design)
    if normalisation != _normalisation(spec):
        raise StorageError(f"The model in {folder} needs its backbones registered with {normalisation}.")
    arrays = traverse_util.unflatten_dict(safetensors.numpy.load(weights), sep="/")
    reference = _load_reference(folder, record["reference"]) if "reference" in record else None
    model = Model(spec, arrays["params"], arrays.get("stats", {}), load_card(folder), str(folder), reference)
    if reason := _mismatch(model):
        raise StorageError(
            f"{folder / SPEC} does not fit the model: {reason}. Undo any edit, or copy it again."
        )
    return model


def _load_reference(folder: epath.Path, about: Mapping[str, Any]) -> Reference:
    if about["version"] > REFERENCE_VERSION:
        raise StorageError(f"{folder / REFERENCE} has a later format. Upgrade dgjax to open it.")
    with storage.reading(folder / REFERENCE):
        content = (folder / REFERENCE).read_bytes() if storage.exists(folder / REFERENCE) else b""
    if hashlib.sha256(content).hexdigest() != about["sha256"]:
        raise StorageError(f"{folder / REFERENCE} is missing or damaged. Copy the model again.")
    return Reference.from_arrays(safetensors.numpy.load(content))


def _mismatch(model: Model) -> str:
    """Why the spec, which people edit to rename classes, cannot describe these weights."""
    spec, size = model.spec, model.spec.image_size
    if not all(isinstance(name, str) for name in spec.classes) or len(set(spec.classes)) < len(spec.classes):
        return "its classes must be texts that all differ"
    if not isinstance(size, int) or size < 1 or not resizing.PATTERN.fullmatch(str(spec.resize)):
        return f"it has image_size {size!r} and resize {spec.resize!r}"
    if "prototypes" in model.params:  # DA-ERM's first stage, which predicts no classes
        return ""
    if missing := spec.parts - model.params.keys():
        return f"the weights have no {', '.join(sorted(missing))}"
    features, domain = jax.ShapeDtypeStruct((1, spec.width), np.float32), np.zeros(1, np.int32)
    try:
        outputs = jax.eval_shape(Model.classify, model, features, {"domain": domain}).shape[-1]
    except (TypeError, ValueError, KeyError):
        return f"the weights' head does not take the {spec.width} features of {spec.backbone}"
    if outputs != len(spec.classes):
        return f"it names {len(spec.classes)} classes, and the weights predict {outputs}"
    return ""


def _normalisation(spec: Spec) -> dict[str, dict[str, list[float]]]:
    backbones = {name: get_backbone(name) for name in spec.towers.values()}
    return {name: {"mean": list(each.mean), "std": list(each.std)} for name, each in backbones.items()}


def _designs(spec: Spec) -> dict[str, Any]:
    """The networks that have no name in dgjax, so that the model opens without the hub."""
    found = {name: get_backbone(name).design for name in spec.towers.values() if name not in BUILT_IN}
    return {name: design.as_dict() for name, design in found.items() if design}


def _parse_spec(fields: dict[str, Any]) -> Spec:
    nested: dict[str, Any] = {
        "classes": tuple(fields["classes"]),
        "sources": tuple(fields["sources"]),
        "mapper": fields["mapper"] and UNet(**fields["mapper"]),
        "masks": tuple(Mask(**mask) for mask in fields["masks"]),
        "pixel_range": ranges.parse(fields.get("pixel_range")),
    }
    return Spec(**fields | nested)
