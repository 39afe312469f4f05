"""The stages that take no gradient steps: they compute their model from their parents and from features."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.folds import Features, Fold
from dgjax.algorithms.core.interface import Algorithm, Parents, Task
from dgjax.model import Model, Spec
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import resizing
from dgjax.scoring.predictions import Predictions


class Sample(NamedTuple):
    """Some images of each source: about `most`, and more to train on of a class with under `per_class`."""

    most: int | None = None  # None is all
    per_class: int = 0


class SolverContext(Protocol):
    """What a solver may ask for while it works. Features and stages are cached."""

    def embed(self, model: Model, sample: Sample) -> Sequence[Features]:
        """Each source's features under a model's encoder."""

    def sample(self, model: Model, most: int) -> Sequence[Features]:
        """As `embed`, to compare candidates on. A lone source adds shifted copies of some images."""

    def train(self, algorithm: Algorithm, image_size: int, fold: Fold) -> Model:
        """The model of an ordinary stage, on the training images that the fold leaves."""

    def image_side(self) -> float:
        """The longer side of a typical file, in pixels."""


class Solution(NamedTuple):
    model: Model
    card: Mapping[str, Any] = {}  # what to add to the model's card
    held_out: Predictions | None = None  # of the same method, on sources that it was not fitted on
    validated: Model | None = None  # if `model` has seen the validation images, a copy fitted without them
    sample: Sample = Sample()  # the images that it read, which also validate it and make its reference


class Workload(NamedTuple):
    """The most that a solver may do. It is known before any training, for checks and forecasts."""

    encoders: Mapping[Spec, int] = {}  # frozen ones, each with how many images of a source it is tried on
    runs: Sequence[tuple[Algorithm, Task]] = ()  # the stages that it may start
    fits: Sequence[tuple[int, int]] = ()  # the examples and features of each linear head
    outline: Sequence[str] = ()  # in words, for its user
    warnings: Sequence[str] = ()


class Solver(Algorithm):
    def solve(self, task: Task, parents: Parents, ctx: SolverContext) -> Solution:
        raise NotImplementedError

    def plan(self, task: Task) -> None:
        return None

    def workload(self, task: Task) -> Workload:
        return Workload()

    def for_deployment(self) -> Algorithm:
        """The algorithm in a run with no target, whose model is for use and not for a comparison."""
        return self


def workload_of(algorithm: Algorithm, task: Task) -> Workload:
    return algorithm.workload(task) if isinstance(algorithm, Solver) else Workload()


class Combination(Solver):
    """Its model is made from its parents' alone."""

    def combine(self, parents: Parents) -> Model:
        raise NotImplementedError

    def solve(self, task: Task, parents: Parents, ctx: SolverContext) -> Solution:
        return Solution(self.combine(parents))


class FrozenEncoder(Solver):
    """Its model is a head on one of its workload's encoders."""

    fine_tunes = False

    own_resize: bool = False  # crop as each backbone did in pretraining, where the data would squash

    def encoder(self, task: Task, backbone: str) -> Spec:
        """A squashed image keeps its edges, and is interpolated as in the backbone's pretraining."""
        resize = task.resize
        own = get_backbone(backbone).resize
        if own and resize == "squash":
            squash = resizing.Resizing(filter=resizing.parse(own).filter)
            resize = own if self.own_resize else str(squash)
        return dataclasses.replace(task.spec(backbone), resize=resizing.whole(resize), cosine=True)

    def spec(self, task: Task) -> Spec:
        return next(iter(self.workload(task).encoders))

    def check(self, task: Task) -> None:
        for spec in self.workload(task).encoders:
            checks.image_size(self, task, spec.backbone)
