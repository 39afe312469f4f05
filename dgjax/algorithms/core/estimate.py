"""What the scores of candidates on held-out sources say of a new domain."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions

MEANS = ("accuracy", "balanced_accuracy", "guessing_accuracy")


def estimate(
    sources: Sequence[str],
    candidates: Sequence[Mapping[str, Any]],
    held_out: Sequence[Sequence[Predictions]],
    losses: np.ndarray,
) -> dict[str, Any]:
    """Entries for a card. `held_out` and `losses` are by candidate and then by source.

    The winner's own scores would flatter it, so each source scores the candidate that the others choose.
    """
    ranking = _ranking(candidates, held_out, losses)
    if len(sources) == 1:
        return {"expected": None, "tables": {"Candidates on validation images, the best first": ranking}}
    others_choose = (losses.sum(1, keepdims=True) - losses).argmin(0)
    tables = [held_out[candidate][source] for source, candidate in enumerate(others_choose)]
    scores = [metrics.scores(table) for table in tables]
    low, high = metrics.new_domain_interval(
        [each["accuracy"] for each in scores], [each["effective_images"] for each in scores]
    )
    expected = {name: fmean(each[name] for each in scores) for name in MEANS} | {
        "low": low,
        "high": high,
        "beats_guessing": metrics.beats_guessing(tables),
        "held_out": dict(zip(sources, scores, strict=True)),
    }
    return {"expected": expected, "tables": {"Candidates on held-out sources, the best first": ranking}}


def _ranking(
    candidates: Sequence[Mapping[str, Any]], held_out: Sequence[Sequence[Predictions]], losses: np.ndarray
) -> list[list[Any]]:
    rows = []
    for candidate, tables, loss in zip(candidates, held_out, losses.mean(1), strict=True):
        accuracy = fmean(table.correct.mean() for table in tables)
        balanced = fmean(metrics.balanced_accuracy(table.labels, table.predicted) for table in tables)
        rows.append([*candidate.values(), accuracy, balanced, float(loss)])
    return [[*candidates[0], "accuracy", "balanced", "loss"], *sorted(rows, key=lambda row: row[-1])]
