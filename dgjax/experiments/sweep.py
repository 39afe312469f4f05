"""A sweep: its runs are planned, dealt out to workers, and then trained one after another."""

import dataclasses
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from dgjax.algorithms.core.interface import Task
from dgjax.config import Config
from dgjax.data import Data
from dgjax.errors import ConfigError, DgjaxError, TrainingError
from dgjax.experiments import adapted, results
from dgjax.experiments.candidates import Candidate, Chain, Space
from dgjax.experiments.results import FOLDS, RESULTS
from dgjax.experiments.run import bases, is_scored, result_name, score_stage
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log
from dgjax.training import forecast
from dgjax.training.graph import Stage, backbone_of, contents, describe, stage_of, task_of
from dgjax.training.loop import Options

Loader = Callable[..., Data]
SOURCES = "data.sources"


@dataclass(frozen=True, eq=False)
class Job:
    """One stage, to be trained and scored on one target."""

    stage: Stage
    data: Data
    kind: str  # the folder of its result
    candidate: Candidate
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
        return results.method_name(settings if self.shots is None else adapted.on(settings, self.shots))

    def finished(self, workdir: epath.Path) -> bool:
        if self.shots is not None:
            return adapted.is_scored(self.stage, self.data, self.shots, workdir / self.kind)
        return is_scored(self.stage, self.data, workdir / self.kind)

    def __str__(self) -> str:
        where = " and ".join(images.name for images in self.data.targets)
        fold = f" (a fold trained on {', '.join(self.data.sources.names)})" if self.kind == FOLDS else ""
        label = self.candidate.label and f", {self.candidate.label}"
        return f"{self.method} on {where}{fold}, seed {self.data.seed}{label}"


