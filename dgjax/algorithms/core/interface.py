"""What an algorithm is: frozen settings that name their parents and build a few pure functions."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array

from dgjax.algorithms.core.milestones import in_steps, known_length
from dgjax.errors import ConfigError, refuse_unknown
from dgjax.model import Model, Spec, Tree
from dgjax.runtime import resizing, settings

Metrics = dict[str, Array]
Scores = dict[str, dict[str, Any]]  # by source, and then by name, such as "accuracy"
Parents = Mapping[str, Any]  # a finished Model for each algorithm, Weights for each Pretrained


@dataclass(frozen=True)
class Task:
    """All that an algorithm learns of the data before it sees a batch. The target is not in it."""

    classes: tuple[str, ...]
    sources: tuple[str, ...]
    sizes: tuple[int, ...]  # training images in each source
    image_size: int
    resize: str = "squash"
    pixel_range: str | None = None

    def spec(self, backbone: str) -> Spec:
        """That of a plain classifier for this task."""
        resize = resizing.whole(self.resize)
        return Spec(
            self.classes, self.sources, backbone, self.image_size, resize, pixel_range=self.pixel_range
        )

    @property
    def separately(self) -> tuple[tuple[int, ...], ...]:
        """`Plan.groups` for the same number of images from every source."""
        return tuple((source,) for source in range(len(self.sources)))

    @property
    def pooled(self) -> tuple[tuple[int, ...], ...]:
        """`Plan.groups` for one batch from all sources, in which the larger weigh more."""
        return (tuple(range(len(self.sources))),)


class Batch(NamedTuple):
    """Every array is `[example, domain, …]`, and is split over devices along its first axis."""

    inputs: dict[str, Array]  # as `Model` reads them, and any further views as "view1", "view2", …
    labels: Array

    @property
    def images(self) -> Array:
        if "image" not in self.inputs:
            raise ConfigError(
                "This batch holds the cached outputs of frozen blocks, and no pixels. "
                "Set `reads_pixels = True` in the class of an algorithm that reads them."
            )
        return self.inputs["image"]

    @property
    def views(self) -> list[Batch]:
        """The batch under each of the method's `views`, which are augmented independently."""
        further = [array for name, array in sorted(self.inputs.items()) if name.startswith("view")]
        return [self.replace(images=images) for images in (self.images, *further)]

    def replace(self, *, images: Array | None = None, labels: Array | None = None) -> Batch:
        changed = {} if images is None else {"image": images.astype(self.images.dtype)}
        return Batch(self.inputs | changed, self.labels if labels is None else labels)

    def domains(self, chosen: Array) -> Batch:
        """The batch of the domains whose indices are in the vector `chosen`."""
        return jax.tree.map(lambda array: array[:, chosen], self)


class State(NamedTuple):
    step: Array  # finished updates
    params: Tree  # only what this stage trains: parents stay outside
    stats: Tree
    optimizer: Any  # an `optax.OptState`, or a dict of them for a method with several
    memory: Any = None  # whatever else a method carries from step to step


class Validation(NamedTuple):
    """A model's scores on the validation images, one entry for each source."""

    accuracy: tuple[float, ...]
    loss: tuple[float, ...]
    entropy: tuple[float, ...]


class Finished(NamedTuple):
    """A trained model, with its scores on the validation images."""

    model: Model
    validation: Scores
    card: Mapping[str, Any] = {}  # what to add to the model's card


# Scores a model on the validation images of the named sources.
Validate = Callable[[Model, Sequence[str]], Scores]


class Learner(NamedTuple):
    init: Callable[[Array, Parents], State]
    step: Callable[[Array, State, Parents, Batch], tuple[State, Metrics]]
    readout: Callable[[State, Parents], Model]  # it does not read the optimizer
    # For a method that steers by validation: the model to validate, if not the read-out, and a
    # function, run outside jit, that takes in the scores and says whether to stop.
    watched: Callable[[State, Parents], Model] | None = None
    review: Callable[[State, Validation], tuple[State, bool]] | None = None
    # Runs once, outside jit, on the selected model.
    finish: Callable[[Finished, Parents, Validate], Finished] | None = None


def mean_accuracy(validation: Validation) -> float:
    """Training-domain validation: the unweighted mean over sources."""
    return sum(validation.accuracy) / len(validation.accuracy)


