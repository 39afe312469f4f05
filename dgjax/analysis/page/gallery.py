"""Which images the page shows, and each with every model's answer and heat map."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from dgjax.analysis import heat
from dgjax.data.images import join
from dgjax.data.pixels import cache
from dgjax.inference import passes
from dgjax.inference.evaluation import Evaluation, Row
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


def choose(tables: Sequence[Predictions], count: int) -> tuple[list[int], list[int]]:
    """The first model's most confident mistakes, and those whose labels look wrong: `count` rows in all."""
    table = tables[0]
    ranked = np.argsort(-table.confidence, kind="stable")
    wrong = ranked[~table.correct[ranked]]
    doubtful = (row for row in wrong if _looks_mislabelled(tables, row))
    suspects = _distinct(table, doubtful, math.ceil(count / 3))
    others = wrong[~np.isin(table.ids[wrong], table.ids[suspects])]
    return _distinct(table, others, count - len(suspects)), suspects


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

    It must be as sure as it is of that class's images on average (Northcutt et al., 2021). And the images
    with the nearest logits must bear that label, which they do not if the model mistakes a whole kind.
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
    answers = [Answer(each.rows[row], _heat(each, row)) for each in evaluations]
    return Exhibit(Image.fromarray(_pixels(evaluations[0], row, SIDE)), answers)


def _pixels(evaluation: Evaluation, row: int, side: int) -> np.ndarray:
    """The part of the image that the model sees."""
    spec = evaluation.model.spec
    images = join(evaluation.domains)
    return cache.prepare(images.read(row), images.path(row), side, spec.resize, spec.pixel_range)


def _heat(evaluation: Evaluation, row: int) -> Image.Image:
    """What speaks for the answer: against the label if the answer is wrong, or else against the runner-up."""
    model = evaluation.model
    table = evaluation.table
    ranked = np.argsort(-table.logits[row], kind="stable")
    label = table.label_numbers[row]
    rival = label if label in ranked[1:] else ranked[:2][-1]
    constants = passes.conditioning(model, str(table.domains[row]), evaluation.context)
    found = heat.heat_map(model, _pixels(evaluation, row, model.spec.image_size), ranked[0], rival, constants)
    return heat.overlay(Image.fromarray(_pixels(evaluation, row, SIDE)), found)
