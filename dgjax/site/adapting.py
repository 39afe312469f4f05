"""`adapt`: a new model from a finished one and some images of a new site."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from dgjax.data import Images
from dgjax.data.images import join, with_range
from dgjax.errors import ConfigError, DataError
from dgjax.inference import doubt, labels_seen, passes
from dgjax.inference.features import shared_reader
from dgjax.inference.prediction import require_model
from dgjax.model import Model, linear
from dgjax.model.card import public
from dgjax.model.linear import Examples, Head
from dgjax.model.reference import HeldOut, Reference, Thresholds
from dgjax.runtime import settings
from dgjax.runtime.console import log, show_logs
from dgjax.runtime.words import count, listed
from dgjax.scoring.predictions import Predictions
from dgjax.site import batch_norm, classes, heads, inputs, measuring, operating_point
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
    recall: str | Mapping[str, float] | None = None,
    new_classes: Sequence[str] = (),
    skip_unreadable: bool = False,
    **reading: Any,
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
        recall: The share of one class to find, as {"malignant": 0.95}. It needs labels.
        new_classes: Labels to add as classes although they look like typos.
        skip_unreadable: Leaves out files that cannot be read, instead of stopping.
        **reading: `class_map`, `group_pattern`, `lists` and the options for tables, as in `load_data`.
    """
    show_logs()
    check(model, settings.check("method", method, Method))
    reads_labels = method in ("auto", "labels")
    if not reads_labels and (labels is not None or reading.get("lists") or recall is not None):
        raise ConfigError(
            f"The method {method} reads no labels. Remove --method, or the labels and --recall."
        )
    sites = inputs.read_sites(
        model,
        images,
        labels,
        labelled=reads_labels,
        new_classes=new_classes,
        skip_unreadable=skip_unreadable,
        **reading,
    )
    has_labels = any(len(site.labelled) for site in sites)
    if "seen" in model.card:
        sites = _without_seen(model, sites)
    labelled = join([site.labelled for site in sites])
    if has_labels:
        point = None if recall is None else operating_point.parse(recall, labelled.classes)
        log.info("Adapting to %s and their labels.", count(len(labelled), "image"))
        new = with_labels(model, sites, point)
        new.card["adapted"]["record"] = labels_seen.remember(labelled)
        return new
    if method == "labels" or recall is not None:
        raise DataError(
            "These images have no labels. Give a table from `dgjax pick`, or put them in folders named "
            f"{listed(model.spec.classes)}."
        )
    found = join([site.others for site in sites])
    why = ", since no table gives any and no folder is named after a class" if method == "auto" else ""
    log.info("Adapting to %s without labels%s.", count(len(found), "image"), why)
    return adapted(model, found, "unlabelled" if method == "auto" else method)


def _without_seen(model: Model, sites: Sequence[Site]) -> list[Site]:
    """A distilled model knows its teacher's answers on its own images, so those cannot measure it."""
    labelled, _ = labels_seen.leave_out([model], [site.labelled for site in sites])
    others = [site.others for site in sites]
    if any(map(len, labelled)):
        others = [images.take(~labels_seen.among(model, images)) for images in others]
    else:
        others, _ = labels_seen.leave_out([model], others)
    return [site._replace(labelled=labelled[i], others=others[i]) for i, site in enumerate(sites)]


def check(model: Model, method: str) -> None:
    require_model(model)
    if model.spec.head.adapts:
        raise ConfigError("A DA-ERM model adapts by itself. Give it the site's images as --context.")
    if "adapted" in model.card:
        raise ConfigError("This model has been adapted already. Give the original, with all the labels.")
    if method == "shift" and not has_class_means(model):
        raise ConfigError("This model keeps no statistics of its sources to shift from. Choose prototypes.")
    if method == "batch_norm" and model.spec.partner:
        raise ConfigError("The method batch_norm is for a model of one encoder. Choose prototypes.")
    if method == "batch_norm" and not model.stats.get("encoder"):
        raise ConfigError(f"{model.spec.backbone} has no batch norm. Choose prototypes.")


def has_class_means(model: Model) -> bool:
    return bool(model.reference and model.reference.classes)


def adapted(model: Model, images: Images, method: str) -> Model:
    """`adapt`, once the images are read and the method is not "auto"."""
    if method == "labels":
        return with_labels(model, [Site(classes.matched(images, model.spec.classes), images.take([]))])
    _require_distinct(images, max(LEAST_UNLABELLED, len(model.spec.classes)))
    z = features(model, images)
    before = _table(model, images, z)
    reference = model.reference
    thresholds = reference.thresholds if reference else None
    new = model
    if method == "unlabelled":
        log.info("The weights stay as they are.")
    elif reference and not reference.has_shifted(reference.distances(z)):
        log.info("These images have not shifted from the training images, so %s has nothing to undo.", method)
    elif method == "batch_norm":
        new = batch_norm.with_site_statistics(model, with_range(images, model.spec.pixel_range))
        z = features(new, images)
    elif method == "shift" and reference and reference.classes:
        new = _with_head(model, heads.shift(heads.of(model), reference.classes, z))
    else:
        new = _with_head(model, heads.prototypes(heads.of(model), z))

    after = _table(new, images, z)
    if thresholds and new is not model and method != "shift":  # a shift leaves the head as sure as it was
        thresholds = thresholds.matched(before.confidence, after.confidence)
    reference = _reference(new, after, z, thresholds)
    about = {"method": method, "images": len(images), "changed": _changed(before, after)}
    card = _card(model, about, f"{len(images):,} unlabelled images")
    return dataclasses.replace(new, reference=reference, card=card, path=None)


