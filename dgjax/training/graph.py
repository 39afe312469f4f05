"""A run as a graph of stages, each named by a hash of all that decides its weights."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from etils import epath

from dgjax import storage
from dgjax.algorithms.interface import Algorithm, Pretrained, Task, setting_types
from dgjax.console import log
from dgjax.data import Data, Sources
from dgjax.errors import ConfigError
from dgjax.model import Model
from dgjax.saving import fingerprint
from dgjax.settings import WeightsSource
from dgjax.training.steps import check_divisible
from dgjax.weights import weights_identity

REVISION = 1  # of the maths that all stages share: decoding, sampling, augmentation and the networks


@dataclass(frozen=True, eq=False)
class Stage:
    algorithm: Algorithm
    parents: Mapping[str, "Stage | Pretrained | Model"]
    key: str
    folder: epath.Path

    @property
    def finished(self) -> bool:
        return storage.exists(self.folder / "done.json")

    def walk(self) -> Iterator["Stage"]:
        """Every stage that this one rests on, parents first and each once, and then itself."""
        above = (
            stage for parent in self.parents.values() if isinstance(parent, Stage) for stage in parent.walk()
        )
        yield from {stage.key: stage for stage in above}.values()
        yield self


def task_of(sources: Sources) -> Task:
    sizes = tuple(len(images) for images in sources.train)
    return Task(sources.classes, sources.names, sizes, sources.image_size, sources.resize)


def stage_of(algorithm: Algorithm, data: Data, workdir: storage.PathLike) -> Stage:
    """Checks the algorithm and all its parents against the data, and names their stages."""
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"Expected an algorithm with its settings, such as ERM(), not {algorithm!r}.")
    sources, task = data.sources, task_of(data.sources)
    algorithm.check(task)
    parents: dict[str, Any] = dict(algorithm.parents(task))
    for role, parent in parents.items():
        if isinstance(parent, Algorithm):
            parents[role] = stage_of(parent, data, workdir)
        elif isinstance(parent, Model):
            _check_given(f"{algorithm.name}'s {role!r} model", parent, sources)
    check_divisible(algorithm.name, algorithm.plan(task))
    lineage = {role: _identity(parent) for role, parent in parents.items()}
    seen = [sources.fingerprint, sources.image_size, sources.resize, data.seed]
    key = storage.digest([REVISION, describe(algorithm, for_key=True), lineage, seen])
    return Stage(algorithm, parents, key, storage.resolve(workdir) / "stages" / f"{algorithm.name}-{key}")


def describe(value: Any, *, for_key: bool = False) -> Any:
    """Settings as JSON. For a key, it adds each algorithm's revision and leaves out every path.

    A setting that is None is left out, so an algorithm can gain an optional one and keep its stages.
    """
    if isinstance(value, Algorithm):
        kinds = setting_types(type(value))
        names = [name for name, kind in kinds.items() if not (for_key and kind == WeightsSource)]
        given = {name: getattr(value, name) for name in names if getattr(value, name) is not None}
        settings = {name: describe(each, for_key=for_key) for name, each in given.items()}
        return {"name": value.name, **({"revision": value.revision} if for_key else {}), **settings}
    if isinstance(value, Model):
        return _identity(value) if for_key else value.path or _identity(value)
    return [describe(item, for_key=for_key) for item in value] if isinstance(value, tuple) else value


def _identity(parent: "Stage | Pretrained | Model") -> str:
    if isinstance(parent, Stage):
        return parent.key
    if isinstance(parent, Pretrained):
        return f"{parent.backbone} {weights_identity(parent.source)}"
    return storage.digest([dataclasses.asdict(parent.spec), fingerprint(parent)])


def _check_given(what: str, model: Model, sources: Sources) -> None:
    """A model that has seen other domains may have seen the target."""
    for field, here in dict(
        sources=sources.names, classes=sources.classes, image_size=sources.image_size, resize=sources.resize
    ).items():
        if (there := getattr(model.spec, field)) != here:
            raise ConfigError(
                f"{what} was trained with {field} {there}, but this run has {here}. They must match."
            )
    if model.card.get("split") != sources.fingerprint:
        log.warning("%s was trained on another split, so it may have seen these validation images.", what)
