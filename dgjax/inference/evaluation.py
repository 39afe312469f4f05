"""`evaluate`: a model's scores on labelled images."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import Images, arrays, load_images
from dgjax.errors import DataError
from dgjax.inference.passes import conditioning, gather, labels_for, log_softmax, logits_and_mean_mask, score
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


def evaluate(model: Model, images: Any, labels: Any = None, *, context: Any = None) -> dict[str, Any]:
    """Scores a model on labelled images, matching classes by name.

    Returns `images`, `accuracy`, `balanced_accuracy`, `recall` by class, `loss`, `entropy` and
    `calibration_error`, the same for each of the `domains`, and the `mistakes`.

    Args:
        model: The model to score.
        images: The path of a data set, `data.target`, or what `dgjax.data.load_images` returns. With
            `labels`, it is files, PIL images or arrays, as in `predict`.
        labels: Each image's class. A number is a place in `model.spec.classes`, unless those are numbers.
        context: For DA-ERM, unlabelled images from the domain.
    """
    return scores_and_rows(model, images, labels, context)[0]


def scores_and_rows(model: Model, images: Any, labels: Any, context: Any) -> tuple[dict[str, Any], list[Row]]:
    """What `evaluate` returns, and a row for every image."""
    spec, context = model.spec, read_context(model, context)
    if labels is not None:
        classes = None if all(name.isdecimal() for name in spec.classes) else spec.classes
        images = arrays.labelled(images, labels, None, classes, spec.pixel_range)
    domains = as_domains(images, spec.pixel_range)
    names = [domain.name for domain in domains]
    if not domains or not all(map(len, domains)) or len(set(names)) < len(names):
        raise DataError("Give sets of images that have different names, and of which none is empty.")
    for domain in domains:
        check_classes(model, domain)
    logits = [
        gather(logits_and_mean_mask, model, domain, **conditioning(model, domain.name, context))[0]
        for domain in domains
    ]
    numbers = [labels_for(model, domain) for domain in domains]
    rows = [_rows(model, *each) for each in zip(domains, logits, numbers, strict=True)]
    by_domain = dict(zip(names, map(_scores, logits, numbers, rows), strict=True))
    every = [row for own in rows for row in own]
    overall = _scores(np.concatenate(logits), np.concatenate(numbers), every)
    mistakes = [row for row in every if row["label"] != row["predicted"]]
    return overall | {"domains": by_domain, "mistakes": mistakes}, every


def _rows(model: Model, images: Images, logits: np.ndarray, labels: np.ndarray) -> list[Row]:
    classes, confidence = model.spec.classes, np.exp(log_softmax(logits).max(-1))
    return [
        {
            "path": images.path(i),
            "domain": images.name,
            "label": classes[label] if label >= 0 else images.classes[images.labels[i]],
            "predicted": classes[logits[i].argmax()],
            "probability": float(confidence[i]),
        }
        for i, label in enumerate(labels)
    ]


def _scores(logits: np.ndarray, labels: np.ndarray, rows: Sequence[Row]) -> dict[str, Any]:
    names, which, counts = np.unique([row["label"] for row in rows], return_inverse=True, return_counts=True)
    recall = np.bincount(which, logits.argmax(-1) == labels) / counts
    return score(logits, labels)._asdict() | {
        "balanced_accuracy": float(recall.mean()),
        "guessing_accuracy": float(counts.max() / len(rows)),
        "recall": dict(zip(names.tolist(), recall.tolist(), strict=True)),
    }
