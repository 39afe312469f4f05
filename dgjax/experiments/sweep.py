"""The plan of a sweep: every run, checked against its data before the first one starts."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from dgjax.config import Config
from dgjax.data import Data
from dgjax.errors import ConfigError
from dgjax.experiments import adapted, records
from dgjax.experiments.candidates import Candidate, Chain, Space
from dgjax.experiments.records import FOLDS, RESULTS
from dgjax.experiments.run import about, is_scored, result_name
from dgjax.runtime import devices, storage
from dgjax.training.keys.graph import Stage, describe, stage_of, task_of

Loader = Callable[..., Data]
SOURCES = "data.sources"


@dataclass(frozen=True, eq=False)
class Job:
    """One stage, to be trained and scored on one target."""

    stage: Stage
    data: Data
    kind: str  # the folder of its result
    candidate: Candidate
    search: str  # names the settings that its random search starts from
    shots: int | None = None  # if the model adapts to the target first: its labelled images of each class
    until: int | None = None  # in a round of halving: the step at which it is scored, on the sources alone

    @functools.cached_property
    def result(self) -> str:
        if self.until is not None:
            return f"{records.HALVING}/{self.stage.folder.name}-{self.until}.json"
        if self.shots is not None:
            return f"{self.kind}/{adapted.result_name(self.stage, self.data, self.shots)}"
        return f"{self.kind}/{result_name(self.stage, self.data)}"

    @property
    def method(self) -> str:
        settings = describe(self.stage.algorithm)
        if self.shots is not None:
            settings = {"name": adapted.name(self.shots), "base": settings}
        return records.method_name(settings)

    def finished(self, workdir: epath.Path) -> bool:
        if self.until is not None:
            return storage.exists(workdir / self.result) or self.stage.finished
        if self.shots is not None:
            return adapted.is_scored(self.stage, self.data, self.shots, workdir / self.kind)
        return is_scored(self.stage, self.data, workdir / self.kind)

    def __str__(self) -> str:
        where = " and ".join(images.name for images in self.data.targets)
        fold = f" (a fold trained on {', '.join(self.data.sources.names)})" if self.kind == FOLDS else ""
        details = [f"seed {self.data.seed}", self.candidate.label, self.until and f"to step {self.until}"]
        return f"{self.method} on {where}{fold}, {', '.join(map(str, filter(None, details)))}"


def plan(
    space: Space, targets: Sequence[str], seeds: Sequence[int], rule: str, shots: Sequence[int], workdir: str
) -> list[Job]:
    """Every run, checked against its data. Seeds come one by one, so half a sweep fills a whole table.

    With no `targets`, each domain is one in turn.
    """
    load = _loader()
    jobs: dict[str, Job] = {}
    targets = targets or _domains(space, seeds[0], load)
    for seed in seeds:
        tried = [list(_tried(space, chain, seed)) for chain in space.methods]
        for target, candidates in itertools.product(targets, tried):
            for candidate, config, search in candidates:
                if SOURCES in space.grid and target in load(config, target=None).sources.names:
                    continue
                data = load(config, target=target)
                job = Job(stage_of(config.algorithm(), data, workdir), data, RESULTS, candidate, search)
                needed = [job, *_adaptations(job, shots)]
                rivals = sum(other.data_options == config.data_options for _, other, _ in candidates)
                if rule == "leave-one-out" and rivals > 1:
                    needed += _folds(job, config, load, workdir)
                for each in needed:
                    jobs.setdefault(each.result, each)
    if not jobs:
        raise ConfigError(f"Every value of {SOURCES} holds every target. Leave a domain to score on.")
    return list(jobs.values())


def _adaptations(job: Job, shots: Sequence[int]) -> list[Job]:
    """A model that takes a context adapts in its own way."""
    takes_context = job.stage.algorithm.spec(task_of(job.data.sources)).head.adapts
    return [] if takes_context else [dataclasses.replace(job, shots=each) for each in shots]


def from_each_domain(space: Space, seed: int) -> Space:
    """The same sweep, with each domain in turn as the only source."""
    if SOURCES in {**space.grid, **space.overrides}:
        raise ConfigError(f"--single-source chooses the sources itself. Leave {SOURCES} out.")
    names = _domains(dataclasses.replace(space, overrides=space.overrides | {SOURCES: ""}), seed, _loader())
    return dataclasses.replace(space, grid={**space.grid, SOURCES: names})


def _loader() -> Loader:
    """Loads a config's data, with some options changed, and keeps it for the next run."""
    loaded: dict[str, Data] = {}

    def load(config: Config, **changes: Any) -> Data:
        options = {**config.data_options, **changes}
        key = repr((config.seed, sorted(options.items())))
        if key not in loaded:
            loaded[key] = dataclasses.replace(config, data_options=options).data()
        return loaded[key]

    return load


