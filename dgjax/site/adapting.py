"""`adapt`: a new model from a finished one and some images of a new site."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy import special

from dgjax.data import Images
from dgjax.data.images import join, with_range
from dgjax.errors import ConfigError, DataError
from dgjax.inference import labels_seen, passes
from dgjax.inference.features import shared_reader
from dgjax.model import Model, linear
from dgjax.model.card import public
from dgjax.model.linear import Examples, Head
from dgjax.model.reference import MAX_ERROR, Reference, Thresholds
from dgjax.runtime import settings
from dgjax.runtime.console import log, show_logs
from dgjax.runtime.words import count, listed
from dgjax.site import batch_norm, classes, heads, inputs, measuring
from dgjax.site.inputs import Site

Method = Literal["auto", "unlabelled", "shift", "prototypes", "batch_norm", "labels"]
LEAST_UNLABELLED = 16
LEAST_LABELLED = 5  # among the site's other images. Alone, they need one for each class
OF_THE_ORIGINAL = ("validation", "validation_accuracy", "last_validation_accuracy", "targets")


def adapt(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    method: Method = "auto",
    new_classes: Sequence[str] = (),
    skip_unreadable: bool = False,
    **tables: Any,
) -> Model:
    """A copy of `model` for a new site. It needs no source image, and its card says that it used the target.

    With labels, `card["expected"]` has its accuracy on the site's other images, with a 95% interval from
    `low` to `high`, and `card["adapted"]["before"]` has the original's.

    Args:
        model: The model to start from, which stays as it is.
        images: Images of the site, in any form that `predict` or `evaluate` takes.
        labels: The path of a table that labels some images of that folder, as `pick` writes, or a list of
            such paths. For images in memory, the class of each, as in `evaluate`.
        method: "auto" is "labels" if the images have any, as class folders, tables and `data.target` do, and
            otherwise "unlabelled", which makes the site familiar and changes no prediction. "shift",
            "prototypes" and "batch_norm" change weights without labels, and can do harm.
        new_classes: Labels to add as classes although they look like slips. Others are added anyway.
        skip_unreadable: Leaves out files that cannot be read, instead of stopping.
        **tables: `lists` and the options for tables, as in `load_data`.
    """
    show_logs()
    check(model, settings.check("method", method, Method))
    if method in ("auto", "labels"):
        site = inputs.site_with_labels(model, images, labels, skip_unreadable, **tables)
        if site is not None:
            names = [new_classes] if isinstance(new_classes, str) else new_classes
            labelled = classes.matched(site.labelled, model.spec.classes, names)
            log.info("Adapting to %s and their labels.", count(len(labelled), "image"))
            unanswered = site.labelled.take(~np.isin(site.labelled.digests, labelled.digests))
            new = with_labels(model, Site(labelled, join([site.others, unanswered])))
            labels_seen.remember(new, with_range(labelled, model.spec.pixel_range).digests)
            return new
    elif labels is not None or any(tables.values()):
        raise ConfigError(
            f"The method {method} reads no labels, lists or tables. Leave out one or the other."
        )
    if method == "labels":
        raise DataError(
            "These images have no labels. Give a table from `dgjax pick`, or put them in folders named "
            f"{listed(model.spec.classes)}."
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
        raise ConfigError("This model has been adapted already. Give the original, with all the labels.")
    if method == "shift" and not has_class_means(model):
        raise ConfigError("This model keeps no statistics of its sources to shift from. Choose prototypes.")
    if method == "batch_norm" and not model.stats.get("encoder"):
        raise ConfigError(f"{model.spec.backbone} has no batch norm. Leave out the method.")


def has_class_means(model: Model) -> bool:
    return bool(model.reference and model.reference.classes)


def adapted(model: Model, images: Images, method: str) -> Model:
    """`adapt`, once the images are read and the method is not "auto"."""
    if method == "labels":
        return with_labels(model, Site(classes.matched(images, model.spec.classes), images.take([])))
    _require_distinct(images, max(LEAST_UNLABELLED, len(model.spec.classes)))
    z = features(model, images)
    before = linear.logits(heads.of(model), z)
    reference = model.reference and model.reference.with_site(z)
    new = model
    if method == "unlabelled":
        log.info("The weights stay as they are.")
    elif model.reference and not model.reference.has_shifted(model.reference.distances(z)):
        log.info("These images have not shifted from the training images, so %s has nothing to undo.", method)
    elif method == "batch_norm":
        new = batch_norm.with_site_statistics(model, with_range(images, model.spec.pixel_range))
        z = features(new, images)
        reference = reference and Reference.of_site(z)
    elif method == "shift" and reference and reference.classes:
        new = _with_head(model, heads.shift(heads.of(model), reference.classes, z))
    else:
        new = _with_head(model, heads.prototypes(heads.of(model), z))

    after = _logits(new, z)
    thresholds = model.reference.thresholds if model.reference else None
    if (
        thresholds and new is not model and method != "shift"
    ):  # only a shift leaves the head as sure as it was
        thresholds = thresholds.matched(_confidence(before), _confidence(after))
    about = {"method": method, "images": len(images), "changed": _changed(before, after)}
    card = _card(model, about, f"{len(images):,} unlabelled images")
    return dataclasses.replace(new, reference=_abstaining(reference, thresholds), card=card, path=None)


def with_labels(model: Model, site: Site) -> Model:
    """The labelled images have the model's classes, and then any new ones."""
    labelled = site.labelled
    _check_labels(model, site)
    own = features(model, labelled)
    z = np.concatenate([own, features(model, site.others)]) if len(site.others) else own
    means = model.reference.classes if model.reference else None
    examples = Examples(own, labelled.labels)
    outcome = measuring.fit_and_measure(heads.of(model), means, examples, labelled.groups, labelled.classes)

    spec = dataclasses.replace(model.spec, classes=labelled.classes)
    new = dataclasses.replace(_with_head(model, outcome.head), spec=spec)
    after = _logits(new, z)
    reference = model.reference.with_site(z) if model.reference else Reference.of_site(z)
    reference = _abstaining(reference, outcome.thresholds)
    answered = _confidence(after) >= outcome.thresholds.least_confidence(MAX_ERROR)
    about = {
        "method": "labels",
        "images": len(labelled),
        "other_images": len(site.others),
        "changed": _changed(linear.logits(heads.of(model), z), after),
        "refitted": outcome.refitted,
        "added_classes": list(labelled.classes[len(model.spec.classes) :]),
        "before": measuring.expected(outcome.before, len(site.others)),
        "labels_needed": measuring.labels_needed(outcome.after),
        "coverage": float(answered.mean()) if reference else None,
    }
    others = f" and {len(site.others):,} unlabelled" if len(site.others) else ""
    card = _card(model, about, f"{len(labelled):,} labelled{others} images")
    held_out = (model.card.get("expected") or {}).get("held_out", {})
    card["expected"] = measuring.expected(outcome.after, len(site.others)) | {"held_out": held_out}
    card["classes"] = list(labelled.classes)
    return dataclasses.replace(new, reference=reference, card=card, path=None)