def plan(
    space: Space, targets: Sequence[str], seeds: Sequence[int], rule: str, workdir: epath.Path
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
                rivals = sum(other.data_options == config.data_options for _, other, _ in candidates)
                choosing = rule == "leave-one-out" and rivals > 1
                for each in [job, *(_folds(job, config, load, workdir) if choosing else ())]:
                    jobs.setdefault(each.result, each)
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
    names = _domains(dataclasses.replace(space, overrides=space.overrides | {SOURCES: ""}), seed, _loader())
    return dataclasses.replace(space, grid={**space.grid, SOURCES: names})


def _loader() -> Loader:
    loaded: dict[str, Data] = {}

    def load(config: Config, **changes: Any) -> Data:
        options = {**config.data_options, **changes}
        if (key := repr((config.seed, sorted(options.items())))) not in loaded:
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
        if (candidate := space.candidate(chain, point, trial, seed)) not in seen:
            seen.append(candidate)
            config = candidate.config()
            if trial == 0:
                start = results.search_name(describe(config.algorithm(), by_content=True))
            yield candidate, config, start if trial else None


def _folds(job: Job, config: Config, load: Loader, workdir: epath.Path) -> Iterator[Job]:
    """The same settings with each source held out in turn. The true target is not among their data."""
    sources = job.data.sources.names
    try:
        if len(sources) < 2:
            raise ConfigError("Nothing would be left to train on.")
        for held_out in sources:
            data = load(config, target=[held_out], sources=[name for name in sources if name != held_out])
            yield Job(stage_of(job.stage.algorithm, data, workdir), data, FOLDS, job.candidate)
    except ConfigError as error:
        raise ConfigError(
            f"Cannot leave one of {', '.join(sources)} out for {job}. {error} Or use --selection=source."
        ) from error


def share(jobs: Sequence[Job], worker: int, workers: int) -> list[Job]:
    """One worker's jobs. The deal reads no clock and no folder, so all workers make the same one.

    Jobs with a stage in common stay together, unless a worker would be left idle. If they are parted,
    one worker trains that stage under its lock while the others wait.
    """
    families = _families(jobs)
    while len(families) < workers and len(largest := max(families, key=len)) > 1:
        families.remove(largest)
        families += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    loads, own = [0] * workers, set()
    for family in sorted(families, key=_work, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += _work(family)
        own |= set(family) if lightest == worker else set()
    return [job for job in jobs if job in own]


def _families(jobs: Sequence[Job]) -> list[list[Job]]:
    families: list[tuple[set[str], list[Job]]] = []
    for job in jobs:
        keys = {stage.key for stage in job.stage.walk()}
        related = [family for family in families if family[0] & keys]
        families = [family for family in families if not family[0] & keys]
        members = [each for _, family in related for each in family]
        families.append((keys.union(*(others for others, _ in related)), [*members, job]))
    return [members for _, members in families]


def stages_of(jobs: Sequence[Job]) -> list[tuple[Stage, Task]]:
    every = {stage.key: (stage, task_of(job.data.sources)) for job in jobs for stage in job.stage.walk()}
    return list(every.values())


def _work(jobs: Sequence[Job]) -> int:
    return sum(1 + forecast.pixels_seen(stage.algorithm.plan(task), task) for stage, task in stages_of(jobs))


def record(jobs: Sequence[Job], workdir: epath.Path, typed_workdir: str) -> None:
    """Keeps the plan, so that a report can say which runs are missing."""
    if devices.is_leader():
        runs = [_entry(job, typed_workdir) for job in jobs if job.kind == RESULTS]
        path = workdir / results.SWEEPS / f"{storage.digest([run['result'] for run in runs])}.json"
        storage.write_record(path, "sweep", results.SWEEP_VERSION, {"runs": runs})


def _entry(job: Job, workdir: str) -> dict[str, Any]:
    """The fields of a result that are known beforehand."""
    data, sources, targets = job.data, job.data.sources, [images.name for images in job.data.targets]
    entry = {
        "result": job.result,
        "stage": job.stage.folder.name,
        "settings": describe(job.stage.algorithm),
        "contents": contents(job.stage, task_of(sources)),
        "search": job.search,
        "seed": data.seed,
        "dataset": data.name,
        "data": data.record,
        "sources": sources.names,
        "targets": targets,
        **{name: getattr(sources, name) for name in ("protocol", "image_size", "resize")},
        "backbone": backbone_of(job.stage.algorithm, task_of(sources)),
        "command": job.candidate.command(",".join(targets), workdir),
    }
    return entry if job.shots is None else adapted.wrapped(entry, job.shots)


def result_names(jobs: Sequence[Job]) -> list[str]:
    """The results that the jobs leave, those of post-hoc methods' bases included."""
    below = (f"{RESULTS}/{result_name(stage, job.data)}" for job in jobs for stage in bases(job.stage))
    return list(dict.fromkeys([*(job.result for job in jobs), *below]))


def execute(jobs: Sequence[Job], workdir: epath.Path, options: Options) -> dict[Job, str]:
    """Runs the jobs that are not finished. Returns why each failed one did."""
    failed: dict[Job, str] = {}
    diverged: dict[str, str] = {}
    for number, job in enumerate(jobs, 1):
        if devices.on_any_host(job.finished(workdir)):
            continue
        log.info("Run %d of %d: %s", number, len(jobs), job)
        try:
            _attempt(job, workdir, options, diverged)
        except Exception as error:  # running out of memory, say, must not stop the other runs either
            if not isinstance(error, DgjaxError):
                log.info("%s", traceback.format_exc())
            failed[job] = str(error) if isinstance(error, DgjaxError) else f"{type(error).__name__}: {error}"
            log.warning("%s failed: %s", job, failed[job])
        _note_failure(job, failed.get(job), workdir)
    return failed


def _attempt(job: Job, workdir: epath.Path, options: Options, diverged: dict[str, str]) -> None:
    """A parent that diverged for one job would do so again for the next, so it is not trained twice."""
    for stage in job.stage.walk():
        if stage.key in diverged:
            raise TrainingError(diverged[stage.key])
    try:
        result = score_stage(job.stage, job.data, workdir / job.kind, options)
    except TrainingError as error:
        diverged[next((s for s in job.stage.walk() if not s.finished), job.stage).key] = str(error)
        raise
    if job.shots is not None:
        adapted.score(job.stage, job.data, job.shots, workdir / job.kind, result)


def _note_failure(job: Job, error: str | None, workdir: epath.Path) -> None:
    path, label = results.failure_path(workdir, job.result), job.candidate.label
    if devices.is_leader() and error:
        reason = (f"With {label}: " if label else "") + error.splitlines()[0]
        storage.write_record(path, "failure", results.FAILURE_VERSION, {"error": reason})
    elif devices.is_leader():
        path.unlink(missing_ok=True)
