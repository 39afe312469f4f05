"""Which images the page shows, and each with every model's answer and heat map."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from dgjax.analysis import heat
from dgjax.data import Images
from dgjax.data.pixels import cache
from dgjax.inference import passes
from dgjax.inference.evaluation import Evaluation, Row
from dgjax.model import Model
from dgjax.scoring.predictions import Predictions

SIDE = 224  # of a picture, in pixels
NEIGHBOURS = 10
LEAST_NEIGHBOURS = 3
AGREEING = 0.8  # the share of its neighbours that must contradict a label


class Answer(NamedTuple):
    row: Row
    heat: Image.Image


class Exhibit(NamedTuple):
    picture: Image.Image
    answers: list[Answer]  # one for each model


def choose(tables: Sequence[Predictions], count: int) -> tuple[list[list[int]], list[int]]:
    """Each model's most confident mistakes, and the images whose labels look wrong: `count` rows in all."""
    first = tables[0]
    doubtful = (row for row in _mistakes(first) if _looks_mislabelled(tables, row))
    suspects = _distinct(first, doubtful, math.ceil(count / 3))
    shares = map(len, np.array_split(np.arange(count - len(suspects)), len(tables)))
    others = [
        [row for row in _mistakes(table) if table.ids[row] not in first.ids[suspects]] for table in tables
    ]
    return [_distinct(first, rows, share) for rows, share in zip(others, shares, strict=True)], suspects


def _mistakes(table: Predictions) -> np.ndarray:
    """The most confident first."""
    ranked = np.argsort(-table.confidence, kind="stable")
    return ranked[~table.correct[ranked]]


def most_unfamiliar(table: Predictions, count: int) -> list[int]:
    return _distinct(table, np.argsort(-table.distances, kind="stable"), count)


def _distinct(table: Predictions, rows: Iterable[int], count: int) -> list[int]:
    """The first `count` rows that are not copies of one file."""
    kept: dict[int, int] = {}
    for row in rows:
        if len(kept) == count:
            break
        kept.setdefault(int(table.ids[row]), int(row))
    return [*kept.values()]


def _looks_mislabelled(tables: Sequence[Predictions], row: int) -> bool:
    """Whether all models give the image one other class, and the first takes it for a typical one of those.

    Its probability must reach that class's mean (Northcutt et al., 2021). The images with the nearest logits
    must also have that label, which rules out a whole kind of image that the model gets wrong.
    """
    table = tables[0]
    answer = table.predicted[row]
    if table.label_numbers[row] < 0 or any(other.predicted[row] != answer for other in tables):
        return False
    others = table.groups != table.groups[row]
    members = others & (table.labels == answer)
    if members.sum() < LEAST_NEIGHBOURS:
        return False
    if table.confidence[row] < np.exp(table.log_probabilities[members, table.classes.index(answer)]).mean():
        return False
    distances = (table.logits[others] - table.logits[row]).std(1)  # adding to every logit changes nothing
    nearest = distances <= np.sort(distances)[min(NEIGHBOURS, members.sum()) - 1]
    return bool(members[others][nearest].mean() >= AGREEING)


def exhibit(evaluations: Sequence[Evaluation], row: int) -> Exhibit:
    first = evaluations[0]
    answers = [Answer(each.rows[row], _heat(each, row)) for each in evaluations]
    return Exhibit(picture(first.model, first.images, row), answers)


def picture(model: Model, images: Images, row: int, side: int = SIDE) -> Image.Image:
    """The part of the image that the model sees."""
    spec = model.spec
    return Image.fromarray(
        cache.prepare(images.read(row), images.path(row), side, spec.resize, spec.pixel_range)
    )


def _heat(evaluation: Evaluation, row: int) -> Image.Image:
    """What speaks for the answer: against the label if the answer is wrong, or else against the runner-up."""
    model = evaluation.model
    table = evaluation.table
    ranked = np.argsort(-table.logits[row], kind="stable")
    label = table.label_numbers[row]
    rival = label if label in ranked[1:] else ranked[:2][-1]
    constants = passes.conditioning(model, str(table.domains[row]), evaluation.context)
    seen = np.asarray(picture(model, evaluation.images, row, model.spec.image_size))
    found = heat.heat_map(model, seen, ranked[0], rival, constants)
    return heat.overlay(picture(model, evaluation.images, row), found)
