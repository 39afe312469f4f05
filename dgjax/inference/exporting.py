"""`export`: a model as a `jax.export` function or an ONNX graph, either of which runs without dgjax."""

import contextlib
import importlib.util
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.export
import numpy as np
import safetensors.numpy
from etils import epath
from jax import Array

from dgjax.errors import ConfigError, DataError, StorageError
from dgjax.inference import passes, prediction
from dgjax.inference.doubt import threshold
from dgjax.model import Model, saving
from dgjax.model.card import public
from dgjax.model.first_reference import FirstReference
from dgjax.nets import ops
from dgjax.runtime import file_sets, outputs, storage
from dgjax.runtime.console import log

EXPORT_VERSION = 1
PLATFORMS = ("cpu", "cuda", "tpu")
MOST_ONNX_BYTES = 2**31 - 2**24  # of weights. A protocol buffer holds 2 GiB
MOST_CHECKED = 100  # images

Function = tuple[Callable[..., dict[str, Array]], dict[str, Any]]  # with an example of each argument


def export(
    model: Model,
    path: storage.PathLike,
    *,
    doubt: bool = False,
    max_error: float | None = None,
    bits: int = 32,
    check_on: Any = None,
    fixed_size: bool = False,
    overwrite: bool = False,
) -> dict[str, str]:
    """Writes a function from uint8 RGB images to probabilities, weights included. Returns its files by role.

    Beside it goes `PATH.json`, with the classes, the spec and the card, and for JAX `PATH.safetensors`. A
    DA-ERM model's function also takes a context, which `PATH.context` computes from images of the new domain.

    Args:
        model: The model to export.
        path: A name that ends in `.onnx`, for a graph that resizes images of any size, or in `.jax`.
        doubt: Adds the outputs `unfamiliar` and `abstain` to an ONNX graph.
        max_error: With `doubt`, as in `predict`.
        bits: 16 or 8 gives a smaller ONNX file, which is checked against the full one.
        check_on: Images for that check, as in `predict`. Required with 8 bits. Without them, 16 bits are
            checked on random images.
        fixed_size: Leaves the resizing out of an ONNX graph, as TensorRT needs. A `.jax` function has none.
        overwrite: Replaces files other than an export of this model.
    """
    file = storage.resolve(path)
    as_onnx = _is_onnx(file)
    _check_options(as_onnx, doubt, max_error, bits, check_on)
    least = _abstains_below(model, max_error) if doubt else None
    about = _describe(model, resizes=as_onnx and not fixed_size)
    names = _names(file.name, model, as_onnx)
    _check_free(model, file.parent, names, about, overwrite)

    if as_onnx:
        images = _checked_images(model, check_on) if bits < 32 else None
        about |= {"platforms": ["onnx"], "bits": bits}
        graphs = _onnx_graphs(model, least, fixed_size, _metadata(about))
        if least is not None:  # which may be infinite, and JSON has no infinity
            about["doubt"] = {"outputs": ["unfamiliar", "abstain"], "abstains_below": min(least, 2)}
        if images is not None:
            graphs, check = _smaller(graphs, bits, images)
            about["check"] = check | {"on": "noise" if check_on is None else "images"}
        contents = {role: graph.SerializeToString() for role, graph in graphs.items()}
    else:
        weights = safetensors.numpy.save(saving.named_arrays(model), _metadata(about))
        contents = _as_jax(model) | {"weights": weights}
    contents["description"] = storage.record_bytes("export", EXPORT_VERSION, about)

    with file_sets.locked(file):
        earlier = _check_free(
            model, file.parent, names, about, overwrite
        )  # again, now that nobody else writes
        stale = {f"{file.name}.context": None} if "context" in earlier.get("inputs", ()) else {}
        file_sets.write(file.parent, stale | {name: contents[role] for role, name in names.items()})
    return {role: os.fspath(file.parent / name) for role, name in reversed(names.items())}


def _is_onnx(file: epath.Path) -> bool:
    """A name with no ending gets JAX's format."""
    ending = file.suffix.lower()
    if ending not in ("", ".jax", ".onnx"):
        raise ConfigError(f"dgjax does not write {ending} files. End the name with .onnx or .jax.")
    return ending == ".onnx"


