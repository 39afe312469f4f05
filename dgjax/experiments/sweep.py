"""The plan of a sweep: every run, checked against its data before the first one starts."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from dgjax.algorithms.core.interface import Task
from dgjax.config import Config
from dgjax.data import Data
from dgjax.errors import ConfigError
from dgjax.experiments import adapted, records
from dgjax.experiments.candidates import Candidate, Chain, Space
from dgjax.experiments.records import FOLDS, RESULTS
from dgjax.experiments.run import about, bases, is_scored, result_name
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
    target: str  # as the sweep names it. A fold is scored on one of the sources instead.
    search: str | None = None  # names the random search that drew it
    shots: int | None = None  # if the model adapts to the target first: its labelled images of each class

    @property
    def result(self) -> str:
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
        if self.shots is not None:
            return adapted.is_scored(self.stage, self.data, self.shots, workdir / self.kind)
        return is_scored(self.stage, self.data, workdir / self.kind)

    def __str__(self) -> str:
        where = " and ".join(images.name for images in self.data.targets)
        fold = f" (a fold trained on {', '.join(self.data.sources.names)})" if self.kind == FOLDS else ""
        label = self.candidate.label and f", {self.candidate.label}"
        return f"{self.method} on {where}{fold}, seed {self.data.seed}{label}"

    def order(self) -> "Order":
        held_out = self.data.targets[0].name if self.kind == FOLDS else None
        return Order(self.result, self.candidate, self.target, held_out, self.shots)


@dataclass(frozen=True)
class Order:
    """A job as plain values, from which another process plans it again."""

    result: str
    candidate: Candidate
    target: str
    held_out: str | None  # in a fold
    shots: int | None

    def job(self, load: Loader, workdir: epath.Path) -> Job:
        config = self.candidate.config()
        data = load(config, target=self.target)
        stage = stage_of(config.algorithm(), data, workdir)
        job = Job(stage, data, RESULTS, self.candidate, self.target, shots=self.shots)
        return job if self.held_out is None else _fold(job, self.held_out, config, load, workdir)


def plan(
    space: Space, targets: Sequence[str], seeds: Sequence[int], rule: str, workdir: epath.Path
) -> list[Job]:
    """Every run, checked against its data. Seeds come one by one, so half a sweep fills a whole table.

    With no `targets`, each domain is one in turn.
    """
    load = loader()
    jobs: dict[str, Job] = {}
    targets = targets or _domains(space, seeds[0], load)
    for seed in seeds:
        tried = [list(_tried(space, chain, seed)) for chain in space.methods]
        for target, candidates in itertools.product(targets, tried):
            for candidate, config, search in candidates:
                if SOURCES in space.grid and target in load(config, target=None).sources.names:
                    continue
                data = load(config, target=target)
                stage = stage_of(config.algorithm(), data, workdir)
                job = Job(stage, data, RESULTS, candidate, target, search)
                jobs.setdefault(job.result, job)
                rivals = sum(other.data_options == config.data_options for _, other, _ in candidates)
                if rule == "leave-one-out" and rivals > 1:
                    for fold in _folds(job, config, load, workdir):
                        jobs.setdefault(fold.result, fold)
    if not jobs:
        raise ConfigError(f"Every value of {SOURCES} holds every target. Leave a domain to score on.")
    return list(jobs.values())


def with_adaptation(jobs: Sequence[Job], shots: Sequence[int]) -> list[Job]:
    """Each run, and then the same after adapting. A model that takes a context has its own way."""
    return [
        dataclasses.replace(job, shots=each)
        for job in jobs
        for each in [None, *(shots if job.kind == RESULTS and not _takes_context(job) else ())]
    ]


def _takes_context(job: Job) -> bool:
    return job.stage.algorithm.spec(task_of(job.data.sources)).head.adapts


def from_each_domain(space: Space, seed: int) -> Space:
    """The same sweep, with each domain in turn as the only source."""
    if SOURCES in {**space.grid, **space.overrides}:
        raise ConfigError(f"--single-source chooses the sources itself. Leave {SOURCES} out.")
    names = _domains(dataclasses.replace(space, overrides=space.overrides | {SOURCES: ""}), seed, loader())
    return dataclasses.replace(space, grid={**space.grid, SOURCES: names})


def loader() -> Loader:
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
            f"A sweep holds out each domain in turn, and {data.name} has none to spare beside "
            f"{', '.join(data.sources.names)}. Arrange the images as <domain>/<class>/<image> with a domain "
            "that is no source, or give --targets=test for data that has a test part."
        )
    return [name for name in data.domains if name not in fixed]


def _tried(space: Space, chain: Chain, seed: int) -> Iterator[tuple[Candidate, Config, str | None]]:
    """A method's distinct candidates: a grid over a setting that it lacks leaves it with one."""
    seen: list[Candidate] = []
    for point, trial in itertools.product(space.points(), range(space.trials)):
        candidate = space.candidate(chain, point, trial, seed)
        if candidate not in seen:
            seen.append(candidate)
            config = candidate.config()
            if trial == 0:
                start = records.search_name(describe(config.algorithm(), by_content=True))
            yield candidate, config, start if trial else None