def with_labels(model: Model, sites: Sequence[Site], recall: tuple[str, float] | None = None) -> Model:
    """The labelled images have the model's classes, and then any new ones."""
    sets = [site.labelled for site in sites] + [site.others for site in sites]
    labelled = join(sets[: len(sites)])
    every = join(sets)
    size = len(labelled)
    _check_labels(model, labelled, is_a_sample=len(every) > size)
    z = features(model, every)
    means = model.reference.classes if model.reference else None
    skipped = sum(site.skipped for site in sites)
    examples = Examples(z[:size], labelled.labels)
    outcome = measuring.fit_and_measure(
        heads.of(model), means, examples, labelled.groups, labelled.classes, skipped
    )
    expected: dict[str, Any] = {"beats_guessing": measuring.beats_guessing(outcome.after, skipped)}
    if recall:
        outcome, expected["operating_point"] = operating_point.at_recall(outcome, *recall)
    spec = dataclasses.replace(model.spec, classes=labelled.classes)
    new = dataclasses.replace(_with_head(model, outcome.head), spec=spec, path=None)

    columns = {
        "labels": np.append(outcome.after.labels, [""] * (len(every) - size)),
        "domains": np.repeat([site.labelled.name for site in sites] * 2, [*map(len, sets)]),
    }
    original = _table(model, every, z, **columns)
    final = _table(new, every, z, **columns)
    held_out = final.replace(logits=np.vstack([outcome.after.logits, final.logits[size:]]))
    about = {
        "method": "labels",
        "images": size,
        "other_images": len(every) - size,
        "changed": _changed(original, final),
        "refitted": outcome.refitted,
        "added_classes": list(labelled.classes[len(model.spec.classes) :]),
        "before": measuring.expected(original, original, skipped),
        "labels_needed": measuring.labels_needed(outcome.after),
    }
    expected |= measuring.expected(held_out, final, skipped)
    expected["held_out"] = (model.card.get("expected") or {}).get("held_out", {})
    others = f" and {len(every) - size:,} unlabelled" if len(every) > size else ""
    card = _card(model, about, f"{size:,} labelled{others} images")
    card |= {"expected": expected, "classes": list(labelled.classes)}
    new = dataclasses.replace(new, reference=_reference(model, held_out, z, outcome.thresholds), card=card)
    about["coverage"] = _coverage(new, held_out)
    return new


def _reference(
    model: Model, table: Predictions, z: np.ndarray, thresholds: Thresholds | None
) -> Reference | None:
    """The model's, with each domain of the table as a site."""
    members = [table.domains == name for name in np.unique(table.domains)]
    old = dataclasses.replace(model.reference or Reference((), None), thresholds=thresholds)
    return old.with_sites([HeldOut(table.take(rows), z[rows]) for rows in members])


def _coverage(model: Model, held_out: Predictions) -> float | None:
    """The share answered among images of groups with no label, or by cross-validation if those are few."""
    is_labelled = held_out.labels != ""
    is_new = ~np.isin(held_out.groups, held_out.groups[is_labelled])
    table = held_out.take(is_new if is_new.sum() >= measuring.LEAST_OTHERS else is_new | is_labelled)
    return doubt.summary(model, table, doubt.least_confidence(model, None)).get("coverage")


def features(model: Model, images: Images) -> np.ndarray:
    return passes.features(model, images, shared_reader(model, [images]))


def _require_distinct(images: Images, least: int) -> None:
    distinct = len(np.unique(images.pictures))
    if distinct < least:
        raise DataError(
            f"Too few images to adapt to: {count(distinct, 'distinct image')}. Give {least} or more."
        )


def _check_labels(model: Model, labelled: Images, is_a_sample: bool) -> None:
    """A sample may lack a class because the site does. Labelled images alone cannot show that."""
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


def _table(model: Model, images: Images, z: np.ndarray, **columns: np.ndarray) -> Predictions:
    """The head's predictions from the images' features. Copies of one picture share an id."""
    logits = linear.logits(heads.of(model), z)
    if not np.isfinite(logits).all():
        raise DataError("Adapting gave weights that are not finite numbers. Check the images and the model.")
    return Predictions.of(model.spec.classes, logits, ids=images.pictures, groups=images.groups, **columns)


def _changed(before: Predictions, after: Predictions) -> int:
    return int(np.sum(before.predicted != after.predicted))


def _card(model: Model, about: dict[str, Any], seen: str) -> dict[str, Any]:
    kept = {name: value for name, value in public(model.card).items() if name not in OF_THE_ORIGINAL}
    return kept | {"adapted": about, "uses_target": f"it was adapted to {seen} of it"}
