"""The base of the methods that take no gradient steps, but solve for a head on a frozen backbone."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dgjax.algorithms.core.interface import Algorithm, Parents, Plan, Task
from dgjax.model import Model, Spec
from dgjax.model.linear import Examples
from dgjax.model.reference import Trial
from dgjax.nets.backbones import get_backbone


class Features(NamedTuple):
    """One source, as an encoder sees it."""

    train: Examples
    validation: Examples

    @property
    def whole(self) -> Examples:
        return Examples(*map(np.concatenate, zip(*self, strict=True)))


# Each source's features under a model's encoder. With a number, those of about that many of its images.
Embed = Callable[[Model, int | None], Sequence[Features]]


class Solution(NamedTuple):
    model: Model
    card: Mapping[str, Any] = {}  # what to add to the model's card
    trial: Trial | None = None  # how its like did on sources that were held out


class Solver(Algorithm):
    fine_tunes = False

    own_resize: bool = True  # each backbone's own resizing replaces the data's default, "squash"

    def view(self, task: Task, backbone: str) -> Spec:
        own = get_backbone(backbone).resize if self.own_resize and task.resize == "squash" else None
        return dataclasses.replace(task.spec(backbone), resize=own or task.resize, cosine=True)

    def views(self, task: Task) -> Sequence[Spec]:
        """The spec of each model that it may make."""
        raise NotImplementedError

    def solve(self, task: Task, parents: Parents, embed: Embed) -> Solution:
        raise NotImplementedError

    def left_out(self, task: Task) -> Sequence[str]:
        """The backbones in its settings that have no view, each with the reason."""
        return ()

    def sampled(self, task: Task) -> int:
        """How many images of each source it sees through every view. One view then sees the rest."""
        return 0

    def spec(self, task: Task) -> Spec:
        return self.views(task)[0]

    def plan(self, task: Task) -> Plan:
        return Plan(steps=0, batch_size=0, groups=(), validate_at=(), score=None)

    def check(self, task: Task) -> None:
        for view in self.views(task):
            self.check_backbone(task, view.backbone)