def features(model: Model, images: Images) -> np.ndarray:
    return passes.features(model, images, shared_reader(model, [images]))


def _require_distinct(images: Images, least: int) -> None:
    distinct = len(np.unique(images.digests))
    if distinct < least:
        raise DataError(f"Too few images to adapt to: {distinct} that differ. Give at least {least}.")


def _check_labels(model: Model, site: Site) -> None:
    """A sample may lack a class because the site does. Labelled images alone cannot show that."""
    labelled = site.labelled
    if not len(labelled):
        raise DataError(
            f"No image has a label. Fill in the table's label column, and save it. {inputs.WITHOUT_LABELS}"
        )
    is_a_sample = len(site.others) > 0
    _require_distinct(labelled, LEAST_LABELLED if is_a_sample else len(model.spec.classes))
    absent = [name for k, name in enumerate(labelled.classes) if k not in labelled.labels]
    too_few = not has_class_means(model) or len(absent) > len(labelled.classes) - 2
    if absent and too_few and not is_a_sample:
        raise DataError(f"Too few images to adapt to: none is labelled {listed(absent)}. Add some.")
    if absent:
        log.warning("No image is labelled %s, so the accuracy says nothing of those.", listed(absent))


def _with_head(model: Model, head: Head) -> Model:
    head = {name: np.asarray(array, np.float32) for name, array in head.items()}
    return dataclasses.replace(model, params=model.params | {"head": head})


def _abstaining(reference: Reference | None, thresholds: Thresholds | None) -> Reference | None:
    return reference and dataclasses.replace(reference, thresholds=thresholds)


def _logits(model: Model, z: np.ndarray) -> np.ndarray:
    logits = linear.logits(heads.of(model), z)
    if not np.isfinite(logits).all():
        raise DataError("Adapting gave weights that are not finite numbers. Check the images and the model.")
    return logits


def _confidence(logits: np.ndarray) -> np.ndarray:
    return special.softmax(logits.astype(np.float64), 1).max(1)


def _changed(before: np.ndarray, after: np.ndarray) -> int:
    return int(np.sum(before.argmax(1) != after.argmax(1)))


def _card(model: Model, about: dict[str, Any], seen: str) -> dict[str, Any]:
    kept = {name: value for name, value in public(model.card).items() if name not in OF_THE_ORIGINAL}
    return kept | {"adapted": about, "uses_target": f"it was adapted to {seen} of it"}
