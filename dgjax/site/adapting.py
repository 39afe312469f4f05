"""`adapt`: a new model from a finished one and some images of a new site."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from dgjax.data import Images
from dgjax.data.batches import Reader, evaluation_batches, prefetch
from dgjax.data.images import with_range
from dgjax.errors import ConfigError, DataError
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.model.linear import Examples, Head
from dgjax.runtime import settings
from dgjax.runtime.console import log, show_logs
from dgjax.runtime.words import count, listed
from dgjax.site import images as site
from dgjax.site import methods
from dgjax.training.features import cached_reader
from dgjax.training.solving import BANK

Method = Literal["auto", "unlabelled", "shift", "prototypes", "batch_norm", "labels"]
LEAST_UNLABELLED = 16
NORM_BATCH = 32
OF_THE_ORIGINAL = ("validation", "validation_accuracy", "last_validation_accuracy", "targets")


def adapt(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    method: Method = "auto",
    skip_unreadable: bool = False,
    **tables: Any,
) -> Model:
    """A copy of `model` for a new site. It needs no source image, and its card says that it used the target.

    Args:
        model: The model to start from, which stays as it is.
        images: Images of the site, in any form that `predict` or `evaluate` takes.
        labels: The class of each image in memory, as in `evaluate`.
        method: "auto" is "labels" if the images have any, as class folders, tables and `data.target` do.
            "unlabelled" ignores them: it is "shift", or "prototypes" for a model that keeps no features of
            its sources. "batch_norm" takes the site's statistics.
        skip_unreadable: Leaves out files that cannot be read, instead of stopping.
        **tables: `lists` and the options for tables, as in `load_data`.
    """
    show_logs()
    check(model, settings.check("method", method, Method))
    wants_labels = method in ("auto", "labels")
    if not wants_labels and (labels is not None or any(tables.values())):
        raise ConfigError(
            f"The method {method} reads no labels, lists or tables. Leave out one or the other."
        )
    if wants_labels and (found := site.labelled(model, images, labels, skip_unreadable, **tables)):
        log.info("Adapting to %s and their labels.", count(len(found), "image"))
        return adapted(model, found, "labels")
    if method == "labels":
        raise DataError(
            f"These images have no labels. Put them in folders named {listed(model.spec.classes)}."
        )
    found = site.unlabelled(model, images, skip_unreadable)
    how = without_labels(model) if method in ("auto", "unlabelled") else method
    why = ", since none were given and no folder in it is named after a class" if method == "auto" else ""
    log.info("Adapting to %s by %s, without labels%s.", count(len(found), "image"), how, why)
    return adapted(model, found, how)


def without_labels(model: Model) -> str:
    return "shift" if model.reference else "prototypes"


def check(model: Model, method: str) -> None:
    if not isinstance(model, Model):
        raise ConfigError(f"Expected a model, not {type(model).__name__}. Open a folder with dgjax.load.")
    if model.spec.head.adapts:
        raise ConfigError("A DA-ERM model adapts by itself. Give it the site's images as --context.")
    if "adapted" in model.card:
        raise ConfigError("This model has been adapted already. Adapt the original, with all the images.")
    if method == "shift" and not model.reference:
        raise ConfigError("This model keeps no features of its sources to shift from. Choose prototypes.")
    if method == "batch_norm" and not model.stats.get("encoder"):
        raise ConfigError(f"{model.spec.backbone} has no batch norm. Leave out the method.")


def adapted(model: Model, images: Images, method: str) -> Model:
    images = with_range(images, model.spec.pixel_range)
    labels = _known_labels(model, images) if method == "labels" else None
    least = len(model.spec.classes) if method == "labels" else max(LEAST_UNLABELLED, len(model.spec.classes))
    if (distinct := len(set(images.digests.tolist()))) < least:
        raise DataError(f"Too few images to adapt to: {distinct} that differ. Give at least {least}.")
    new = (
        _with_statistics(model, images)
        if method == "batch_norm"
        else _with_head(model, images, labels, method)
    )
    return dataclasses.replace(new, card=_card(model, images, method), path=None)


def _known_labels(model: Model, images: Images) -> np.ndarray:
    labels, classes = passes.labels_for(model, images), model.spec.classes
    if strangers := sorted({images.classes[k] for k in images.labels[labels < 0]}):
        raise DataError(
            f"The model has no class {listed(strangers)}: it has {listed(classes)}. Rename or remove those, "
            "or ignore all labels with --method=unlabelled."
        )
    if absent := [name for k, name in enumerate(classes) if k not in labels]:
        if not model.reference or len(absent) > len(classes) - 2:
            raise DataError(f"Too few images to adapt to: none is labelled {listed(absent)}. Add some.")
        log.warning("No image is labelled %s, so the model learns little of how those look.", listed(absent))
    return labels


def _with_head(model: Model, images: Images, labels: np.ndarray | None, method: str) -> Model:
    z = passes.gather(
        passes.verdict, model, images, cached_reader(model, model.spec.depths, [images])
    ).features
    head: Head = {"bias": np.zeros(len(model.spec.classes), np.float32)} | jax.device_get(
        model.params["head"]
    )
    reference = model.reference
    if labels is not None:
        head = methods.with_labels(head, reference.bank if reference else None, Examples(z, labels))
    elif reference and method == "shift":
        head = methods.shift(head, reference.bank, z)
    else:
        head = methods.prototypes(head, z)
    if reference:  # a shift alone leaves the head as sure as the trial's were
        reference = reference.with_site(z[np.argsort(images.digests)[:BANK]])
        reference = dataclasses.replace(reference, trial=reference.trial if method == "shift" else None)
    head = {name: np.asarray(array, np.float32) for name, array in head.items()}
    return dataclasses.replace(model, params=model.params | {"head": head}, reference=reference)


def _with_statistics(model: Model, images: Images) -> Model:
    """Features change with the statistics, so the reference is lost."""
    size = min(NORM_BATCH, len(images))
    shuffled = images.take(np.argsort(images.digests)[: len(images) // size * size])
    batches = evaluation_batches(
        shuffled, Reader(model.spec.image_size, model.spec.resize), size, slice(None)
    )
    weights = jax.device_put(model)
    measured = [
        jax.device_get(methods.batch_statistics(weights, each["image"])) for each in prefetch(batches)
    ]

    def mix(old: np.ndarray, *new: np.ndarray) -> np.ndarray:
        return old + methods.SITE_SHARE * (np.mean(new, 0) - old)

    stats = model.stats | {"encoder": jax.tree.map(mix, model.stats["encoder"], *measured)}
    return dataclasses.replace(model, stats=stats, reference=None)


def _card(model: Model, images: Images, method: str) -> dict[str, Any]:
    about: dict[str, Any] = {"method": method, "images": len(images), "original": model.path}
    if method == "labels":  # so that `evaluate` can tell when it scores one of them
        about["labelled"] = [f"{digest:016x}" for digest in sorted(images.digests.tolist())]
    kind = "labelled" if method == "labels" else "unlabelled"
    kept = {name: value for name, value in model.card.items() if name not in OF_THE_ORIGINAL}
    return kept | {"adapted": about, "uses_target": f"it was adapted to {len(images):,} {kind} images of it"}
