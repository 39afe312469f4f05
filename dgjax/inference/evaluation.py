"""`evaluate`: a model's scores on labelled images."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dgjax.data import Images, load_images
from dgjax.data.images import join
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.inference import answers, doubt, labels_seen, passes
from dgjax.inference.answers import Row
from dgjax.inference.features import shared_reader
from dgjax.inference.prediction import read_context, require_model, require_visible
from dgjax.model import Model
from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.runtime.words import listed
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions, concatenate

Labelled = Images | Sequence[Images] | storage.PathLike
BINARY = {"sensitivity": "recall", "specificity": "specificity", "auroc": "auroc"}
NEGATIVE = re.compile(
    r"(no|non|not|without)[\W_].*|non.{4,}|no|neg|negative|normal|healthy|benign|ok|good|false|0",
    re.IGNORECASE,
)


class Evaluation(NamedTuple):
    """One model on labelled images. `table` and `rows` follow `images`. One may stand for its group."""

    model: Model
    images: Images
    context: np.ndarray | None
    table: Predictions
    rows: list[Row]
    scores: dict[str, Any]  # what `evaluate` returns


def check_classes(model: Model, images: Images, *, strict: bool = True) -> None:
    """Images of a class that the model never saw count as wrong. With no others, `strict` refuses them."""
    unseen = passes.labels_for(model, images) < 0
    strangers = ", ".join(sorted(images.classes[label] for label in np.unique(images.labels[unseen])))
    if strict and unseen.all():
        raise DataError(
            f"No class of {images.name} ({strangers}) is one of the model's "
            f"({', '.join(model.spec.classes)}). Name the class folders as in training."
        )
    if strangers:
        log.warning("%s has classes that the model never saw, counted as wrong: %s", images.name, strangers)


def read_labelled(model: Model, images: Any, labels: Any = None, **reading: Any) -> Sequence[Images]:
    if images is None:
        raise DataError("There are no images to score. Load the data with a target.")
    return load_images(
        images, labels, classes=model.spec.classes, pixel_range=model.spec.pixel_range, **reading
    )


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    context: Any = None,
    max_error: float | None = None,
    positive: str | None = None,
    by_group: bool | str = False,
    **reading: Any,
) -> dict[str, Any]:
    """Scores a model on labelled images, matching classes by name.

    Returns `images`, `accuracy` with its 95% interval from `low` to `high`, `balanced_accuracy`, `recall` by
    class, `loss`, `entropy` and `calibration_error`, the same for each of the `domains`, and the `mistakes`.
    Where the model can tell, it adds the share of images that are `unfamiliar`, the share that it answers as
    `coverage`, and the error among those as `answered_error`. Two classes add `positive`, `sensitivity`,
    `specificity` and `auroc`. Under a score's name, `intervals` has its `value`, `low` and `high`, and the
    number of `images` and of `groups` behind it. `classes` has those for each class's `precision`, `recall`,
    `specificity`, `f1` and `auroc`.

    The images and patients that a model was adapted to are left out, and counted as `labels_seen`.

    Args:
        model: The model to score.
        images: The path of a data set, `data.target`, or what `dgjax.data.load_images` returns. With
            `labels`, it is files, PIL images or arrays, as in `predict`.
        labels: Each image's class. A number is a place in `model.spec.classes`, unless those are numbers.
        context: For DA-ERM, unlabelled images from the domain.
        max_error: As in `predict`.
        positive: Of two classes, the one to detect. By default it is the model's second, unless that alone
            has a name such as "normal" or "no_defect".
        by_group: As in `predict`. Each group is then scored, and counted, as one image.
        **reading: `groups`, `class_map`, `group_pattern` and the options for tables, as in `load_data`.
    """
    require_model(model)
    domains = read_labelled(model, images, labels, **reading)
    return assess([model], domains, context, max_error, positive, by_group)[0].scores


def assess(
    models: Sequence[Model],
    domains: Sequence[Images],
    context: Any,
    max_error: float | None,
    positive: str | None,
    by_group: bool | str,
) -> list[Evaluation]:
    """`evaluate` for some models, on the images whose labels none of them saw.

    The context goes to the models that take one. Models of two classes share one positive class.
    """
    if not domains or not all(map(len, domains)) or len({each.name for each in domains}) < len(domains):
        raise DataError("Give sets of images that have different names, and of which none is empty.")
    binary = [model for model in models if len(model.spec.classes) == 2] or models
    positive = positive_class(binary[0].spec.classes, positive)
    adaptive = [model for model in models if model.spec.head.adapts] or models
    kept, seen = labels_seen.leave_out(models, domains)
    domains = [domain for domain in kept if len(domain)]
    evaluations = []
    for model, labels in zip(models, seen, strict=True):
        own_context = read_context(model, context if model in adaptive else None)
        own_positive = positive if model in binary and positive in model.spec.classes else None
        evaluations.append(_assess(model, domains, own_context, max_error, own_positive, by_group))
        if "adapted" in model.card or "seen" in model.card:
            known = labels if labels_seen.is_known(model) else None
            evaluations[-1].scores.update(uses_target=model.card["uses_target"], labels_seen=known)
    return evaluations


def _assess(
    model: Model,
    domains: Sequence[Images],
    context: np.ndarray | None,
    max_error: float | None,
    positive: str | None,
    by_group: bool | str,
) -> Evaluation:
    least = doubt.threshold(model, max_error)
    highest = answers.highest_class(model, by_group)
    for domain in domains:
        check_classes(model, domain)
        require_visible(model, domain)
    read = shared_reader(model, domains)
    tables = [
        passes.predict(model, each, read, **passes.conditioning(model, each.name, context))
        for each in domains
    ]
    table = concatenate(tables)
    images = join(domains)
    if by_group:
        pooled, chosen = answers.by_group(images, table, highest)
        table = pooled.replace(labels=np.array([_group_label(images, table, i, highest) for i in chosen]))
        images = images.take(chosen)

    rows = _rows(model, images, table, least)
    if by_group:
        rows = [{"group": images.group_name(i) or row["path"]} | row for i, row in enumerate(rows)]
    scores = _scores(model, table, least, positive) | {"by_group": by_group}
    members = {domain.name: table.domains == domain.name for domain in domains}
    scores["domains"] = {
        name: _scores(model, table.take(at), least, positive) for name, at in members.items() if at.any()
    }
    present = np.union1d(table.labels, table.predicted).tolist()
    scores["classes"] = {name: _as_dicts(metrics.detection(table, name)) for name in present}
    scores["mistakes"] = [row for row in rows if row["label"] != row["predicted"]]
    return Evaluation(model, images, context, table, rows, scores)


def _group_label(images: Images, table: Predictions, row: int, highest: str | None) -> str:
    """A group is of the class `highest` if any of its images is."""
    labels = np.unique(table.labels[table.groups == table.groups[row]]).tolist()
    if len(labels) > 1 and highest not in labels:
        raise DataError(
            f"The images of {images.group_name(row) or images.path(row)} have several labels: "
            f"{listed(labels)}. Give each group one, or pass --by-group=CLASS to find the groups that have "
            "any image of that class."
        )
    return highest if highest and highest in labels else labels[0]


def positive_class(classes: Sequence[str], chosen: str | None) -> str | None:
    """The class whose recall is the sensitivity. None unless there are two classes."""
    if len(classes) != 2:
        if chosen is not None:
            raise ConfigError(
                f"A positive class is one of two, and this model has {len(classes)}. Leave it out."
            )
        return None
    if chosen is None:
        first, second = classes
        return first if NEGATIVE.fullmatch(second) and not NEGATIVE.fullmatch(first) else second
    if str(chosen) not in classes:
        raise ConfigError(unknown("class", str(chosen), classes))
    return str(chosen)


def _rows(model: Model, images: Images, table: Predictions, least: float | None) -> list[Row]:
    marks = doubt.marks(model, table, least)
    return [
        {
            "path": images.path(i),
            "domain": str(table.domains[i]),
            "label": str(table.labels[i]),
            "predicted": str(table.predicted[i]),
            "probability": float(table.confidence[i]),
            **{name: bool(marked[i]) for name, marked in marks.items()},
        }
        for i in range(len(table))
    ]


def _scores(model: Model, table: Predictions, least: float | None, positive: str | None) -> dict[str, Any]:
    scores = metrics.scores(table) | doubt.summary(model, table, least)
    found = {"accuracy": metrics.accuracy_score(table), "balanced_accuracy": metrics.balanced_score(table)}
    if positive is not None:
        detection = metrics.detection(table, positive)
        binary = {name: detection[key] for name, key in BINARY.items() if key in detection}
        scores["positive"] = positive
        scores |= {name: binary[name].value if name in binary else None for name in BINARY}
        found |= binary
    found |= metrics.doubt_scores(table, doubt.marks(model, table, least))
    recalls = metrics.recall_scores(table)
    scores["recall"] = {name: score.value for name, score in recalls.items()}
    scores["intervals"] = _as_dicts(found) | {"recall": _as_dicts(recalls)}
    return scores


def _as_dicts(scores: Mapping[str, metrics.Score]) -> dict[str, Any]:
    return {name: score._asdict() for name, score in scores.items()}
