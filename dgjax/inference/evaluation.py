"""`evaluate`: a model's scores on labelled images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import Images, load_images
from dgjax.errors import DataError
from dgjax.inference.passes import conditioning, gather, labels_for, logits_and_mean_mask, score
from dgjax.inference.prediction import read_context
from dgjax.model import Model
from dgjax.runtime import storage
from dgjax.runtime.console import log

Labelled = Images | Sequence[Images] | storage.PathLike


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


def as_domains(images: Labelled | None, pixel_range: str | None = None) -> Sequence[Images]:
    if images is None:
        raise DataError("There are no images to score. Load the data with a target.")
    if isinstance(images, Images):
        return [images]
    return images if isinstance(images, tuple | list) else load_images(str(images), pixel_range=pixel_range)


def evaluate(model: Model, images: Labelled, *, context: Any = None) -> dict[str, Any]:
    """Scores a model on labelled images, or on a path to some, matching classes by name.

    Returns the fields of `Score` over all images, and the same for each of the `domains`.
    For a table with columns of other names, give what `dgjax.data.load_images` returns.
    `context` is for DA-ERM: files or folders of unlabelled images from the domain.
    """
    domains, context = as_domains(images, model.spec.pixel_range), read_context(model, context)
    for domain in domains:
        check_classes(model, domain)
    labels = [labels_for(model, domain) for domain in domains]
    logits = [
        gather(logits_and_mean_mask, model, domain, **conditioning(model, domain.name, context))[0]
        for domain in domains
    ]
    each = {d.name: score(*pair)._asdict() for d, *pair in zip(domains, logits, labels, strict=True)}
    return score(np.concatenate(logits), np.concatenate(labels))._asdict() | {"domains": each}
