"""Reads what earlier releases stored. No other module knows an older format of results or sweeps.

Results of version 1 and 2 hold their predictions themselves, as numbers joined by spaces. Version 1 has no
image ids or groups, and fewer scores. Neither has the titles of its methods, and their settings need
normalising, so reading them imports the algorithms, and with them JAX.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from dgjax import algorithms
from dgjax.algorithms.later_settings import without_later_defaults
from dgjax.data.splitting.splits import PROTOCOLS
from dgjax.scoring import metrics

Record = dict[str, Any]
PER_IMAGE = ("ids", "groups", "labels", "predictions")
ANALYSIS = "model/analysis"  # where a stage once kept its figures


def upgraded_result(result: Record) -> Record:
    targets = {}
    for name, scores in result["targets"].items():
        targets[name] = {key: value for key, value in scores.items() if key not in PER_IMAGE}
        if result["version"] == 1:
            targets[name] |= metrics.class_scores(_numbers(scores["labels"]), _numbers(scores["predictions"]))
    return _with_contents(result) | {"targets": targets}


def upgraded_plan(run: Record) -> Record:
    """One run of a sweep of version 1."""
    draw = -1 if run.get("search") else 0  # the first sweeps did not number their draws
    return {"trial": draw} | _with_contents(run)


def _with_contents(record: Record) -> Record:
    contents = record.get("contents", {})
    settings = _as_today(record["settings"], contents.get("settings", record["settings"]))
    contents = contents | {"settings": without_later_defaults(settings)}
    return record | {"contents": contents, "titles": _titles(record["settings"])}


def _as_today(every: Record, settings: Record) -> Record:
    """Spells out the defaults that have changed since. `settings` may leave out some of `every`."""
    settings = {k: _as_today(every[k], v) if isinstance(v, dict) else v for k, v in settings.items()}
    if settings["name"] == "dispel":
        settings["centre"] = every.get("centre", False)
    if settings["name"] == "domain_specific":  # it has no effect where batch norm is frozen
        settings["domain_statistics"] = (
            every.get("domain_statistics", True) and every["batch_norm"] == "train"
        )
    return settings


def _titles(settings: Any) -> dict[str, str]:
    if not isinstance(settings, dict):
        return {}
    name = settings["name"]
    own = {name: algorithms.get(name).title} if name in algorithms.CLASSES else {}
    return own | _titles(settings.get("base"))


def divided_groups(result: Record, groups: np.ndarray, ids: np.ndarray) -> bool:
    """Whether a few-shot result may have taken labels from the very patients that it scored."""
    return result["version"] == 1 and len(np.unique(groups)) < len(np.unique(ids))


def predictions(result: Record, target: str) -> pa.Table:
    """In version 1 there is no `id`, and a `group` only where each image is its own."""
    scores = result["targets"][target]
    classes = np.array([*result["classes"], ""])  # -1 is a class that the model lacks
    columns = {
        "label": classes[_numbers(scores["labels"])],
        "predicted": classes[_numbers(scores["predictions"])],
    }
    if "ids" in scores:
        columns["id"] = _numbers(scores["ids"], np.uint64)
        columns["group"] = _numbers(scores.get("groups", scores["ids"]), np.uint64)
    elif not result["data"].get("groups"):
        columns["group"] = scored_places(result, target, len(columns["label"]))
    return pa.table(columns)


def scored_places(result: Record, target: str, images: int) -> np.ndarray:
    """Each scored image's place in its domain. DomainBed's protocol scores another part for each seed."""
    protocol = PROTOCOLS[result["protocol"]]
    counts = result["data"]["counts"]
    if not protocol.splits_target or counts.get(target, images) == images:
        return np.arange(images)
    blank = np.zeros(counts[target])
    return protocol.split(blank, blank, result["seed"], list(counts).index(target))[0]


def _numbers(text: str, dtype: type = np.int64) -> np.ndarray:
    return np.array(text.split(), dtype)