def _names(name: str, model: Model, as_onnx: bool) -> dict[str, str]:
    """The files by role, in the order in which they are written."""
    names = {"description": f"{name}.json"}
    if model.spec.head.adapts:
        names["context"] = f"{name}.context"
    if not as_onnx:
        names["weights"] = f"{name}.safetensors"
    return names | {"function": name}


def _check_options(as_onnx: bool, doubt: bool, max_error: float | None, bits: int, check_on: Any) -> None:
    if bits not in (32, 16, 8):
        raise ConfigError(f"bits must be 32, 16 or 8, not {bits!r}.")
    if not as_onnx and (doubt or bits < 32):
        raise ConfigError("--doubt and --bits are for ONNX. End the name with .onnx.")
    if max_error is not None and not doubt:
        raise ConfigError("--max-error sets the output `abstain`. Add --doubt.")
    if bits == 8 and check_on is None:
        raise ConfigError(
            "8 bits can change answers. Give some of your images to check them on: --check-on=PATH."
        )
    if bits == 32 and check_on is not None:
        raise ConfigError("--check-on compares a smaller file with the full one. Add --bits=16 or --bits=8.")
    if as_onnx and not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime", "onnxscript"))):
        raise ConfigError('ONNX needs its extra. In the clone of dgjax, run: pip install ".[onnx]"')


def _abstains_below(model: Model, max_error: float | None) -> float:
    """The confidence below which the export abstains. Raises if the model's doubt cannot be exported."""
    if model.reference is None:
        raise ConfigError(
            "This model keeps no statistics of its sources, so it cannot mark images. Remove --doubt."
        )
    if isinstance(model.reference, FirstReference):
        raise ConfigError(
            "This model stores the features of single images, which an export must not hold. Run "
            "dgjax.save(dgjax.load(DIR), DIR) to replace them with statistics, and export again."
        )
    least = threshold(model, max_error)
    if least is None:
        log.warning(
            "This model has no record of its errors, so `abstain` is always false. See `dgjax adapt`."
        )
    return least or 0.0


def _functions(model: Model, *, one_by_one: bool, features: bool = False) -> dict[str, Function]:
    """Each returns its outputs by name.

    A user's layer may branch on the size of its batch, which an export leaves open. `one_by_one` traces the
    network on one image and maps it over the rest.
    """

    def rows(forward: Callable[[Array], Any], images: Array) -> Any:
        def alone(image: Array) -> Any:
            return jax.tree.map(lambda batch: batch[0], forward(image[None]))

        scaled = images.astype(np.float32) / 255
        return jax.vmap(alone)(scaled) if one_by_one else forward(scaled)

    def classify(images: Array, context: Array | None = None) -> dict[str, Array]:
        def forward(image: Array) -> dict[str, Array]:
            extra = {} if context is None else {"context": jax.lax.broadcast(context, image.shape[:1])}
            return passes.outputs(model, {"image": image, **extra})

        found = rows(forward, images)
        wanted = {"features": found["features"]} if features else {}
        return wanted | {"probabilities": jax.nn.softmax(found["logits"])}

    def context(images: Array) -> dict[str, Array]:
        return {"context": rows(lambda image: model.context({"image": image}), images).mean(0)}

    images = {"images": _noise(model, 3)}
    prototypes = model.spec.head.prototypes(model.params)
    if prototypes is None:
        return {"function": (classify, images)}
    return {
        "function": (classify, images | {"context": np.asarray(prototypes[0])}),
        "context": (context, images),
    }


def _noise(model: Model, count: int) -> np.ndarray:
    size = model.spec.image_size
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)


def _as_jax(model: Model) -> dict[str, bytes]:
    contents = {}
    batch = jax.export.symbolic_shape("batch")
    for role, (function, inputs) in _functions(model, one_by_one=True).items():
        images, *others = inputs.values()
        shape = jax.ShapeDtypeStruct((*batch, *images.shape[1:]), images.dtype)
        with ops.portable(), _without_source_paths():
            exported = jax.export.export(jax.jit(_only_output(function)), platforms=PLATFORMS)(shape, *others)
        contents[role] = bytes(exported.serialize())
    return contents


