"""From a table of predictions to the rows that `predict` gives, for each image or for each group."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dgjax.data import Images, class_map
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.inference import doubt
from dgjax.model import Model
from dgjax.scoring import predictions
from dgjax.scoring.predictions import Predictions

Row = dict[str, Any]


class Asked(NamedTuple):
    """The arguments of `predict` that shape its rows."""

    top_k: int = 1
    max_error: float | None = None
    probabilities: bool = False
    by_group: bool | str = False


class Answers:
    def __init__(self, model: Model, asked: Asked, names: Any) -> None:
        if asked.top_k < 1:
            raise ConfigError(f"top_k must be at least 1, not {asked.top_k}.")
        self.model = model
        self.asked = asked
        self.highest = highest_class(model, asked.by_group)
        self.least = doubt.threshold(model, asked.max_error)
        self.names = class_map.parse(names)
        if not all(self.names.get(name, name) for name in model.spec.classes):
            raise ConfigError("predict can rename and merge the model's classes, but cannot drop one.")

    def for_groups(self, images: Images, table: Predictions) -> Iterator[Row]:
        pooled, rows = by_group(images, table, self.highest)
        _, _, group, sizes = np.unique_all(images.groups)
        for i, row in zip(rows, self.for_images(map(images.path, rows), pooled), strict=True):
            yield {"group": images.group_name(i) or row["path"], "images": int(sizes[group[i]])} | row

    def for_images(self, paths: Iterable[str], table: Predictions) -> Iterator[Row]:
        marks = doubt.marks(self.model, table, self.least)
        calibrated = self._calibrated(table)
        table = table.renamed(self.names) if self.names else table
        for i, path in enumerate(paths):
            shares = np.exp(table.log_probabilities[i])
            ranked = np.argsort(-shares, kind="stable")[: self.asked.top_k]
            top = [{"label": table.classes[k], "probability": float(shares[k])} for k in ranked]
            row = {"path": path, **top[0], **{name: bool(marked[i]) for name, marked in marks.items()}}
            if calibrated:
                row["calibrated"] = float(np.exp(calibrated.log_probabilities[i, ranked[0]]))
            if self.asked.top_k > 1:
                row["top"] = top
            if self.asked.probabilities:
                row["probabilities"] = dict(zip(table.classes, shares.tolist(), strict=True))
            yield row

    def _calibrated(self, table: Predictions) -> Predictions | None:
        """The predictions without the offset that `adapt --recall` gave one class, if it gave any."""
        point = (self.model.card.get("expected") or {}).get("operating_point")
        if not point:
            return None
        offsets = np.where(np.arange(len(table.classes)) == point["column"], point["offset"], 0)
        return table.replace(logits=table.logits - offsets).renamed(self.names)


def highest_class(model: Model, by_group: bool | str) -> str | None:
    """The class that `by_group` names, if it names one."""
    if isinstance(by_group, bool):
        return None
    if str(by_group) not in model.spec.classes:
        raise ConfigError(unknown("class", str(by_group), model.spec.classes))
    return str(by_group)


def by_group(images: Images, table: Predictions, highest: str | None) -> tuple[Predictions, np.ndarray]:
    """`predictions.by_group`, for images of which some have a patient, slide or clip."""
    if not any(map(images.group_name, range(len(images)))):
        raise DataError(
            "No patient, slide or clip is named for these images, so there is no group to answer for. Give "
            "--group-pattern for their file names, or a table with --group-column (groups= in Python)."
        )
    return predictions.by_group(table.replace(groups=images.groups), highest)
