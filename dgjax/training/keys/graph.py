"""A run as a graph of stages, each named by a hash of all that decides its weights."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from dgjax.algorithms.core.interface import Algorithm, Captions, Pretrained, Task, nested, setting_types
from dgjax.algorithms.core.solver import Solver, workload_of
from dgjax.algorithms.later_settings import is_later_default
from dgjax.data import Data, Sources
from dgjax.errors import ConfigError
from dgjax.model import Model, Spec, user_code
from dgjax.model.saving import fingerprint
from dgjax.nets.backbones import REGISTERED
from dgjax.runtime import storage
from dgjax.runtime.settings import WeightsSource
from dgjax.training.demo_weights import DEMO_WEIGHTS, demo_pretraining
from dgjax.training.folder import integrity
from dgjax.training.keys import given
from dgjax.training.step.steps import check_divisible
from dgjax.weights import registered, weights_identity

REVISION = 1  # of the maths that all stages share: decoding, sampling, augmentation and the networks
TEXT_REVISION = 2  # of how texts become tokens
STAGE_VERSION = 1


@dataclass(frozen=True, eq=False)
class Stage:
    algorithm: Algorithm
    parents: Mapping[str, "Stage | Pretrained | Model"]
    key: str
    folder: epath.Path

    @property
    def finished(self) -> bool:
        return self.checksum() is not None

    def checksum(self, *, thorough: bool = False) -> str | None:
        """That of its model, if training has ended and the model is whole."""
        if not storage.exists(marker := self.folder / "done.json"):
            return None
        storage.sound_record(marker, "stage", STAGE_VERSION)  # refuses a later format; being there is enough
        return integrity.model_checksum(self.folder / "model", thorough=thorough)

    def walk(self) -> Iterator["Stage"]:
        """Every stage that this one rests on, parents first and each once, and then itself."""
        above = (
            stage for parent in self.parents.values() if isinstance(parent, Stage) for stage in parent.walk()
        )
        yield from {stage.key: stage for stage in above}.values()
        yield self


def task_of(sources: Sources) -> Task:
    sizes = tuple(len(images) for images in sources.train)
    return Task(
        sources.classes, sources.names, sizes, sources.image_size, sources.resize, sources.pixel_range
    )


def _possible_specs(algorithm: Algorithm, task: Task) -> Sequence[Spec]:
    workload = workload_of(algorithm, task)
    own = [*workload.encoders] or [algorithm.spec(task)]
    return [*own, *(run.spec(part) for run, part in workload.runs)]


def cached_blocks(algorithm: Algorithm, task: Task, model: Model) -> Mapping[str, int]:
    """The blocks of a finished model whose outputs its stage has cached. With no steps, that is all."""
    plan = algorithm.plan(task)
    return plan.cached if plan else model.spec.depths


def backbone_of(algorithm: Algorithm, task: Task) -> str:
    """As reports name it: for a method that chooses, all that it chooses among."""
    specs = _possible_specs(algorithm, task)
    return " or ".join(dict.fromkeys(spec.backbone for spec in specs))


def stage_of(algorithm: Algorithm, data: Data, workdir: storage.PathLike) -> Stage:
    """Checks the algorithm and all its parents against the data, and names their stages."""
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"Expected an algorithm with its settings, such as ERM(), not {algorithm!r}.")
    sources, task = data.sources, task_of(data.sources)
    algorithm = given.aligned(algorithm, sources)
    deployed = not data.targets and sources.protocol != "official"  # whose validation part may be a test part
    if deployed and isinstance(algorithm, Solver):
        algorithm = algorithm.for_deployment()
    base = getattr(algorithm, "base", None)
    if isinstance(base, Algorithm) and len(_possible_specs(base, task)) > 1:
        raise ConfigError(
            f"{base.name} chooses its network as it trains, so it cannot be named as a base. Train it first, "
            "and give its model's folder as algorithm.base."
        )
    algorithm.check(task)
    parents: dict[str, Any] = dict(algorithm.parents(task))
    for role, parent in parents.items():
        if isinstance(parent, Algorithm):
            parents[role] = stage_of(parent, data, workdir)
        elif isinstance(parent, Model):
            given.check(f"{algorithm.name}'s {role!r} model", parent, sources)
        elif parent.source == REGISTERED:
            registered.check(parent.backbone, task.image_size)
    if task.pixel_range and algorithm.spec(task).pixel_range != task.pixel_range:
        raise ConfigError(
            f"{algorithm.name} drops data.pixel_range. Build its Spec from task.spec(backbone)."
        )
    for run, part in ((algorithm, task), *workload_of(algorithm, task).runs):
        if plan := run.plan(part):
            check_divisible(run.name, plan)
    lineage = {role: _identity(parent) for role, parent in parents.items()}
    seen = [sources.fingerprint, sources.image_size, sources.resize, data.seed]
    specs = _possible_specs(algorithm, task)
    networks = [
        code for spec in specs for name in spec.towers.values() if (code := user_code.of_backbone(name))
    ]
    key = storage.digest([REVISION, describe(algorithm, for_key=True), lineage, seen, *networks])
    return Stage(algorithm, parents, key, storage.resolve(workdir) / "stages" / f"{algorithm.name}-{key}")


def describe(value: Any, *, for_key: bool = False, by_content: bool = False) -> Any:
    """Settings as JSON. For a key, it adds each algorithm's revision and code, and leaves out every path.

    `by_content` puts a hash in the place of each path.
    A setting that is None is left out. Where hashes depend on it, so is a later one at its default.
    """
    inner = functools.partial(describe, for_key=for_key, by_content=by_content)
    if isinstance(value, Algorithm):
        kinds = setting_types(type(value))
        names = [name for name, kind in kinds.items() if not (for_key and kind == WeightsSource)]
        values = {name: getattr(value, name) for name in names if getattr(value, name) is not None}
        if for_key or by_content:
            cls = type(value)
            values = {name: each for name, each in values.items() if not is_later_default(cls, name, each)}
        if by_content:
            values |= {name: _content(each) for name, each in values.items() if kinds[name] == WeightsSource}
        settings = {name: inner(each) for name, each in values.items()}
        return {"name": value.name, **(_version(value) if for_key else {}), **settings}
    if isinstance(value, Model):
        return _identity(value) if for_key or by_content else value.path or _identity(value)
    return [inner(item) for item in value] if isinstance(value, tuple) else value


def _version(algorithm: Algorithm) -> dict[str, Any]:
    code = user_code.of_algorithm(algorithm)
    return {"revision": algorithm.revision} | ({"its code": code} if code else {})


def _content(source: str) -> str:
    is_file = source not in ("default", "none") and os.path.isfile(os.path.expanduser(source))
    return weights_identity(source) if is_file else source


def contents(stage: Stage, task: Task) -> dict[str, Any]:
    """What reports compare runs by: settings with a hash for each path, and hashes of a user's code."""
    algorithm, spec = stage.algorithm, stage.algorithm.spec(task)
    code = [user_code.of_algorithm(inner) for each in stage.walk() for inner in nested(each.algorithm)]
    code += [user_code.of_backbone(name) for name in spec.towers.values() if name != spec.backbone]
    found = {
        "settings": describe(algorithm, by_content=True),
        "code": any(code) and storage.digest(sorted(set(filter(None, code)))),
        "backbone": user_code.of_backbone(spec.backbone),
    }
    return {name: value for name, value in found.items() if value}


def _identity(parent: "Stage | Pretrained | Model") -> str:
    if isinstance(parent, Stage):
        return parent.key
    if isinstance(parent, Captions):
        return f"{parent.backbone} {weights_identity(parent.source)} text {TEXT_REVISION}"
    if isinstance(parent, Pretrained) and parent.source == DEMO_WEIGHTS:
        return stage_of(*demo_pretraining(parent.backbone), "").key
    if isinstance(parent, Pretrained) and parent.source == REGISTERED:
        return f"{parent.backbone} {fingerprint(registered.weights(parent.backbone))}"
    if isinstance(parent, Pretrained):
        return f"{parent.backbone} {weights_identity(parent.source)}"
    return storage.digest([parent.spec.as_dict(), fingerprint(parent)])