def _only_output(function: Callable[..., dict[str, Array]]) -> Callable[..., Array]:
    return lambda *arguments: next(iter(function(*arguments).values()))


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX notes beside each operation the files and lines that called it, up to the user's own program."""
    wanted = {"jax_include_full_tracebacks_in_locations": True, "jax_traceback_in_locations_limit": 0}
    with contextlib.ExitStack() as restore:
        for name, value in wanted.items():
            restore.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield


def _onnx_graphs(
    model: Model, least: float | None, fixed_size: bool, metadata: dict[str, str]
) -> dict[str, Any]:
    """With `least`, the function has the marks of doubt."""
    from dgjax.inference.onnx import assemble, convert

    if sum(leaf.nbytes for leaf in jax.tree.leaves(model)) > MOST_ONNX_BYTES:
        raise ConfigError("An ONNX file holds 2 GiB, and this model is larger. Export it as .jax.")
    graphs = {}
    for role, (function, inputs) in _functions(model, one_by_one=False, features=least is not None).items():
        first = {"images" if fixed_size else "resized": inputs["images"]}
        others = {name: each for name, each in inputs.items() if name != "images"}
        graphs[role] = convert.convert(function, first | others, metadata)
        if not fixed_size:
            assemble.add_resizing(graphs[role].graph, model.spec)
    if model.reference and least is not None:
        assemble.add_doubt(graphs["function"].graph, model.reference, least)
    return graphs


def _checked_images(model: Model, given: Any) -> np.ndarray:
    """Some of the images, evenly spaced, as the model sees them."""
    if given is None:
        return _noise(model, 16)
    items = list(prediction.items(given, model.spec.pixel_range, None))
    if not items:
        raise DataError("There are no images to check the smaller file on.")
    spaced = items[:: math.ceil(len(items) / MOST_CHECKED)]
    return np.stack([prediction.pixels(model, read(), path) for path, read in spaced])


def _smaller(full: dict[str, Any], bits: int, images: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
    """The graphs with weights in fewer bits, and how their answers differ."""
    from dgjax.inference.onnx import shrink

    small = {role: shrink.shrunk(graph, bits) for role, graph in full.items()}
    return small, shrink.compare(small, full, images)


def _describe(model: Model, resizes: bool) -> dict[str, Any]:
    spec = model.spec
    sides: list[Any] = ["height", "width"] if resizes else [spec.image_size] * 2
    images = {"dtype": "uint8", "shape": ["batch", *sides, 3], "colours": "RGB", "resize": spec.resize}
    prototypes = spec.head.prototypes(model.params)
    context = {} if prototypes is None else {"context": {"dtype": "float32", "shape": [prototypes.shape[1]]}}
    return {
        "classes": spec.classes,
        "inputs": {"images": images} | context,
        "output": {"dtype": "float32", "shape": ["batch", len(spec.classes)], "holds": "probabilities"},
        "platforms": PLATFORMS,
        "jax": jax.__version__,
        "spec": saving.spec_fields(spec),
        "normalisation": saving.normalisation(spec),
        "fingerprint": storage.digest([spec.as_dict(), saving.fingerprint(model)]),
        "card": public(model.card),
    }


def _metadata(about: dict[str, Any]) -> dict[str, str]:
    texts = {name: json.dumps(about[name]) for name in ("spec", "classes")}
    return {"format": "dgjax.export", "version": str(EXPORT_VERSION), **texts}


def _check_free(
    model: Model, folder: epath.Path, names: dict[str, str], about: dict[str, Any], overwrite: bool
) -> dict[str, Any]:
    """Returns the description of the export that is there, if any."""
    earlier = description(folder / names["description"])
    is_own = earlier.get("fingerprint") == about["fingerprint"]
    inputs = [f"{model.path}/{name}" for name in saving.FILES] if model.path else []
    for name in names.values():
        outputs.check_output(
            folder / name, "export", is_own=lambda _: is_own, inputs=inputs, overwrite=overwrite
        )
    return earlier


def description(file: storage.PathLike) -> dict[str, Any]:
    """An export's JSON, or nothing if the file is not one."""
    try:
        return storage.read_record(file, "export", EXPORT_VERSION)
    except StorageError:
        return {}