def _folds(job: Job, config: Config, load: Loader, workdir: epath.Path) -> Iterator[Job]:
    """The same settings with each source held out in turn. The true target is not among their data."""
    sources = job.data.sources.names
    try:
        if len(sources) < 2:
            raise ConfigError("Nothing would be left to train on.")
        for held_out in sources:
            yield _fold(job, held_out, config, load, workdir)
    except ConfigError as error:
        raise ConfigError(
            f"Cannot leave one of {', '.join(sources)} out for {job}. {error} Or use --selection=source."
        ) from error


def _fold(job: Job, held_out: str, config: Config, load: Loader, workdir: epath.Path) -> Job:
    sources = job.data.sources
    data = load(config, target=[held_out], sources=[name for name in sources.names if name != held_out])
    if data.record.get("test_images"):  # a source's own test part must not choose settings
        index = sources.names.index(held_out)
        usable = np.concatenate([sources.train[index].digests, sources.validation[index].digests])
        data = dataclasses.replace(
            data,
            targets=tuple(each.take(np.isin(each.digests, usable)) for each in data.targets),
            target_holdouts=tuple(each.take(np.isin(each.digests, usable)) for each in data.target_holdouts),
        )
    return Job(stage_of(job.stage.algorithm, data, workdir), data, FOLDS, job.candidate, job.target)


def first_jobs(jobs: Sequence[Job]) -> dict[str, tuple[Stage, Job]]:
    """Each stage, by its key, with the first run that ends in it, or else the first that needs it."""
    found: dict[str, tuple[Stage, Job]] = {}
    for job in jobs:
        for stage in job.stage.walk():
            found.setdefault(stage.key, (stage, job))
    return found | {job.stage.key: (job.stage, job) for job in reversed(jobs)}


def stages_of(jobs: Sequence[Job]) -> list[tuple[Stage, Task]]:
    return [(stage, task_of(job.data.sources)) for stage, job in first_jobs(jobs).values()]


def record(jobs: Sequence[Job], workdir: epath.Path, typed_workdir: str) -> epath.Path:
    """Keeps the plan, so that a report can say which runs are missing. Returns its file."""
    runs = [_entry(job, typed_workdir) for job in jobs if job.kind == RESULTS]
    path = workdir / records.SWEEPS / f"{storage.digest([run['result'] for run in runs])}.json"
    if devices.is_leader():
        storage.write_record(path, "sweep", records.SWEEP_VERSION, {"runs": runs})
    return path


def _entry(job: Job, workdir: str) -> dict[str, Any]:
    targets = [images.name for images in job.data.targets]
    entry = about(job.stage, job.data) | {
        "result": job.result,
        "search": job.search,
        "trial": job.candidate.trial,
        "targets": targets,
        "command": job.candidate.command(",".join(targets), workdir),
    }
    return entry if job.shots is None else adapted.wrapped(entry, job.shots)


def result_names(jobs: Sequence[Job]) -> list[str]:
    """The results that the jobs leave, those of post-hoc methods' bases included."""
    below = (f"{RESULTS}/{result_name(stage, job.data)}" for job in jobs for stage in bases(job.stage))
    return list(dict.fromkeys([*(job.result for job in jobs), *below]))
