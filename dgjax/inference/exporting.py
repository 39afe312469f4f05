"""`export`: a model as a serialized `jax.export` function, which runs wherever JAX does."""

import json
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.export
import numpy as np
import safetensors.numpy
from jax import Array

from dgjax.errors import StorageError
from dgjax.model import Model, saving
from dgjax.nets import ops
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import storage

EXPORT_VERSION = 1
PLATFORMS = ("cpu", "cuda", "tpu")


def export(model: Model, path: storage.PathLike, *, overwrite: bool = False) -> dict[str, str]:
    """Writes a function from uint8 images `[batch, size, size, 3]` to probabilities, weights included.

    Beside it go `PATH.json`, with the classes, the spec and the card, and `PATH.safetensors`. A DA-ERM
    model's function also takes a context, which `PATH.context` computes from images of the new domain.
    Files other than an export of this model stay, unless `overwrite`. Returns each file by its role.
    """
    file = os.fspath(storage.resolve(path))
    files = {"function": file, "weights": f"{file}.safetensors", "description": f"{file}.json"}
    files |= {"context": f"{file}.context"} if model.spec.head.adapts else {}
    about = _describe(model)
    _check_free(files, about["fingerprint"], overwrite)
    functions = {role: _serialize(*each) for role, each in _functions(model).items()}
    # The description goes first, so that an interrupted export is known for this model's when run again.
    storage.write_record(files["description"], "export", EXPORT_VERSION, about)
    metadata = {"format": "dgjax.export", "version": str(EXPORT_VERSION), "spec": json.dumps(about["spec"])}
    storage.write_bytes(files["weights"], safetensors.numpy.save(saving.named_arrays(model), metadata))
    for role, content in functions.items():
        storage.write_bytes(files[role], content)
    return files


def _functions(model: Model) -> dict[str, tuple[Any, ...]]:
    """Each function, followed by the shapes of its arguments."""
    size, (batch,) = model.spec.image_size, jax.export.symbolic_shape("batch")
    images = jax.ShapeDtypeStruct((batch, size, size, 3), np.uint8)

    # Networks are traced on one image and mapped over the rest, since a layer may branch on its input's
    # size, and a symbolic size cannot be compared.
    def probabilities(images: Array, context: Array | None = None) -> Array:
        extra = {} if context is None else {"context": context[None]}
        logits = jax.vmap(lambda image: model({"image": image[None] / 255, **extra}).logits[0])(images)
        return jax.nn.softmax(logits)

    def context(images: Array) -> Array:
        return jax.vmap(lambda image: model.context({"image": image[None] / 255})[0])(images).mean(0)

    if (prototypes := model.spec.head.prototypes(model.params)) is None:
        return {"function": (probabilities, images)}
    vector = jax.ShapeDtypeStruct(prototypes.shape[1:], np.float32)
    return {"function": (probabilities, images, vector), "context": (context, images)}


def _serialize(function: Callable[..., Array], *shapes: jax.ShapeDtypeStruct) -> bytes:
    with ops.stock():
        return bytes(jax.export.export(jax.jit(function), platforms=PLATFORMS)(*shapes).serialize())


def _describe(model: Model) -> dict[str, Any]:
    spec = model.spec
    backbones = {name: get_backbone(name) for name in spec.towers.values()}
    images = {"dtype": "uint8", "shape": ["batch", spec.image_size, spec.image_size, 3], "colours": "RGB"}
    prototypes = spec.head.prototypes(model.params)
    context = {} if prototypes is None else {"context": {"dtype": "float32", "shape": [prototypes.shape[1]]}}
    return {
        "classes": spec.classes,
        "inputs": {"images": images | {"resize": spec.resize}} | context,
        "output": {"dtype": "float32", "shape": ["batch", len(spec.classes)], "holds": "probabilities"},
        "platforms": PLATFORMS,
        "jax": jax.__version__,
        "spec": spec.as_dict(),
        "normalisation": {name: {"mean": each.mean, "std": each.std} for name, each in backbones.items()},
        "fingerprint": storage.digest([spec.as_dict(), saving.fingerprint(model)]),
        "card": dict(model.card),
    }


def _check_free(files: dict[str, str], fingerprint: str, overwrite: bool) -> None:
    taken = [path for path in map(storage.resolve, files.values()) if storage.exists(path)]
    if folder := next((path for path in taken if path.is_dir()), None):
        raise StorageError(f"{folder} is a folder. Name the file to write, such as {folder / 'model.jax'}.")
    if taken and not overwrite and _exported(files["description"]) != fingerprint:
        raise StorageError(
            f"{taken[0]} exists, and is no export of this model. Choose another name, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )


def _exported(description: str) -> str | None:
    try:
        return storage.read_record(description, "export", EXPORT_VERSION).get("fingerprint")
    except StorageError:
        return None
