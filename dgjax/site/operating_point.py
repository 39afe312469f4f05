"""A threshold that finds a given share of one class, as an offset to that class's logit.

The offset is added to the head's bias, so that every use of the model, an export too, applies it alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dgjax.errors import ConfigError, DataError, unknown
from dgjax.runtime.words import count
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions
from dgjax.site import measuring
from dgjax.site.measuring import Outcome

CLEARANCE = 1e-3  # below the last image that must be found, so that rounding cannot lose it


def parse(recall: str | Mapping[str, float], classes: Sequence[str]) -> tuple[str, float]:
    """From "CLASS=0.95" or {"CLASS": 0.95}."""
    pairs = recall.items() if isinstance(recall, Mapping) else [str(recall).rpartition("=")[::2]]
    try:
        ((name, share),) = ((str(name), float(share)) for name, share in pairs)
    except (TypeError, ValueError):
        name, share = "", 0.0
    if not name or not 0 < share < 1:
        raise ConfigError(
            f"recall takes one class and a share between 0 and 1, as in A=0.95, not {recall!r}."
        )
    if name not in classes:
        raise ConfigError(unknown("class", name, classes))
    return name, share


def at_recall(outcome: Outcome, name: str, recall: float) -> tuple[Outcome, dict[str, Any]]:
    """The outcome with the threshold in its head, and the record of that threshold for the card."""
    table = outcome.after
    column = table.classes.index(name)
    margins = table.logits[:, column] - np.delete(table.logits, column, 1).max(1)
    is_positive = table.labels == name
    misses = _misses_allowed(table.take(is_positive), name, recall, outcome.skipped)
    threshold = float(np.sort(margins[is_positive])[misses]) - CLEARANCE
    if threshold > 0:  # the model finds enough already, so it is made stricter only to drop false positives
        false_positives = margins[~is_positive & (margins > 0) & (margins < threshold)]
        threshold = float(threshold + false_positives.max()) / 2 if len(false_positives) else 0.0

    offsets = np.where(np.arange(len(table.classes)) == column, -threshold, 0)
    after = table.replace(logits=table.logits + offsets)
    record = {"class": name, "column": column, "asked": recall, "offset": -threshold}
    record |= _scores(after, name, outcome.skipped) | {"without": _scores(table, name, outcome.skipped)}
    return outcome._replace(head=outcome.head | {"bias": outcome.head["bias"] + offsets}, after=after), record


def _misses_allowed(positives: Predictions, name: str, recall: float, skipped: int) -> int:
    """A threshold that misses k of n images has an expected recall of 1 − (k + 1) / (n + 1) on new ones."""
    effective = metrics.effective_size(positives.groups) if len(positives) else 0
    pseudo_count = 1 + skipped
    needed = math.ceil(round(pseudo_count * recall / (1 - recall) - effective, 6))
    if needed > 0:
        others = ", each of another patient or picture" if effective < len(positives) else ""
        gaps = f" Fewer will do once you label the {count(skipped, 'skipped image')}." if skipped else ""
        raise DataError(
            f"A recall of {100 * recall:g}% needs {count(needed, 'more label')} of {name}{others}: it has "
            f"{len(positives):,}. Pick and label more images, or ask for a lower recall.{gaps}"
        )
    allowed = (1 - recall) * (effective + pseudo_count) - pseudo_count
    return int(round(allowed * len(positives) / effective, 6))


def _scores(table: Predictions, name: str, skipped: int) -> dict[str, Any]:
    found = metrics.detection(table, name)
    recall = measuring.estimate(table.take(table.labels == name), skipped)
    found["recall"] = found["recall"]._replace(low=recall["low"], high=recall["high"])
    return {key: found[key]._asdict() for key in ("recall", "precision", "specificity") if key in found}
