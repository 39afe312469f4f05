"""`monitor`: whether each batch of a site's images still looks like those that the model was measured on."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dgjax.data import Images, arrays
from dgjax.data.readers.walk import is_image
from dgjax.errors import ConfigError, DataError
from dgjax.inference import doubt, drift, passes
from dgjax.inference.features import shared_reader
from dgjax.inference.prediction import read_unlabelled, require_model, require_visible
from dgjax.model import Model
from dgjax.runtime.console import log, show_logs
from dgjax.scoring.predictions import Predictions

ADVICE = {
    "none": "",
    "too few": "Wait for more images, or join this batch to the next.",
    "mix": "Check that this mix is expected. If it lasts, label new images and adapt again.",
    "images": "Check the camera. If it is sound, label some images with dgjax pick, and adapt again.",
}
SYMPTOMS = {
    "features": "their features have moved",
    "distance": "they are less familiar",
    "confidence": "the model is less sure of them",
}


class Batch(NamedTuple):
    images: Images  # those that were looked at
    table: Predictions
    row: dict[str, Any]  # what `monitor` returns


def monitor(model: Model, batches: Any, *, batch_column: str = "", **reading: Any) -> list[dict[str, Any]]:
    """Tests each batch for drift, without labels: one `{batch, images, drift, change, finding, advice}` each.

    A batch is compared with held-out images of the site that the model was adapted to, or else of its
    sources. `change` is "none", "images", "mix" if only the shares of the classes differ, or "too few" to
    judge. If no batch has changed, the chance of any false alarm is at most 5%.

    Args:
        model: The model in use.
        batches: Folders or tables, or a dict from each batch's name to its images, as `predict` takes them.
        batch_column: A table's column that names each image's batch. By default it is the one called "batch".
        **reading: `group_pattern`, `skip_unreadable` and the options for tables, as in `load_data`.
    """
    return [batch.row for batch in watch(model, batches, batch_column, reading)]


def watch(model: Model, given: Any, batch_column: str, reading: Mapping[str, Any]) -> list[Batch]:
    """`monitor`, with the images and predictions behind each row."""
    show_logs()
    require_model(model)
    if model.reference is None:
        raise ConfigError(
            "This model keeps no statistics to compare a batch with. Give it some, from 16 or more ordinary "
            "images of the site: dgjax adapt --model=DIR FOLDER --out=NEW."
        )
    if reading.get("class_map"):
        log.warning("monitor reads no labels, so the class map changes nothing.")
    options = {**reading, "domain_column": batch_column} if batch_column else reading
    sets = list(_read(model, given, options))
    if not sets:
        raise DataError("There are no batches. Give a folder of images for each.")
    samples = [images.take(np.argsort(images.digests)[: drift.MOST_IMAGES]) for images in sets]
    read = shared_reader(model, samples)
    tables = []
    comparisons = []
    for images in samples:
        require_visible(model, images)
        constants = passes.conditioning(model, None, passes.context_of(model, images))
        found = passes.gather(passes.outputs, model, images, read, **constants)
        passes.require_finite(found["logits"], images)
        columns = {"ids": images.pictures, "groups": images.groups}
        tables.append(passes.tabulate(model, found).replace(**columns))
        comparisons.append(
            drift.compare(model.reference, tables[-1], found["features"], "adapted" in model.card)
        )

    p_values = [drift.with_mix(each, model.reference) for each in comparisons]
    if not any(p_values):
        raise DataError(f"{sets[0].name}: {_too_few(comparisons[0])} {ADVICE['too few']}")
    level = _level([min(each.values()) for each in p_values if each])
    return [
        Batch(samples[i], tables[i], _row(model, sets[i], tables[i], comparisons[i], p_values[i], level))
        for i in range(len(sets))
    ]


def _read(model: Model, given: Any, options: Mapping[str, Any]) -> Iterator[Images]:
    """Loose files and images in memory are one batch together."""
    if not isinstance(given, Mapping):
        items = [given] if isinstance(given, Images) else list(arrays.items(given))
        named = {name: each for each in items if (name := _name(each))}
        loose = [each for each in items if not _name(each)]
        given = named | ({"images": loose} if loose else {})
    for name, each in given.items():
        sets = read_unlabelled(model, each, **options)
        is_named_by_a_table = len(sets) > 1 or "domain_column" in options
        yield from sets if is_named_by_a_table else [sets[0].named(str(name))]


def _name(item: Any) -> str:
    if isinstance(item, Images):
        return item.name
    return os.fspath(item) if arrays.is_path(item) and not is_image(os.fspath(item)) else ""


def _level(p_values: list[float]) -> float:
    """Benjamini and Hochberg's threshold, over all the batches."""
    from scipy import stats

    drifted = np.sum(stats.false_discovery_control(p_values) <= drift.ALPHA)
    return float(drift.ALPHA * max(drifted, 1) / len(p_values))


def _row(
    model: Model,
    images: Images,
    table: Predictions,
    found: drift.Comparison,
    p_values: dict[str, float],
    level: float,
) -> dict[str, Any]:
    symptoms = [words for test, words in SYMPTOMS.items() if p_values.get(test, 1) <= level]
    if not p_values:
        change, finding = "too few", _too_few(found)
    elif symptoms:
        change, finding = "images", f"The images have changed: {', and '.join(symptoms)}."
    elif p_values.get("mix", 1) <= level:
        change, finding = "mix", f"Only the mix of classes has changed: {_mix(table, found)}."
    else:
        change, finding = "none", "No change was found."
    marks = doubt.marks(model, table, doubt.least_confidence(model, None))
    usual = found.baseline
    return {
        "batch": images.name,
        "images": len(images),
        "drift": change in ("images", "mix"),
        "change": change,
        "finding": finding,
        "advice": ADVICE[change],
        "p_values": p_values,
        "confidence": float(table.confidence.mean()),
        "usual_confidence": usual and usual.confidence.item(),
        **{name: float(marked.mean()) for name, marked in marks.items()},
        "mix": dict(zip(table.classes, found.shares.tolist(), strict=True)),
        "usual_mix": usual and dict(zip(table.classes, usual.shares.tolist(), strict=True)),
    }


def _too_few(found: drift.Comparison) -> str:
    return f"Too few to judge: {found.groups} of the {drift.LEAST_GROUPS} patients or distinct images needed."


def _mix(table: Predictions, found: drift.Comparison) -> str:
    assert found.baseline
    k = int(np.argmax(np.abs(found.shares - found.baseline.shares)))
    return (
        f"{table.classes[k]} is {found.shares[k]:.0%} of the answers, and was {found.baseline.shares[k]:.0%}"
    )
