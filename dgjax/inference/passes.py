"""The one batched pass of a model over images, and the table of predictions that it makes. In float32."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from dgjax.data import Images
from dgjax.data.batches import Example, Reader, prefetch
from dgjax.data.images import with_range
from dgjax.data.names import spellings
from dgjax.errors import ConfigError, DataError
from dgjax.model import Inputs, Model, Outputs
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import devices
from dgjax.runtime.console import progress
from dgjax.scoring.predictions import Predictions, concatenate

Forward = Callable[[Model, Inputs], Any]


class NotFinite(DataError):
    """A model's output for an image is NaN or infinite, so it has no prediction."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"The model's output for {path} is not a finite number, so it has no prediction. If that is so "
            "for every image, its weights are damaged. Otherwise remove the image, or check the backbone."
        )


def batch_size(model: Model) -> int:
    """Fixed for a model, so that an image's outputs are rounded the same way whichever set it comes in.

    On a CPU each batch transforms the kernels anew, which weighs most on small images, and a transformer is
    quickest while its tokens fit the cache. On an accelerator, 128 images would fill memory with the U-Net.
    """
    spec = model.spec
    if not devices.on_cpu():
        return (32 if spec.mapper else 128) * devices.mesh().size
    large = 4 if get_backbone(spec.backbone).patch > 1 else 16
    return (48 if spec.image_size <= 128 else large) * devices.mesh().size


@functools.lru_cache(maxsize=32)
def compiled(forward: Forward) -> Callable[..., Any]:
    """`forward` on a batch of uint8 images. Rows of `constants` are the same for every image."""

    def run(model: Model, batch: dict[str, Array], constants: dict[str, Array]) -> Any:
        rows = len(next(iter(batch.values())))
        inputs = batch | {name: jax.lax.broadcast(value, (rows,)) for name, value in constants.items()}
        if "image" in inputs:
            inputs["image"] = inputs["image"] / 255
        return forward(model, inputs)

    return jax.jit(run, out_shardings=devices.replicated())


def batched(
    forward: Forward,
    model: Model,
    example: Callable[[int], Example],
    count: int,
    size: int,
    constants: Mapping[str, Any],
) -> Iterator[Any]:
    """`forward`'s outputs for examples 0 to `count` − 1, `size` at a time, each in exactly one row."""

    def batch(start: int) -> dict[str, Array]:
        indices = np.minimum(np.arange(start, start + size), count - 1)  # the last batch is padded
        examples = map(example, indices[devices.own_rows(size)].tolist())
        return devices.assemble(jax.tree.map(lambda *rows: np.stack(rows), *examples))

    model = devices.replicate(model)
    batches = [batch(0)] if 0 < count <= size else _read_ahead(batch, count, size)
    for start, rows in zip(range(0, count, size), batches, strict=True):
        found = jax.device_get(compiled(forward)(model, rows, constants))
        yield jax.tree.map(operator.itemgetter(slice(count - start)), found)


def _read_ahead(batch: Callable[[int], Any], count: int, size: int) -> Iterator[Any]:
    import grain  # slow to import, and `predict` does not need it

    return prefetch(grain.MapDataset.range(0, count, size).map(batch))


def stream(
    forward: Forward, model: Model, images: Images, read: Reader | None = None, **constants: Any
) -> Iterator[Any]:
    """`forward`'s outputs for a set of images, a batch at a time."""
    read = read or Reader(model.spec.image_size, model.spec.resize)
    example = functools.partial(read, with_range(images, model.spec.pixel_range))
    size = batch_size(model)
    with progress(desc=images.name, total=len(images), unit="image") as bar:
        for found in batched(forward, model, example, len(images), size, constants):
            yield found
            bar.update(len(jax.tree.leaves(found)[0]))


def gather(
    forward: Forward, model: Model, images: Images, read: Reader | None = None, **constants: Any
) -> Any:
    """`stream`, joined into one row per image."""
    batches = stream(forward, model, images, read, **constants)
    return jax.tree.map(lambda *rows: np.concatenate(rows), *batches)


def outputs(model: Model, inputs: Inputs) -> dict[str, Array]:
    """What a prediction is made from. The features are masked, and as the head reads them."""
    logits, unmasked, mask = model(inputs)
    return {"logits": logits, "mean_masks": mask.mean(-1), "features": model.spec.head.reads(unmasked * mask)}


def tabulate(model: Model, batch: Mapping[str, np.ndarray]) -> Predictions:
    """One batch of `outputs` as unlabelled rows. Its features are dropped, once their distances are known."""
    columns = {"mean_masks": batch["mean_masks"]}
    if model.reference:
        columns["distances"] = model.reference.distances(batch["features"])
    return Predictions.of(model.spec.classes, batch["logits"], **columns)


def predict(model: Model, images: Images, read: Reader | None = None, **constants: Any) -> Predictions:
    """The table of a model's predictions on labelled images."""
    table = concatenate(
        [tabulate(model, batch) for batch in stream(outputs, model, images, read, **constants)]
    )
    require_finite(table.logits, images)
    return dataclasses.replace(
        table,
        ids=with_range(images, None).digests,
        domains=np.full(len(images), images.name),
        groups=images.groups,
        labels=np.array(_spelled_as_in(model, images))[images.labels],
    )


def features(model: Model, images: Images, read: Reader | None = None, **constants: Any) -> np.ndarray:
    """What the model's head reads of each image."""
    rows = gather(outputs, model, images, read, **constants)["features"]
    require_finite(rows, images)
    return rows


def require_finite(rows: np.ndarray, images: Images) -> None:
    finite = np.isfinite(rows).all(1)
    if not finite.all():
        raise NotFinite(images.path(int(finite.argmin())))


def embed(model: Model, images: Images, context: np.ndarray | None = None) -> Outputs:
    """Logits, unmasked features and masks, one row per image."""
    return gather(Model.__call__, model, images, **conditioning(model, images.name, context))


def context_of(model: Model, images: Images) -> np.ndarray | None:
    """A domain's context, for a head that adapts: the mean embedding of some of its unlabelled images."""
    return gather(Model.context, model, images).mean(0) if model.spec.head.adapts else None


def conditioning(model: Model, domain: str | None, context: np.ndarray | None) -> dict[str, Any]:
    """The inputs beside the image that the model needs, if any. A source brings its own context."""
    if not model.spec.head.adapts:
        if context is not None:
            raise ConfigError("This model takes no domain context. Remove --context.")
        return {}
    if context is not None:
        return {"context": context}
    if domain in model.spec.sources:
        return {"domain": np.array(model.spec.sources.index(domain), np.int32)}
    raise ConfigError(
        "This model adapts to a domain, so it needs some unlabelled images of the new one. "
        "Pass them with --context=FOLDER, or context= in Python."
    )


def labels_for(model: Model, images: Images) -> np.ndarray:
    """The images' labels in the model's numbering, matched by name. An unknown class is -1."""
    numbers = {name: number for number, name in enumerate(model.spec.classes)}
    return np.array([numbers.get(name, -1) for name in _spelled_as_in(model, images)])[images.labels]


def _spelled_as_in(model: Model, images: Images) -> list[str]:
    """The names of the images' classes, as the model spells those that it has."""
    spelled = spellings([model.spec.classes], [images.classes])
    return [name if name in model.spec.classes else spelled[name] for name in images.classes]
