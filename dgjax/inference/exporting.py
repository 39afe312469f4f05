"""`export`: a model as a `jax.export` function or an ONNX graph, either of which runs without dgjax."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.export
import numpy as np
import safetensors.numpy
from jax import Array

from dgjax.errors import ConfigError, StorageError
from dgjax.inference import onnx
from dgjax.model import Model, saving
from dgjax.model.card import public
from dgjax.nets import ops
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import outputs, storage

EXPORT_VERSION = 1
PLATFORMS = ("cpu", "cuda", "tpu")


def export(model: Model, path: storage.PathLike, *, overwrite: bool = False) -> dict[str, str]:
    """Writes a function from uint8 images `[batch, size, size, 3]` to probabilities, weights included.

    The ending, `.jax` or `.onnx`, chooses the format. Beside it goes `PATH.json`, with the classes, the spec
    and the card, and for JAX `PATH.safetensors`. A DA-ERM model's function also takes a context, which
    `PATH.context` computes from images of the new domain. Files other than an export of this model stay,
    unless `overwrite`. Returns each file by its role.
    """
    file = os.fspath(storage.resolve(path))
    as_onnx = _ending(file) == ".onnx"
    about = _describe(model)
    files = {"function": file}
    if as_onnx:
        about["platforms"] = ["onnx"]
    else:
        files["weights"] = f"{file}.safetensors"
    files["description"] = f"{file}.json"
    if model.spec.head.adapts:
        files["context"] = f"{file}.context"
    earlier = _description(files["description"])
    _check_free(model, files, earlier.get("fingerprint") == about["fingerprint"], overwrite)

    metadata = {"format": "dgjax.export", "version": str(EXPORT_VERSION), "spec": json.dumps(about["spec"])}
    if as_onnx:
        contents = _as_onnx(model, metadata | {"classes": json.dumps(about["classes"])})
    else:
        contents = _as_jax(model) | {"weights": safetensors.numpy.save(saving.named_arrays(model), metadata)}
    # The description goes first, so that an interrupted export is known for this model's when run again.
    storage.write_record(files["description"], "export", EXPORT_VERSION, about)
    for role, content in contents.items():
        storage.write_bytes(files[role], content)
    if "context" in earlier.get("inputs", ()) and "context" not in files:
        storage.resolve(f"{file}.context").unlink(missing_ok=True)
    return files


def _ending(file: str) -> str:
    """A name with no ending gets JAX's format."""
    ending = os.path.splitext(file)[1].lower()
    if ending not in ("", ".jax", ".onnx"):
        raise ConfigError(f"dgjax does not write {ending} files. End the name with .onnx or .jax.")
    return ending


def _functions(model: Model, *, one_by_one: bool) -> dict[str, tuple[Callable[..., Array], dict[str, Any]]]:
    """Each function, with an example of each argument.

    A user's layer may branch on the size of its batch, which an export leaves open. `one_by_one` traces the
    network on one image and maps it over the rest.
    """

    def rows(forward: Callable[[Array], Array], images: Array) -> Array:
        scaled = images.astype(np.float32) / 255
        return jax.vmap(lambda image: forward(image[None])[0])(scaled) if one_by_one else forward(scaled)

    def probabilities(images: Array, context: Array | None = None) -> Array:
        def logits(image: Array) -> Array:
            extra = {} if context is None else {"context": jax.lax.broadcast(context, image.shape[:1])}
            return model({"image": image, **extra}).logits

        return jax.nn.softmax(rows(logits, images))

    def context(images: Array) -> Array:
        return rows(lambda image: model.context({"image": image}), images).mean(0)

    size = model.spec.image_size
    images = {"images": np.random.default_rng(0).integers(0, 256, (3, size, size, 3), np.uint8)}
    prototypes = model.spec.head.prototypes(model.params)
    if prototypes is None:
        return {"function": (probabilities, images)}
    return {
        "function": (probabilities, images | {"context": np.asarray(prototypes[0])}),
        "context": (context, images),
    }


def _as_jax(model: Model) -> dict[str, bytes]:
    contents = {}
    batch = jax.export.symbolic_shape("batch")
    for role, (function, inputs) in _functions(model, one_by_one=True).items():
        images, *others = inputs.values()
        shape = jax.ShapeDtypeStruct((*batch, *images.shape[1:]), images.dtype)
        with ops.stock(), _without_source_paths():
            contents[role] = bytes(
                jax.export.export(jax.jit(function), platforms=PLATFORMS)(shape, *others).serialize()
            )
    return contents


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX notes beside each operation the files and lines that called it, up to the user's own program."""
    wanted = {"jax_include_full_tracebacks_in_locations": True, "jax_traceback_in_locations_limit": 0}
    with contextlib.ExitStack() as restore:
        for name, value in wanted.items():
            restore.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield


def _as_onnx(model: Model, metadata: dict[str, str]) -> dict[str, bytes]:
    if sum(leaf.nbytes for leaf in jax.tree.leaves(model)) > onnx.MOST_BYTES:
        raise ConfigError("An ONNX file holds 2 GiB, and this model is larger. Export it as .jax.")
    names = {"function": "probabilities", "context": "context"}
    functions = _functions(model, one_by_one=False)
    return {role: onnx.serialize(*each, names[role], metadata) for role, each in functions.items()}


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
        "card": public(model.card),
    }


def _check_free(model: Model, files: dict[str, str], is_own: bool, overwrite: bool) -> None:
    inputs = [f"{model.path}/{name}" for name in saving.FILES] if model.path else []
    for file in files.values():
        outputs.check_output(file, "export", is_own=lambda _: is_own, inputs=inputs, overwrite=overwrite)


def _description(file: str) -> dict[str, Any]:
    """That of an earlier export, if there is one."""
    try:
        return storage.read_record(file, "export", EXPORT_VERSION)
    except StorageError:
        return {}
