"""The file of one result, and the prediction that it keeps for each target image.

Version 2 stores each image's id and group. Version 1 has only their order, and fewer scores.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from dgjax.data.splitting.splits import PROTOCOLS
from dgjax.runtime import storage
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions

RESULT_VERSION = 2
PER_IMAGE = ("ids", "groups", "labels", "predictions")
# Settings that version 1 lacks, each at the value that its runs had in effect.
ADDED = {"balanced_batches": False, "lora_rank": 0, "weight_blend": 0.0, "domain_statistics": True}
Result = dict[str, Any]


class Outcomes(NamedTuple):
    """Whether a run was right on each image of one target."""

    correct: np.ndarray
    ids: np.ndarray | None  # version 1 has none
    groups: np.ndarray  # in version 1, each image's place in its domain
    fingerprint: str | None  # of the images in their order


def per_image(table: Predictions) -> dict[str, str]:
    """Each column as one text. `groups` is left out where every image is its own."""
    columns = {"labels": table.label_numbers, "predictions": table.logits.argmax(1), "ids": table.ids}
    if np.any(table.groups != table.ids):
        columns["groups"] = table.groups
    return {name: " ".join(map(str, column.tolist())) for name, column in columns.items()}


def read_result(path: epath.Path) -> Result:
    """A result of any version, with the scores that version 1 left to its readers."""
    result = storage.read_record(path, "result", RESULT_VERSION)
    if result["version"] == 1:
        for scored in result["targets"].values():
            scored |= metrics.class_scores(_column(scored, "labels"), _column(scored, "predictions"))
    return result


def without_additions(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings in a form that is equal for the same run in every version."""
    kept = {name: value for name, value in settings.items() if (name, value) not in ADDED.items()}
    return {name: without_additions(each) if isinstance(each, dict) else each for name, each in kept.items()}


def outcomes(result: Result, target: str) -> Outcomes | None:
    """None for grouped data in version 1, where it cannot be told which images belong together."""
    scored = result["targets"][target]
    correct = _column(scored, "labels") == _column(scored, "predictions")
    if "ids" in scored:
        ids = _column(scored, "ids", np.uint64)
        groups = _column(scored, "groups", np.uint64) if "groups" in scored else ids
        return Outcomes(correct, ids, groups, scored["fingerprint"])
    if result["data"].get("groups"):
        return None
    return Outcomes(correct, None, scored_places(result, target, len(correct)), scored.get("fingerprint"))


def scored_places(result: Result, target: str, images: int) -> np.ndarray:
    """DomainBed's protocol scores another part of the target, in another order, for each seed."""
    protocol, counts = PROTOCOLS[result["protocol"]], result["data"]["counts"]
    if not protocol.splits_target or counts.get(target, images) == images:
        return np.arange(images)
    blank = np.zeros(counts[target])
    return protocol.split(blank, blank, result["seed"], list(counts).index(target))[0]


def _column(scored: Result, name: str, dtype: type = np.int64) -> np.ndarray:
    return np.array(scored[name].split(), dtype)
