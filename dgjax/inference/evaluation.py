"""`evaluate`: a model's scores on labelled images."""

import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dgjax.data import Images, arrays, load_images
from dgjax.data.images import with_range
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.inference import doubt, labels_seen, passes
from dgjax.inference.features import shared_reader
from dgjax.inference.prediction import pixels, read_context
from dgjax.model import Model
from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions, concatenate

Labelled = Images | Sequence[Images] | storage.PathLike
Row = dict[str, Any]
BINARY = {"sensitivity": "recall", "specificity": "specificity", "auroc": "auroc"}
NEGATIVE = re.compile(
    r"(no|non|not|without)[\W_].*|non.{4,}|no|neg|negative|normal|healthy|benign|ok|good|false|0",
    re.IGNORECASE,
)


class Evaluation(NamedTuple):
    """One model on labelled images. `table` and `rows` follow the images of `domains`, in order."""

    model: Model
    domains: Sequence[Images]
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
    classes = None if all(name.removeprefix("-").isdecimal() for name in spec.classes) else spec.classes
    return arrays.labelled(images, labels, None, classes, spec.pixel_range)[0]


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    context: Any = None,
    max_error: float | None = None,
    positive: str | None = None,
) -> dict[str, Any]:
    """Scores a model on labelled images, matching classes by name.

    Returns `images`, `accuracy` with its 95% interval from `low` to `high`, `balanced_accuracy`, `recall` by
    class, `loss`, `entropy` and `calibration_error`, the same for each of the `domains`, and the `mistakes`.
    Where the model can tell, it adds the share of images that are `unfamiliar`, the share that it answers as
    `coverage`, and the error among those as `answered_error`. Two classes add `positive`, `sensitivity`,
    `specificity` and `auroc`. Under a score's name, `intervals` has its `value`, `low` and `high`, and the
    number of `images` and of `groups` behind it.

    Args:
        model: The model to score.
        images: The path of a data set, `data.target`, or what `dgjax.data.load_images` returns. With
            `labels`, it is files, PIL images or arrays, as in `predict`.
        labels: Each image's class. A number is a place in `model.spec.classes`, unless those are numbers.
        context: For DA-ERM, unlabelled images from the domain.
        max_error: As in `predict`.
        positive: Of two classes, the one to detect. By default it is the model's second, unless that alone
            has a name such as "normal" or "no_defect".
    """
    if labels is not None:
        images = with_labels(model, images, labels)
    return assess(model, images, context, max_error, positive).scores


def assess(
    model: Model,
    images: Any,
    context: Any = None,
    max_error: float | None = None,
    positive: str | None = None,
) -> Evaluation:
    """`evaluate`, with all that the scores were made from."""
    positive = positive_class(model.spec.classes, positive)
    context = read_context(model, context)
    least = doubt.least_confidence(model, max_error)
    domains = as_domains(images, model.spec.pixel_range)
    if not domains or not all(map(len, domains)) or len({each.name for each in domains}) < len(domains):
        raise DataError("Give sets of images that have different names, and of which none is empty.")
    for domain in domains:
        check_classes(model, domain)
        _require_visible(model, domain)
    tables = {}
    for domain in domains:
        constants = passes.conditioning(model, domain.name, context)
        tables[domain.name] = passes.predict(model, domain, shared_reader(model, [domain]), **constants)
        doubt.warn_of_shift(model, f"The images of {domain.name}", tables[domain.name].distances)
    rows = [row for domain in domains for row in _rows(model, domain, tables[domain.name], least)]
    whole = concatenate([*tables.values()])
    scores = _scores(model, whole, least, positive)
    scores["domains"] = {name: _scores(model, table, least, positive) for name, table in tables.items()}
    present = np.union1d(whole.labels, whole.predicted).tolist()
    scores["classes"] = {name: _as_dicts(metrics.detection(whole, name)) for name in present}
    scores["mistakes"] = [row for row in rows if row["label"] != row["predicted"]]
    return Evaluation(model, domains, context, whole, rows, scores | _adaptation(model, domains))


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


def _require_visible(model: Model, images: Images) -> None:
    """A few images stand for the set, whose files one camera wrote."""
    if model.spec.pixel_range is None:
        for i in range(0, len(images), len(images) // 8 + 1):
            pixels(model, images.read(i), images.path(i))


def _adaptation(model: Model, domains: Sequence[Images]) -> dict[str, Any]:
    """What an adapted model has seen of the target."""
    if "adapted" not in model.card:
        return {}
    digests = [with_range(domain, model.spec.pixel_range).digests for domain in domains]
    seen = labels_seen.count(model, np.concatenate(digests))
    if seen:
        log.warning("The model saw the labels of %d of these images, which flatters its scores.", seen)
    return {"uses_target": model.card["uses_target"], "labels_seen": seen}


def _rows(model: Model, images: Images, table: Predictions, least: float | None) -> list[Row]:
    marks = doubt.marks(model, table, least)
    return [
        {
            "path": images.path(i),
            "domain": images.name,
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
