"""Batched inference over a set of images, and the scores of its outputs. Always in float32."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from dgjax.data import Images
from dgjax.data.batches import Reader, evaluation_batches, prefetch
from dgjax.data.images import with_range
from dgjax.data.names import spellings
from dgjax.errors import ConfigError
from dgjax.model import Inputs, Model, Outputs
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import devices
from dgjax.runtime.console import progress

Forward = Callable[[Model, Inputs], Any]
CALIBRATION_BINS = 15


class Score(NamedTuple):
    """How a model does on one set of images."""

    images: int
    accuracy: float
    loss: float  # cross-entropy, over the images of classes that the model knows
    entropy: float  # of the predictions, in nats
    calibration_error: float  # expected gap between confidence and accuracy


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


def stream(
    forward: Forward, model: Model, images: Images, read: Reader | None = None, **constants: Any
) -> Iterator[Any]:
    """`forward`'s outputs, a batch at a time, with every image in exactly one row."""
    read = read or Reader(model.spec.image_size, model.spec.resize)
    images = with_range(images, model.spec.pixel_range)
    model, size = devices.replicate(model), batch_size(model)
    batches = evaluation_batches(images, read, size, devices.own_rows(size)).map(devices.assemble)
    with progress(desc=images.name, total=len(images), unit="image") as bar:
        for start, batch in zip(range(0, len(images), size), prefetch(batches), strict=True):
            count = min(size, len(images) - start)
            outputs = jax.device_get(compiled(forward)(model, batch, constants))
            yield jax.tree.map(lambda rows, count=count: rows[:count], outputs)
            bar.update(count)


def gather(
    forward: Forward, model: Model, images: Images, read: Reader | None = None, **constants: Any
) -> Any:
    """`stream`, joined into one row per image."""
    return jax.tree.map(
        lambda *rows: np.concatenate(rows), *stream(forward, model, images, read, **constants)
    )


class Verdict(NamedTuple):
    logits: Any
    mean_mask: Any
    features: Any  # as the head reads them


def verdict(model: Model, inputs: Inputs) -> Verdict:
    logits, features, mask = model(inputs)
    return Verdict(logits, mask.mean(-1), model.spec.head.reads(features * mask))


class Judged(NamedTuple):
    logits: np.ndarray
    mean_mask: np.ndarray
    distances: np.ndarray  # from the model's reference, or zeros if it has none


def judged(model: Model, batch: Verdict) -> Judged:
    distances = model.reference.distances(batch.features) if model.reference else 0 * batch.mean_mask
    return Judged(batch.logits, batch.mean_mask, distances)


def judge(model: Model, images: Images, read: Reader | None = None, **constants: Any) -> Judged:
    """One row per image. Features do not outlive their batch."""
    batches = (judged(model, batch) for batch in stream(verdict, model, images, read, **constants))
    return Judged(*map(np.concatenate, zip(*batches, strict=True)))


def context_of(model: Model, images: Images) -> np.ndarray | None:
    """A domain's context, for a head that adapts: the mean embedding of some of its unlabelled images."""
    return gather(Model.context, model, images).mean(0) if model.spec.head.adapts else None


def conditioning(model: Model, domain: str | None, context: np.ndarray | None) -> dict[str, Any]:
    """The inputs beside the image that the model needs, if any. A source brings its own context."""
    if not model.spec.head.adapts:
        if context is not None:
            raise ConfigError("This model takes no domain context. Leave the context out.")
        return {}
    if context is not None:
        return {"context": context}
    if domain in model.spec.sources:
        return {"domain": np.array(model.spec.sources.index(domain), np.int32)}
    raise ConfigError(
        "This model adapts to a domain, so it needs some unlabelled images of the new one. "
        "Pass them with --context=FOLDER, or context= in Python."
    )


def embed(model: Model, images: Images, context: np.ndarray | None = None) -> Outputs:
    """Logits, unmasked features and masks, one row per image."""
    return gather(Model.__call__, model, images, **conditioning(model, images.name, context))


def labels_for(model: Model, images: Images) -> np.ndarray:
    """The images' labels in the model's numbering, matched by name. An unknown class is -1."""
    numbers = {name: number for number, name in enumerate(model.spec.classes)}
    spelled = spellings([model.spec.classes], [images.classes])
    found = [numbers.get(name, numbers.get(spelled[name], -1)) for name in images.classes]
    return np.array(found)[images.labels]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def score(logits: np.ndarray, labels: np.ndarray) -> Score:
    log_p, known = log_softmax(logits), labels >= 0
    correct, confidence = log_p.argmax(-1) == labels, np.exp(log_p.max(-1))
    bins = np.digitize(confidence, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1])
    return Score(
        images=len(labels),
        accuracy=float(correct.mean()),
        loss=float(-log_p[known, labels[known]].sum() / max(known.sum(), 1)),
        entropy=float(-(np.exp(log_p) * log_p).sum(-1).mean()),
        calibration_error=float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(labels)),
    )