@dataclass(frozen=True)
class Plan:
    """What the training loop should feed a learner, and which of its models to keep."""

    steps: int
    batch_size: int  # for each group
    groups: tuple[tuple[int, ...], ...]  # the sources pooled in each column of a batch
    validate_at: tuple[int, ...]  # counted in finished updates
    score: Callable[[Validation], float] | None = mean_accuracy  # the highest is kept; None keeps the last
    augmentation: str = "none"
    views: int = 1  # how many times each image is augmented
    replacement: bool = True
    balanced: bool = False  # within a group, every class of every source is drawn equally often
    precision: str = "auto"
    replica: int = 0
    # The number of leading blocks of each tower that never change. They run once for each image, and
    # batches bring their outputs. Pixels come too, unless every tower is named.
    cached: Mapping[str, int] = field(default_factory=dict)
    # Each row holds one image, and from every other source the nearest of its class. Distances are between
    # the features of the parent called `matched_by`. With no such parent, matches are random.
    matched: bool = False
    matched_by: str = "matcher"
    passes: float = 1.0  # a step's work, in passes forward and back through the backbone; for forecasts


@dataclass(frozen=True)
class Pretrained:
    """A parent that is loaded instead of trained."""

    backbone: str
    source: str


@dataclass(frozen=True)
class Captions(Pretrained):
    """A parent that is the head which a text tower makes from each class's texts."""

    texts: tuple[tuple[str, ...], ...]


class Weights(NamedTuple):
    params: Tree
    stats: Tree


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """A method and its settings. Every subclass becomes a frozen dataclass whose fields are checked."""

    name: ClassVar[str]
    title: ClassVar[str]  # in a paper's table; by default the name of the class
    revision: ClassVar[int] = 1  # raise it when the maths changes, so that cached stages are trained again
    search: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    # The settings that say when something starts, each with how many steps must follow for it to act.
    milestones: ClassVar[Mapping[str, int]] = {}
    needs_domains: ClassVar[bool] = False  # whether the objective reads domain labels
    fine_tunes: ClassVar[bool] = True  # if not, it takes only the weights from a config's shared settings
    default_backbone: ClassVar[str | None] = None  # in place of a config's, for a method that needs its own
    stands_alone: ClassVar[bool] = True  # if not, its model only serves a later stage
    trains_base: ClassVar[bool] = False  # whether it trains its `base` itself, as SWAD does

    def __init_subclass__(cls) -> None:
        cls.title = vars(cls).get("title", cls.__name__)
        dataclass(frozen=True, kw_only=True)(cls)

    def __new__(cls, **given: Any) -> typing.Self:
        refuse_unknown(f"{cls.name} setting", given, setting_types(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, kind in setting_types(type(self)).items():
            value = getattr(self, name)
            if not isinstance(value, jax.core.Tracer):  # as a rate or a weight is, inside a compiled step
                object.__setattr__(self, name, settings.check(f"{self.name}'s {name}", value, kind))
        if self.milestones and (length := known_length(self)):
            for name in self.milestones:
                object.__setattr__(self, name, in_steps(getattr(self, name), length))

    def check(self, task: Task) -> None:
        """Refuses settings that cannot work on this data. It runs before any stage is trained."""
        if self.needs_domains:
            self.require(
                len(task.sources) >= 2,
                f"needs at least two labelled source domains, and has only {task.sources[0]!r}. "
                "Add a source, or choose a method that needs no domain labels",
            )

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise ConfigError(f"{self.name} {otherwise}.")

    def parents(self, task: Task) -> Mapping[str, Algorithm | Pretrained | Model]:
        """What must be ready first. A post-hoc method calls the model that it follows `"base"`."""
        return {}

    def spec(self, task: Task) -> Spec:
        """The spec of the model that it will make."""
        raise NotImplementedError

    def plan(self, task: Task) -> Plan | None:
        """None for a `Solver`, which takes no steps."""
        raise NotImplementedError

    def learner(self, task: Task) -> Learner:
        raise NotImplementedError


_hints: Callable[..., dict[str, Any]] = functools.cache(typing.get_type_hints)


def setting_types(cls: type[Algorithm]) -> dict[str, Any]:
    hints = _hints(cls, include_extras=True)
    return {setting.name: hints[setting.name] for setting in dataclasses.fields(cls)}


def nested(algorithm: Algorithm) -> Iterator[Algorithm]:
    """The algorithm, and every other among its settings."""
    yield algorithm
    for setting in dataclasses.fields(algorithm):
        if isinstance(inner := getattr(algorithm, setting.name), Algorithm):
            yield from nested(inner)


def spec_of(base: Algorithm | Model, task: Task) -> Spec:
    spec = base.spec if isinstance(base, Model) else base.spec(task)
    return dataclasses.replace(spec, resize=resizing.whole(spec.resize))
