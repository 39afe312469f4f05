"""`distill`: trains a student on a teacher's answers for some images, and checks it on others."""

import dataclasses
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from sklearn.metrics import cohen_kappa_score

from dgjax.data import Data, Images, Sources, load_images
from dgjax.data.images import join
from dgjax.data.pixels import cache
from dgjax.data.splitting.folds import group_folds
from dgjax.distilling import students
from dgjax.errors import ConfigError, DataError, TrainingError
from dgjax.inference import labels_seen, passes
from dgjax.inference.features import shared_reader
from dgjax.model import Model
from dgjax.runtime import settings, storage
from dgjax.runtime.console import log, show_logs
from dgjax.runtime.words import count, listed
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions
from dgjax.site.inputs import read_sites
from dgjax.training.solving import image_side
from dgjax.training.stages import fit

FOLDS = 5  # one is held out
LEAST_IMAGES = 50
LEAST_GROUPS = FOLDS
LEAST_KAPPA = 0.5  # so that always answering with the commonest class does not pass. A low limit lowers it
TURNED = 32  # images on which the teacher is asked whether they have an up
UNLABELLED = -1


def distill(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    backbone: str | None = None,
    image_size: int | None = None,
    steps: int | None = None,
    min_agreement: float = 0.8,
    seed: int = 0,
    workdir: storage.PathLike | None = None,
    **reading: Any,
) -> Model:
    """A small, quick model that answers as `model` does on images like these.

    Its `card["distilled"]` has the `agreement` on a fifth of the images, which it did not train on, and the
    measured `speedup`. A student that agrees poorly raises `TrainingError`.

    Args:
        model: The teacher.
        images: Images of the site, in any form that `adapt` takes. They need no labels.
        labels: As in `adapt`. An image's label replaces the teacher's answer.
        backbone: The student's. By default, the best of three that is ten times as quick as the teacher.
        image_size: The student's. By default it is chosen with the backbone.
        steps: By default 200 for 200 images, and more for more.
        min_agreement: The share of the held-out images on which the student must agree.
        seed: Seeds the split and the training.
        workdir: Keeps the run, so that it can be resumed. By default nothing is kept.
        **reading: The options of `load_data` for tables, classes and groups.
    """
    if not isinstance(model, Model):
        raise ConfigError(f"Expected a model, not {type(model).__name__}. Open a folder with dgjax.load.")
    settings.check("min_agreement", min_agreement, settings.Probability)
    settings.check("seed", seed, settings.Seed)
    for name, value in {"image_size": image_size, "steps": steps}.items():
        settings.check(name, value, settings.Count | None)
    show_logs()
    every, given = _read(model, images, labels, reading)
    backbone, size = students.network_for(model.spec, image_side([every]), backbone, image_size)
    context = passes.context_of(model, every)
    taught = _answers(model, every, context)
    data, held = _data(model, every, taught, given, size, seed)
    has_no_up = _has_no_up(model, every, taught, context)
    student = students.student_for(backbone, int(np.sum(~held)), has_no_up, steps)
    log.info("Distilling into %s at %d px, from %s.", backbone, size, count(len(every), "image"))
    with tempfile.TemporaryDirectory() as scratch:
        trained = fit(student, data, workdir or scratch)

    answers = passes.predict(trained, data.sources.validation[0]).logits.argmax(1)
    about = _agreement(answers, taught.logits.argmax(1)[held], given[held], every.groups[held], min_agreement)
    about |= {"speedup": students.speedup(trained, model, context), "teacher": model.card.get("algorithm")}
    about |= {"images": len(every), "labels": int(np.sum(given != UNLABELLED))}
    card = {
        **trained.card,
        "distilled": about,
        "uses_target": f"it was distilled on {count(len(every), 'image')} of the site",
        "seen": [*labels_seen.records(model), labels_seen.remember(data.sources.train[0])],
    }
    return dataclasses.replace(trained, card=card, path=None)


