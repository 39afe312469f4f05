"""A model's predictions on some images, as one table. Every score is computed from it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """Each array has one row for each image."""

    classes: tuple[str, ...]  # the model's, one for each column of `logits`
    ids: np.ndarray  # a hash of each image's file
    domains: np.ndarray
    groups: np.ndarray  # equal for a patient's images, and for copies of one picture
    labels: np.ndarray  # the true class by name, which the model may lack. "" if there is none
    logits: np.ndarray
    distances: np.ndarray  # from the model's reference, or zeros if it has none
    mean_masks: np.ndarray

    @classmethod
    def of(cls, classes: Sequence[str], logits: np.ndarray, **known: np.ndarray) -> Predictions:
        """Where `known` lacks a column, the images are distinct, unlabelled, familiar and unmasked."""
        count = len(logits)
        defaults = {
            "ids": np.arange(count, dtype=np.uint64),
            "domains": np.full(count, ""),
            "groups": np.arange(count, dtype=np.uint64),
            "labels": np.full(count, ""),
            "distances": np.zeros(count),
            "mean_masks": np.ones(count),
        }
        return cls(tuple(classes), logits=logits, **defaults | known)

    def __len__(self) -> int:
        return len(self.logits)

    @functools.cached_property
    def log_probabilities(self) -> np.ndarray:
        return special.log_softmax(self.logits.astype(np.float64), 1)

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each predicted class."""
        return np.exp(self.log_probabilities.max(1))

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        return np.array(self.classes)[self.logits.argmax(1)]

    @functools.cached_property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @functools.cached_property
    def label_numbers(self) -> np.ndarray:
        """Each label's column of `logits`, or -1 for a class that the model lacks."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return np.array([numbers.get(label, -1) for label in self.labels.tolist()], int)

    @functools.cached_property
    def losses(self) -> np.ndarray:
        """Each image's cross-entropy, which is infinite for a class that the model lacks."""
        return np.where(self.label_numbers < 0, np.inf, cross_entropies(self.logits, self.label_numbers))

    def log_odds(self, name: str) -> np.ndarray:
        """Of one class against the rest. Unlike a probability, they never round to a tie at 1."""
        column = self.classes.index(name)
        rest = np.delete(self.log_probabilities, column, 1)
        return self.log_probabilities[:, column] - special.logsumexp(rest, 1)

    def replace(self, **columns: np.ndarray) -> Predictions:
        return dataclasses.replace(self, classes=self.classes, **columns)

    def scaled(self, inverse_temperature: float) -> Predictions:
        return self.replace(logits=inverse_temperature * self.logits)

    def renamed(self, names: Mapping[str, str]) -> Predictions:
        """Classes that get the same name add their probabilities."""
        new = np.array([names.get(name, name) for name in self.classes])
        classes = tuple(dict.fromkeys(new.tolist()))
        columns = [special.logsumexp(self.logits[:, new == name], 1) for name in classes]
        return dataclasses.replace(self, classes=classes, logits=np.stack(columns, 1))

    def take(self, rows: np.ndarray) -> Predictions:
        return Predictions(self.classes, **{name: getattr(self, name)[rows] for name in _COLUMNS})


_COLUMNS = [field.name for field in dataclasses.fields(Predictions) if field.name != "classes"]


def concatenate(tables: Sequence[Predictions]) -> Predictions:
    """The rows of several tables of one model."""
    columns = {name: np.concatenate([getattr(table, name) for table in tables]) for name in _COLUMNS}
    return Predictions(tables[0].classes, **columns)


def by_group(table: Predictions, highest: str | None) -> tuple[Predictions, np.ndarray]:
    """One row for each group, and the row of the image that speaks most for the group's answer.

    A group has its images' mean probabilities and distance, or those of the image that gives the class
    `highest` the highest probability.
    """
    _, first, group, sizes = np.unique_all(table.groups)
    probabilities = np.exp(table.log_probabilities)
    means = np.zeros((len(sizes), len(table.classes)))
    np.add.at(means, group, probabilities / sizes[group, None])
    support = (
        table.log_odds(highest) if highest else probabilities[np.arange(len(table)), means.argmax(1)[group]]
    )
    rows = np.lexsort((-support, group))[np.cumsum(sizes) - sizes]
    pooled = table.take(rows)
    if not highest:
        pooled = pooled.replace(
            logits=np.log(means + 1e-300), distances=np.bincount(group, table.distances) / sizes
        )
    order = np.argsort(first)  # as the groups first appear
    return pooled.take(order), rows[order]


def cross_entropies(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """−log p(label) for each row, where a label is a column of `logits`."""
    return -special.log_softmax(logits.astype(np.float64), 1)[np.arange(len(labels)), labels]
