"""When not to trust a prediction: the image is unfamiliar, the model is unsure, or the set has shifted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.errors import ConfigError
from dgjax.model import Model
from dgjax.model.reference import MAX_ERROR
from dgjax.runtime import settings
from dgjax.runtime.console import log

MARKS = ("unfamiliar", "abstain")


def least_confidence(model: Model, max_error: float | None) -> float | None:
    """The probability below which the model abstains, or None if it cannot judge."""
    trial = model.reference and model.reference.trial
    if max_error is None:
        return trial.least_confidence(MAX_ERROR) if trial else None
    max_error = settings.check("max_error", max_error, settings.Probability)
    if not trial:
        raise ConfigError(
            "This model has no record of its errors on held-out sources, so it cannot abstain. Leave out "
            "max_error, or train the recipe, configs/folder.py with no algorithm, on two sources or more."
        )
    return trial.least_confidence(max_error)


def marks(model: Model, confidence: Any, distance: Any, least: float | None) -> dict[str, Any]:
    """`unfamiliar` and `abstain`, where the model can judge them, for one image or for an array of them."""
    found = {"unfamiliar": model.reference.unfamiliar(distance)} if model.reference else {}
    return found | ({} if least is None else {"abstain": confidence < least})


def summary(marked: dict[str, np.ndarray], right: np.ndarray) -> dict[str, float | None]:
    """The share of images that are `unfamiliar`, the share answered, and the error among those."""
    found: dict[str, float | None] = {}
    if "unfamiliar" in marked:
        found["unfamiliar"] = float(marked["unfamiliar"].mean())
    if "abstain" in marked:
        answered = right[~marked["abstain"]]
        found["coverage"] = len(answered) / len(right)
        found["answered_error"] = float(1 - answered.mean()) if len(answered) else None
    return found


def warn_of_shift(model: Model, name: str, distances: Sequence[float] | np.ndarray) -> None:
    if model.reference and model.reference.has_shifted(distances):
        log.warning(
            "%s have shifted from the training images as a whole, and %.0f%% are unfamiliar. Probabilities "
            "and abstentions may not hold. Check some labels, and see `dgjax adapt`.",
            *(name, 100 * model.reference.unfamiliar(np.asarray(distances)).mean()),
        )
