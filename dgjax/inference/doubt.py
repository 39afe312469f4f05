"""When not to trust a prediction: the image is unfamiliar, or the model is unsure."""

import numpy as np

from dgjax.errors import ConfigError
from dgjax.model import Model
from dgjax.model.reference import MAX_ERROR
from dgjax.runtime import settings
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions


def least_confidence(model: Model, max_error: float | None) -> float | None:
    """The probability below which the model abstains, or None if it cannot judge."""
    rate = MAX_ERROR if max_error is None else settings.check("max_error", max_error, settings.Probability)
    if not _beats_guessing(model):
        return np.inf
    thresholds = model.reference and model.reference.thresholds
    if not thresholds and max_error is not None:
        raise ConfigError(
            "This model has no record of its errors on unseen images, so it cannot abstain. Leave out "
            "max_error, adapt it to labels of the site, or train the recipe on two sources or more."
        )
    return thresholds.least_confidence(rate) if thresholds else None


def _beats_guessing(model: Model) -> bool:
    return (model.card.get("expected") or {}).get("beats_guessing", True)


def site_labels(model: Model) -> int:
    """The number of labelled images that the model was adapted to."""
    about = model.card.get("adapted", {})
    return about["images"] if about.get("method") == "labels" else 0


def why_it_never_answers(model: Model, max_error: float | None) -> str:
    """Or "" if it answers some images."""
    if least_confidence(model, max_error) != np.inf:
        return ""
    labels = site_labels(model)
    where = f"on the site's {count(labels, 'label')}" if labels else "on held-out sources"
    remedy = "Label more images, and adapt the original again" if labels else "Adapt it to labels of the site"
    thresholds = model.reference and model.reference.thresholds
    if not thresholds or not _beats_guessing(model):
        return f"The model abstains on every image, since it did not clearly beat guessing {where}. {remedy}."
    rate = MAX_ERROR if max_error is None else max_error
    needed = np.ceil(round(1 / rate, 6)) - 1 if rate else 0
    if skipped := labels and model.card["expected"].get("skipped"):
        where += f" and {count(skipped, 'skipped image')}, which count as mistakes"
    elif 0 < labels < needed:
        where += f", which takes at least {needed:,.0f} right answers"
    lowest = thresholds.rates[np.isfinite(thresholds.confidences)].min()
    return (
        f"The model abstains on every image, since no probability kept the error within {100 * rate:g}% "
        f"{where}. {remedy}, or raise --max-error to {lowest:g} or more."
    )


def threshold(model: Model, max_error: float | None) -> float | None:
    """`least_confidence`, with a warning if no image can reach it."""
    if why := why_it_never_answers(model, max_error):
        log.warning("%s", why)
    return least_confidence(model, max_error)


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
    values: dict[str, float | None] = {name: score.value for name, score in found.items()}
    return values if least is None else values | {"answered_error": values.get("answered_error")}
