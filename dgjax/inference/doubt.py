"""When not to trust a prediction: the image is unfamiliar, the model is unsure, or the set has shifted."""

from collections.abc import Sequence

import numpy as np

from dgjax.errors import ConfigError
from dgjax.model import Model
from dgjax.model.reference import MAX_ERROR
from dgjax.runtime import settings
from dgjax.runtime.console import log
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions


def least_confidence(model: Model, max_error: float | None) -> float | None:
    """The probability below which the model abstains, or None if it cannot judge."""
    thresholds = model.reference and model.reference.thresholds
    if max_error is None:
        return thresholds.least_confidence(MAX_ERROR) if thresholds else None
    max_error = settings.check("max_error", max_error, settings.Probability)
    if not thresholds:
        raise ConfigError(
            "This model has no record of its errors on unseen images, so it cannot abstain. Leave out "
            "max_error, adapt it to labels of the site, or train the recipe on two sources or more."
        )
    return thresholds.least_confidence(max_error)


def marks(model: Model, predictions: Predictions, least: float | None) -> dict[str, np.ndarray]:
    """Whether each image is `unfamiliar`, and whether to `abstain` on it, where the model can tell."""
    found = {}
    if model.reference:
        found["unfamiliar"] = model.reference.unfamiliar(predictions.distances)
    if least is not None:
        found["abstain"] = predictions.confidence < least
    return found


def summary(model: Model, predictions: Predictions, least: float | None) -> dict[str, float | None]:
    """The values of `metrics.doubt_scores`. `answered_error` is None if no image was answered."""
    found = metrics.doubt_scores(predictions, marks(model, predictions, least))
    values = {name: score.value for name, score in found.items()}
    return values if least is None else values | {"answered_error": values.get("answered_error")}


def warn_of_shift(model: Model, name: str, distances: Sequence[float] | np.ndarray) -> None:
    if model.reference and model.reference.has_shifted(distances):
        log.warning(
            "%s have shifted from the training images as a whole, and %.0f%% are unfamiliar. Probabilities "
            "and abstentions may not hold. Label some with `dgjax pick` to find out.",
            *(name, 100 * model.reference.unfamiliar(np.asarray(distances)).mean()),
        )
