"""`evaluate`: a model's scores on labelled images."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import Images, arrays, load_images
from dgjax.data.images import with_range
from dgjax.errors import DataError
from dgjax.inference import doubt
from dgjax.inference.passes import Judged, conditioning, judge, labels_for, log_softmax, score
from dgjax.inference.prediction import read_context
from dgjax.model import Model
from dgjax.runtime import storage
from dgjax.runtime.console import log

Labelled = Images | Sequence[Images] | storage.PathLike
Row = dict[str, Any]


def check_classes(model: Model, images: Images, *, strict: bool = True) -> None:
    """Images of a class that the model never saw count as wrong. With no others, `strict` refuses them."""
    unknown = labels_for(model, images) < 0
    strangers = ", ".join(sorted(images.classes[label] for label in np.unique(images.labels[unknown])))
    if strict and unknown.all():
        raise DataError(
            f"No class of {images.name} ({strangers}) is one of the model's "
            f"({', '.join(model.spec.classes)}). Name the class folders as in training."
        )
    if strangers:
        log.warning("%s has classes that the model never saw, counted as wrong: %s", images.name, strangers)


def as_domains(images: Any, pixel_range: str | None = None) -> Sequence[Images]:
    if images is None:
        raise DataError("There are no images to score. Load the data with a target.")
    if arrays.is_path(images):
        return load_images(str(images), pixel_range=pixel_range)
    given: list[Any] = [images] if isinstance(images, Images) else list(arrays.items(images))
    if all(isinstance(each, Images) for each in given):
        return given
    if not all(map(arrays.is_path, given)):
        raise DataError("Images in memory need their classes: evaluate(model, images, labels).")
    paths = [pathlib.Path(each).expanduser() for each in given]
    if all(path.is_dir() for path in paths):
        return [domain for path in paths for domain in load_images(path, pixel_range=pixel_range)]
    log.warning("No labels were given, so each file's class is the name of its folder.")
    return arrays.labelled(given, [path.absolute().parent.name for path in paths])


def with_labels(model: Model, images: Any, labels: Any) -> Images:
    """A label that is a number is a place among the model's classes, unless those are numbers."""
    spec = model.spec
    classes = None if all(name.isdecimal() for name in spec.classes) else spec.classes
    return arrays.labelled(images, labels, None, classes, spec.pixel_range)[0]


def evaluate(
    model: Model, images: Any, labels: Any = None, *, context: Any = None, max_error: float | None = None
) -> dict[str, Any]:
    """Scores a model on labelled images, matching classes by name.

    Returns `images`, `accuracy`, `balanced_accuracy`, `recall` by class, `loss`, `entropy` and
    `calibration_error`, the same for each of the `domains`, and the `mistakes`. Where the model can judge
    them, it adds the shares `unfamiliar` and `coverage`, which it does not abstain on, and `answered_error`.

    Args:
        model: The model to score.
        images: The path of a data set, `data.target`, or what `dgjax.data.load_images` returns. With
            `labels`, it is files, PIL images or arrays, as in `predict`.
        labels: Each image's class. A number is a place in `model.spec.classes`, unless those are numbers.
        context: For DA-ERM, unlabelled images from the domain.
        max_error: As in `predict`.
    """
    return scores_and_rows(model, images, labels, context, max_error)[0]


def scores_and_rows(
    model: Model, images: Any, labels: Any, context: Any, max_error: float | None = None
) -> tuple[dict[str, Any], list[Row]]:
    """What `evaluate` returns, and a row for every image."""
    spec, context = model.spec, read_context(model, context)
    least = doubt.least_confidence(model, max_error)
    if labels is not None:
        images = with_labels(model, images, labels)
    domains = as_domains(images, spec.pixel_range)
    names = [domain.name for domain in domains]
    if not domains or not all(map(len, domains)) or len(set(names)) < len(names):
        raise DataError("Give sets of images that have different names, and of which none is empty.")
    for domain in domains:
        check_classes(model, domain)
    judged = [judge(model, domain, **conditioning(model, domain.name, context)) for domain in domains]
    for name, each in zip(names, judged, strict=True):
        doubt.warn_of_shift(model, f"The images of {name}", each.distances)
    logits, numbers = [each.logits for each in judged], [labels_for(model, domain) for domain in domains]
    rows = [_rows(model, *each, least) for each in zip(domains, judged, numbers, strict=True)]
    by_domain = dict(zip(names, map(_scores, logits, numbers, rows), strict=True))
    every = [row for own in rows for row in own]
    overall = _scores(np.concatenate(logits), np.concatenate(numbers), every)
    mistakes = [row for row in every if row["label"] != row["predicted"]]
    return overall | {"domains": by_domain, "mistakes": mistakes} | _adaptation(model, domains), every


def _adaptation(model: Model, domains: Sequence[Images]) -> dict[str, Any]:
    """What an adapted model has seen of the target."""
    if "adapted" not in model.card:
        return {}
    labelled = set(model.card["adapted"].get("labelled", ()))
    digests = (d for domain in domains for d in with_range(domain, model.spec.pixel_range).digests.tolist())
    if seen := sum(f"{digest:016x}" in labelled for digest in digests):
        log.warning("The model saw the labels of %d of these images, which flatters its scores.", seen)
    return {"uses_target": model.card["uses_target"], "labels_seen": seen}


def _rows(model: Model, images: Images, judged: Judged, labels: np.ndarray, least: float | None) -> list[Row]:
    classes, logits = model.spec.classes, judged.logits
    confidence = np.exp(log_softmax(logits).max(-1))
    marks = doubt.marks(model, confidence, judged.distances, least)
    return [
        {
            "path": images.path(i),
            "domain": images.name,
            "label": classes[label] if label >= 0 else images.classes[images.labels[i]],
            "predicted": classes[logits[i].argmax()],
            "probability": float(confidence[i]),
            **{name: bool(marked[i]) for name, marked in marks.items()},
        }
        for i, label in enumerate(labels)
    ]


def _scores(logits: np.ndarray, labels: np.ndarray, rows: Sequence[Row]) -> dict[str, Any]:
    names, which, counts = np.unique([row["label"] for row in rows], return_inverse=True, return_counts=True)
    recall = np.bincount(which, logits.argmax(-1) == labels) / counts
    marks = {name: np.array([row[name] for row in rows]) for name in rows[0].keys() & doubt.MARKS}
    return score(logits, labels)._asdict() | {
        **doubt.summary(marks, logits.argmax(-1) == labels),
        "balanced_accuracy": float(recall.mean()),
        "guessing_accuracy": float(counts.max() / len(rows)),
        "recall": dict(zip(names.tolist(), recall.tolist(), strict=True)),
    }
