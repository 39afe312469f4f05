"""What the scores of candidates on held-out sources say of a new domain."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dgjax.algorithms.core.interface import Task
from dgjax.model import linear


class HeldOut(NamedTuple):
    logits: np.ndarray
    labels: np.ndarray


def outlook(
    task: Task, names: Sequence[Mapping[str, Any]], trials: Sequence[Sequence[HeldOut]], losses: np.ndarray
) -> dict[str, Any]:
    """Entries for a card. `trials` and `losses` are by candidate and then by source.

    The winner's own scores would flatter it, so each source scores the candidate that the others choose.
    """
    scores = [[_scores(source) for source in trial] for trial in trials]
    rows = [
        [*name.values(), _mean(own, "accuracy"), _mean(own, "balanced_accuracy"), float(loss)]
        for name, own, loss in zip(names, scores, losses.mean(1), strict=True)
    ]
    table = [[*names[0], "accuracy", "balanced", "loss"], *sorted(rows, key=lambda row: row[-1])]
    if len(task.sources) == 1:
        return {"expected": None, "tables": {"Candidates on validation images, the best first": table}}
    others_choose = (losses.sum(1, keepdims=True) - losses).argmin(0)
    each = [scores[candidate][source] for source, candidate in enumerate(others_choose)]
    lows, highs = zip(*(_interval(source["accuracy"], source["images"]) for source in each), strict=True)
    means = {name: _mean(each, name) for name in ("accuracy", "balanced_accuracy", "guessing_accuracy")}
    expected = means | {
        "low": min(lows),
        "high": max(highs),
        "beats_guessing": _beats_guessing(each),
        "held_out": dict(zip(task.sources, each, strict=True)),
    }
    return {"expected": expected, "tables": {"Candidates on held-out sources, the best first": table}}


def _scores(source: HeldOut) -> dict[str, Any]:
    predictions, labels = source.logits.argmax(1), source.labels
    return {
        "images": len(labels),
        "accuracy": float(np.mean(predictions == labels)),
        "balanced_accuracy": linear.balanced_accuracy(predictions, labels),
        "guessing_accuracy": float(np.bincount(labels).max() / len(labels)),
    }


def _mean(sources: Sequence[Mapping[str, Any]], name: str) -> float:
    return fmean(source[name] for source in sources)


def _interval(accuracy: float, images: int) -> tuple[float, float]:
    """Jeffreys' 95% interval, widened to hold a perfect or a null score."""
    right = accuracy * images
    low, high = special.betaincinv(right + 0.5, images - right + 0.5, [0.025, 0.975])
    return min(float(low), accuracy), max(float(high), accuracy)


def _beats_guessing(sources: Sequence[Mapping[str, Any]]) -> bool:
    """By two standard errors of guessing, so that labels which are noise seldom pass."""
    variances = (s["guessing_accuracy"] * (1 - s["guessing_accuracy"]) / s["images"] for s in sources)
    margin = 2 * sum(variances) ** 0.5 / len(sources)
    return _mean(sources, "accuracy") > _mean(sources, "guessing_accuracy") + margin
