"""`adapt`: a new model from a finished one and some images of a new site."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from dgjax.data import Images
from dgjax.data.images import with_range
from dgjax.errors import ConfigError, DataError
from dgjax.inference import labels_seen, passes
from dgjax.inference.features import shared_reader
from dgjax.model import Model, linear
from dgjax.model.card import public
from dgjax.model.linear import Examples, Head
from dgjax.runtime import settings
from dgjax.runtime.console import log, show_logs
from dgjax.runtime.words import count, listed
from dgjax.site import batch_norm, heads, inputs

Method = Literal["auto", "unlabelled", "shift", "prototypes", "batch_norm", "labels"]
LEAST_UNLABELLED = 16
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
        method: "auto" is "labels" if the images have any, as class folders, tables and `data.target` do, and
            otherwise "unlabelled", which makes the site familiar and changes no prediction. "shift",
            "prototypes" and "batch_norm" change weights without labels, and can do harm.
        skip_unreadable: Leaves out files that cannot be read, instead of stopping.
        **tables: `lists` and the options for tables, as in `load_data`.
    """
    show_logs()
    check(model, settings.check("method", method, Method))
    if method in ("auto", "labels"):
        found = inputs.labelled(model, images, labels, skip_unreadable, **tables)
        if found is not None:
            log.info("Adapting to %s and their labels.", count(len(found), "image"))
            new = adapted(model, found, "labels")
            labels_seen.remember(new, with_range(found, model.spec.pixel_range).digests)
            return new
    elif labels is not None or any(tables.values()):
        raise ConfigError(
            f"The method {method} reads no labels, lists or tables. Leave out one or the other."
        )
    if method == "labels":
        raise DataError(
            f"These images have no labels. Put them in folders named {listed(model.spec.classes)}."
        )

    found = inputs.unlabelled(model, images, skip_unreadable)
    why = ", since no table gives any and no folder is named after a class" if method == "auto" else ""
    log.info("Adapting to %s without labels%s.", count(len(found), "image"), why)
    return adapted(model, found, "unlabelled" if method == "auto" else method)


def check(model: Model, method: str) -> None:
    if not isinstance(model, Model):
        raise ConfigError(f"Expected a model, not {type(model).__name__}. Open a folder with dgjax.load.")
    if model.spec.head.adapts:
        raise ConfigError("A DA-ERM model adapts by itself. Give it the site's images as --context.")
    if "adapted" in model.card:
        raise ConfigError("This model has been adapted already. Adapt the original, with all the images.")
    if method == "shift" and not has_class_means(model):
        raise ConfigError("This model keeps no statistics of its sources to shift from. Choose prototypes.")
    if method == "batch_norm" and not model.stats.get("encoder"):
        raise ConfigError(f"{model.spec.backbone} has no batch norm. Leave out the method.")


def has_class_means(model: Model) -> bool:
    return bool(model.reference and model.reference.classes)


def adapted(model: Model, images: Images, method: str) -> Model:
    """`adapt`, once the images are read and the method is not "auto"."""
    images = with_range(images, model.spec.pixel_range)
    labels = _known_labels(model, images) if method == "labels" else None
    least = len(model.spec.classes) if method == "labels" else max(LEAST_UNLABELLED, len(model.spec.classes))
    distinct = len(np.unique(images.digests))
    if distinct < least:
        raise DataError(f"Too few images to adapt to: {distinct} that differ. Give at least {least}.")

    z = features(model, images)
    before = linear.logits(_head(model), z).argmax(1)
    if method == "unlabelled":
        new = _with_site(model, z)
    elif method != "labels" and _looks_like_the_sources(model, z):
        log.info("These images have not shifted from the training images, so %s has nothing to undo.", method)
        new = _with_site(model, z)
    elif method == "batch_norm":
        new = batch_norm.with_site_statistics(model, images)
        z = features(new, images)
    else:
        new = _with_head(_with_site(model, z), z, labels, method)

    logits = linear.logits(_head(new), z)
    if not np.isfinite(logits).all():
        raise DataError("Adapting gave weights that are not finite numbers. Check the images and the model.")
    about = {"method": method, "images": len(images), "changed": int(np.sum(logits.argmax(1) != before))}
    return dataclasses.replace(new, card=_card(model, about), path=None)


def features(model: Model, images: Images) -> np.ndarray:
    return passes.features(model, images, shared_reader(model, [images]))


def _head(model: Model) -> Head:
    return {"bias": np.zeros(len(model.spec.classes), np.float32)} | jax.device_get(model.params["head"])


def _looks_like_the_sources(model: Model, z: np.ndarray) -> bool:
    return model.reference is not None and not model.reference.has_shifted(model.reference.distances(z))


def _known_labels(model: Model, images: Images) -> np.ndarray:
    classes = model.spec.classes
    labels = passes.labels_for(model, images)
    strangers = sorted({images.classes[k] for k in images.labels[labels < 0]})
    if strangers:
        renames = [
            f"{name} to {meant}" for name in strangers if (meant := inputs.similar_class(name, classes))
        ]
        raise DataError(
            f"The model has no class {listed(strangers)}: it has {listed(classes)}. "
            f"Rename {listed(renames) or 'or remove those'}. {inputs.WITHOUT_LABELS}"
        )
    absent = [name for k, name in enumerate(classes) if k not in labels]
    if absent and (not has_class_means(model) or len(absent) > len(classes) - 2):
        raise DataError(f"Too few images to adapt to: none is labelled {listed(absent)}. Add some.")
    if absent:
        log.warning("No image is labelled %s, so the model learns little of how those look.", listed(absent))
    return labels


def _with_site(model: Model, z: np.ndarray) -> Model:
    return dataclasses.replace(model, reference=model.reference.with_site(z)) if model.reference else model


def _with_head(model: Model, z: np.ndarray, labels: np.ndarray | None, method: str) -> Model:
    reference = model.reference
    classes = reference.classes if reference else None
    if labels is not None:
        head = heads.with_labels(_head(model), classes, Examples(z, labels))
    elif classes and method == "shift":
        head = heads.shift(_head(model), classes, z)
    else:
        head = heads.prototypes(_head(model), z)
    if reference and method != "shift":  # only a shift leaves the head as sure as it was on held-out sources
        reference = dataclasses.replace(reference, thresholds=None)
    head = {name: np.asarray(array, np.float32) for name, array in head.items()}
    return dataclasses.replace(model, params=model.params | {"head": head}, reference=reference)


def _card(model: Model, about: dict[str, Any]) -> dict[str, Any]:
    kind = "labelled" if about["method"] == "labels" else "unlabelled"
    kept = {name: value for name, value in public(model.card).items() if name not in OF_THE_ORIGINAL}
    return kept | {
        "adapted": about,
        "uses_target": f"it was adapted to {about['images']:,} {kind} images of it",
    }