def _read(model: Model, images: Any, labels: Any, reading: dict[str, Any]) -> tuple[Images, np.ndarray]:
    """All the images, and each one's label by its place in the model's classes."""
    classes = model.spec.classes
    labelled = [site.labelled for site in read_sites(model, images, labels, **reading)]
    labelled = [each for each in labelled if len(each)]
    if new := [name for each in labelled for name in each.classes if name not in classes]:
        raise DataError(f"The teacher lacks the classes {listed(new)}. Add them with `dgjax adapt` first.")
    found = join(load_images(images, labelled=False, pixel_range=model.spec.pixel_range, **reading))
    for each in labelled:
        found = found.take(~np.isin(found.pictures, each.pictures))
    sets = [dataclasses.replace(each, classes=classes) for each in (*labelled, found)]
    every = join(sets).named("site")
    given = np.concatenate([*(each.labels for each in labelled), np.full(len(found), UNLABELLED)])
    _, distinct = np.unique(every.pictures, return_index=True)
    groups = len(np.unique(every.groups))
    if len(distinct) < LEAST_IMAGES or groups < LEAST_GROUPS:
        raise DataError(
            f"Too few images to distil on: {len(distinct)} distinct ones in {count(groups, 'group')}. "
            f"Give at least {LEAST_IMAGES} in {LEAST_GROUPS} groups, and preferably hundreds."
        )
    return every.take(distinct), given[distinct]


def _answers(model: Model, images: Images, context: np.ndarray | None) -> Predictions:
    constants = passes.conditioning(model, None, context)
    return passes.predict(model, images, shared_reader(model, [images]), **constants)


def _has_no_up(model: Model, images: Images, taught: Predictions, context: np.ndarray | None) -> bool:
    """Whether the teacher answers as before when images are turned, as it does for slides or aerial views."""
    spec = model.spec
    pictures = (Image.fromarray(cache.plain(images, i, spec.image_size, spec.resize)) for i in range(TURNED))
    (turned,) = load_images(
        [each.rotate(90 * (1 + i % 3)) for i, each in enumerate(pictures)], labelled=False
    )
    return bool(np.mean(_answers(model, turned, context).predicted == taught.predicted[:TURNED]) >= 0.8)


def _data(
    model: Model, images: Images, taught: Predictions, given: np.ndarray, size: int, seed: int
) -> tuple[Data, np.ndarray]:
    """The student's data, and which images it holds out."""
    classes = model.spec.classes
    is_labelled = (given != UNLABELLED)[:, None]
    targets = np.where(is_labelled, np.eye(len(classes))[given], np.exp(taught.log_probabilities))
    images = dataclasses.replace(images, labels=targets.argmax(1).astype(np.int32))
    _check_classes(classes, images.labels)
    held = group_folds(images.groups, images.labels, FOLDS, seed) == 0
    sources = Sources(
        classes,
        (images.name,),
        (images.take(~held),),
        (images.take(held),),
        labelled_domains=False,
        image_size=size,
        resize=model.spec.resize,
        soft_labels=dict(zip(images.digests.tolist(), targets.astype(np.float32), strict=True)),
    )
    return Data(images.name, seed, sources, (), (), sources.names, {}), held


def _check_classes(classes: Sequence[str], answers: np.ndarray) -> None:
    absent = [name for number, name in enumerate(classes) if number not in answers]
    if len(absent) == len(classes) - 1:
        raise DataError(
            f"The teacher answers {classes[answers[0]]} for every image, so a student would learn nothing "
            "else. Add images of the other classes."
        )
    if absent:
        log.warning("The teacher finds no image of %s, so the student will hardly know them.", listed(absent))


def _agreement(
    student: np.ndarray, teacher: np.ndarray, given: np.ndarray, groups: np.ndarray, least: float
) -> dict[str, Any]:
    """On the held-out images. A student that follows a label against its teacher is not refused for it."""
    score = metrics.share(student == teacher, groups)
    wanted = np.where(student == given, given, teacher)
    same = np.mean(student == wanted)
    if same < least or (same < 1 and cohen_kappa_score(student, wanted) < min(LEAST_KAPPA, 2 * least - 1)):
        why = f"under {least:.0%}" if same < least else "little better than always giving the commonest class"
        raise TrainingError(
            f"The student agrees with its teacher on {score.value:.0%} of {len(student)} held-out images, "
            f"which is {why}. So there is no model. More images would help, and so may a larger backbone "
            "or image size."
        )
    return {"agreement": score.value, "low": score.low, "high": score.high, "held_out": len(student)}
