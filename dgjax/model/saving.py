"""A model's folder: its weights, its reference if it has one, its card, and `spec.json`."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from dgjax.errors import ConfigError, StorageError
from dgjax.model import Mask, Model, Partner, Spec, first_reference
from dgjax.model.card import HEADING, markdown, public
from dgjax.model.reference import Reference
from dgjax.nets.backbones import BUILT_IN, define, get_backbone
from dgjax.nets.families import Design
from dgjax.nets.unet import UNet
from dgjax.runtime import file_sets, outputs, ranges, resizing, storage

MODEL_VERSION = 3  # each earlier one has fewer fields in its spec, and fewer ways to resize
CARD_VERSION = 1
REFERENCE_VERSION = 3  # version 2 has no baselines
WEIGHTS = "weights.safetensors"
REFERENCE = "reference.safetensors"
CARD = "card.json"
CARD_TEXT = "card.md"
SPEC = "spec.json"
FILES = (SPEC, WEIGHTS, REFERENCE, CARD_TEXT, CARD)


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
    """Writes a self-contained folder, which holds no image, no image's features or hash, and no path.

    The model's files change all at once or not at all, and the folder's other files stay. Without
    `overwrite`, it replaces neither another model nor a file of yours that has the name of one of a model's.
    """
    folder = storage.resolve(path)
    files = _files(model)
    with file_sets.locked(folder / SPEC):
        if not overwrite and _holds(folder, model, files):
            outputs.check_output(folder / CARD_TEXT, "card", is_own=_is_a_card)
        else:
            check_free(folder, overwrite=overwrite)
        file_sets.write(folder, files)
    _remove_stored_analysis(folder / "analysis")


def check_free(
    folder: epath.Path, *, inputs: Sequence[storage.PathLike] = (), overwrite: bool = False
) -> None:
    """Raises a StorageError unless a new model may go in `folder`. None of the `inputs` is ever replaced."""
    if storage.exists(folder) and not folder.is_dir():
        raise StorageError(f"{folder} is a file. Give the name of a folder for the model.")
    is_a_model = holds_a_model(folder)
    is_own = is_a_model or _has_record(folder / CARD, "card")  # a save that was cut short wrote that first
    for name in FILES:
        outputs.check_output(
            folder / name, "model", is_own=lambda _: is_own, inputs=inputs, overwrite=overwrite
        )
    if is_a_model and not overwrite:
        raise StorageError(
            f"{folder} holds another model. Choose a new folder, or replace it with --overwrite "
            "(overwrite=True in Python)."
        )


def holds_a_model(folder: epath.Path) -> bool:
    return _has_record(folder / SPEC, "model")


def _holds(folder: epath.Path, model: Model, files: file_sets.Files) -> bool:
    """Whether the model there is this one. Adapting may change nothing but the reference and the card."""
    if not holds_a_model(folder):
        return False
    there = storage.read_record(folder / SPEC, "model", MODEL_VERSION)
    if there["sha256"] != _checksum(files[WEIGHTS]) or _parse_spec(there["spec"]) != model.spec:
        return False
    card = storage.sound_record(folder / CARD, "card", CARD_VERSION) or {"card": {}}
    adapted = public(card["card"]).get("adapted")
    if adapted != public(model.card).get("adapted"):
        return False
    return not adapted or _reference_file(_load_reference(folder, there)) == files[REFERENCE]


def _is_a_card(file: epath.Path) -> bool:
    return outputs.first_bytes(file).startswith(HEADING.encode())


def _has_record(file: epath.Path, kind: str) -> bool:
    return storage.exists(file) and not file.is_dir() and bool(storage.sound_record(file, kind, sys.maxsize))


def _files(model: Model) -> file_sets.Files:
    weights = safetensors.numpy.save(named_arrays(model))
    reference = _reference_file(model.reference)
    card = public(model.card)
    fields: dict[str, Any] = {"spec": spec_fields(model.spec), "normalisation": normalisation(model.spec)}
    fields["spec_digest"] = storage.digest(fields["spec"])
    if designs := _designs(model.spec):
        fields["designs"] = designs
    if reference:
        fields["reference"] = {"version": REFERENCE_VERSION, "sha256": _checksum(reference)}
    return {
        CARD: storage.record_bytes("card", CARD_VERSION, {"card": card}),
        CARD_TEXT: markdown(card).encode(errors="backslashreplace"),
        WEIGHTS: weights,
        REFERENCE: reference,
        SPEC: storage.record_bytes("model", MODEL_VERSION, fields | {"sha256": _checksum(weights)}),
    }


def spec_fields(spec: Spec) -> dict[str, Any]:
    """The spec as users read it. `pixel_range` is always there, and None unless the model has one."""
    return spec.as_dict() | {"pixel_range": spec.pixel_range}


def _remove_stored_analysis(folder: epath.Path) -> None:
    """An earlier release's `analyze` wrote into the model's folder, and some figures show real images."""
    index = folder / "analysis.json"
    if not folder.is_dir() or not _has_record(index, "analysis"):
        return
    drawn = storage.read_record(index, "analysis", sys.maxsize).get("results", {})
    figures = [file for file in folder.iterdir() if file.stem in drawn and file.suffix in (".png", ".svg")]
    for file in [*figures, index]:
        file.unlink()
    if not storage.is_remote(folder) and not any(folder.iterdir()):
        folder.rmdir()


def _reference_file(reference: Reference | None) -> bytes | None:
    if reference is None:
        return None
    arrays = {name: np.asarray(array, order="C") for name, array in reference.as_arrays().items()}
    return safetensors.numpy.save(arrays)


def _checksum(content: bytes | None) -> str:
    return hashlib.sha256(content or b"").hexdigest()


def load_card(folder: storage.PathLike) -> dict[str, Any]:
    return storage.read_record(storage.resolve(folder) / CARD, "card", CARD_VERSION)["card"]


def load(path: storage.PathLike) -> Model:
    """Opens a model's folder. It holds JSON and plain arrays, so opening it runs nobody's code."""
    folder = storage.resolve(path)
    if not holds_a_model(folder) and holds_a_model(spare := file_sets.spare(folder / SPEC)):
        folder = spare
    if not (folder / SPEC).exists():
        raise StorageError(
            f"No model in {folder}: it has no {SPEC}. Give the folder that training printed as its model, "
            "or one written by dgjax.save."
        )
    record = storage.read_record(folder / SPEC, "model", MODEL_VERSION)
    try:
        spec = _parse_spec(record["spec"])
        trained_with = record["normalisation"]
        designs = {name: Design.from_dict(each) for name, each in record.get("designs", {}).items()}
        weights = (folder / WEIGHTS).read_bytes()
    except (KeyError, TypeError, ValueError, OSError, ConfigError) as error:
        raise StorageError(f"The model in {folder} is incomplete ({error}). Copy it again.") from error
    if _checksum(weights) != record.get("sha256"):
        raise StorageError(f"{folder / WEIGHTS} does not match its checksum. Copy the model again.")
    for name, design in designs.items():
        define(name, design)
    if trained_with != normalisation(spec):
        raise StorageError(f"The model in {folder} needs its backbones registered with {trained_with}.")
    arrays = traverse_util.unflatten_dict(safetensors.numpy.load(weights), sep="/")
    reference = _load_reference(folder, record)
    model = Model(spec, arrays["params"], arrays.get("stats", {}), load_card(folder), str(folder), reference)
    edited = record.get("spec_digest") != storage.digest(record["spec"])
    if reason := edited and _mismatch(model):  # which traces the network
        raise StorageError(
            f"{folder / SPEC} does not fit the model: {reason}. Undo any edit, or copy it again."
        )
    return model


def _load_reference(folder: epath.Path, record: Mapping[str, Any]) -> Reference | None:
    if not (about := record.get("reference")):
        return None
    if about["version"] > REFERENCE_VERSION:
        raise StorageError(f"{folder / REFERENCE} has a later format. Upgrade dgjax to open it.")
    with storage.reading(folder / REFERENCE):
        content = (folder / REFERENCE).read_bytes() if storage.exists(folder / REFERENCE) else b""
    if _checksum(content) != about["sha256"]:
        raise StorageError(f"{folder / REFERENCE} is missing or damaged. Copy the model again.")
    arrays = safetensors.numpy.load(content)
    return first_reference.migrate(arrays) if about["version"] == 1 else Reference.from_arrays(arrays)


def _mismatch(model: Model) -> str:
    """Why the spec, which people edit to rename classes, cannot describe these weights."""
    spec = model.spec
    size = spec.image_size
    if not all(isinstance(name, str) for name in spec.classes) or len(set(spec.classes)) < len(spec.classes):
        return "its class names must be strings that all differ"
    if not isinstance(size, int) or size < 1 or not resizing.PATTERN.fullmatch(str(spec.resize)):
        return f"it has image_size {size!r} and resize {spec.resize!r}"
    if "prototypes" in model.params:  # DA-ERM's first stage, which predicts no classes
        return ""
    if missing := spec.parts - model.params.keys():
        return f"the weights have no {', '.join(sorted(missing))}"
    features = jax.ShapeDtypeStruct((1, spec.width), np.float32)
    try:
        logits = jax.eval_shape(Model.classify, model, features, {"domain": np.zeros(1, np.int32)})
    except (TypeError, ValueError, KeyError):
        return f"the weights' head does not take the {spec.width} features of {spec.backbone}"
    if logits.shape[-1] != len(spec.classes):
        return f"it names {len(spec.classes)} classes, and the weights predict {logits.shape[-1]}"
    return ""


def normalisation(spec: Spec) -> dict[str, dict[str, list[float]]]:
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
        "partner": Partner(**fields["partner"]) if fields.get("partner") else None,
        "pixel_range": ranges.parse(fields.get("pixel_range")),
    }
    return Spec(**fields | nested)