def _domains(space: Space, seed: int, load: Loader) -> list[str]:
    config = space.candidate(next(iter(space.methods)), space.points()[0], 0, seed).config()
    data = load(config, target=None)
    fixed = data.sources.names if config.data_options.get("sources") and SOURCES not in space.grid else ()
    if len(data.domains) < 2 or set(fixed) == set(data.domains):
        raise ConfigError(
            f"A sweep holds out each domain in turn, and {data.name} has none beside its sources, "
            f"{', '.join(data.sources.names)}. Arrange the images as <domain>/<class>/<image> with one more "
            "domain, or give --targets=test for data that has a test part."
        )
    return [name for name in data.domains if name not in fixed]


def _tried(space: Space, chain: Chain, seed: int) -> Iterator[tuple[Candidate, Config, str]]:
    """A method's distinct candidates: a grid over a setting that it lacks leaves it with one."""
    seen: list[Candidate] = []
    for point, trial in itertools.product(space.points(), range(space.trials)):
        candidate = space.candidate(chain, point, trial, seed)
        if candidate not in seen:
            seen.append(candidate)
            config = candidate.config()
            if trial == 0:
                search = records.search_name(describe(config.algorithm(), by_content=True))
            yield candidate, config, search


def _folds(job: Job, config: Config, load: Loader, workdir: str) -> Iterator[Job]:
    """The same settings with each source held out in turn. The true target is not among their data."""
    sources = job.data.sources
    try:
        if len(sources.names) < 2:
            raise ConfigError("Nothing would be left to train on.")
        for held_out, train, validation in zip(sources.names, sources.train, sources.validation, strict=True):
            data = load(
                config, target=[held_out], sources=[name for name in sources.names if name != held_out]
            )
            if data.record.get("test_images"):  # a source's own test part must not choose settings
                data = _scored_only_on(data, np.concatenate([train.digests, validation.digests]))
            yield Job(stage_of(job.stage.algorithm, data, workdir), data, FOLDS, job.candidate, job.search)
    except ConfigError as error:
        raise ConfigError(
            f"Cannot leave one of {', '.join(sources.names)} out for {job}. {error} "
            "Or use --selection=source."
        ) from error


def _scored_only_on(data: Data, digests: np.ndarray) -> Data:
    targets = tuple(each.take(np.isin(each.digests, digests)) for each in data.targets)
    holdouts = tuple(each.take(np.isin(each.digests, digests)) for each in data.target_holdouts)
    return dataclasses.replace(data, targets=targets, target_holdouts=holdouts)


def first_jobs(jobs: Sequence[Job]) -> dict[str, tuple[Stage, Job]]:
    """Each stage, by its key, with the first run that ends in it, or else the first that needs it."""
    found: dict[str, tuple[Stage, Job]] = {}
    for job in jobs:
        for stage in job.stage.walk():
            found.setdefault(stage.key, (stage, job))
    return found | {job.stage.key: (job.stage, job) for job in reversed(jobs)}


def record(jobs: Sequence[Job], typed_workdir: str, stopped: Mapping[str, str]) -> epath.Path:
    """Keeps the plan, so that a report can say which runs are missing or were stopped. Returns its file."""
    runs = []
    for job in (job for job in jobs if job.kind == RESULTS):
        targets = [images.name for images in job.data.targets]
        run = about(job.stage, job.data) | {"result": job.result, "targets": targets, "search": job.search}
        run |= {"trial": job.candidate.trial, "stopped": stopped.get(job.stage.key)}
        run["command"] = job.candidate.command(",".join(targets), typed_workdir)
        runs.append(run if job.shots is None else adapted.wrapped(run, job.shots))
    name = storage.digest([run["result"] for run in runs])
    path = storage.resolve(typed_workdir) / records.SWEEPS / f"{name}.json"
    if devices.is_leader():
        storage.write_record(path, "sweep", records.SWEEP_VERSION, {"runs": runs})
    return path
