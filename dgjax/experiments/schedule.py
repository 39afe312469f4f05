"""What is left of a sweep, stage by stage, and the loop by which any number of commands share it.

Commands never talk to each other. A stage's lock says who has it, and the work folder says how it ended.
"""

import contextlib
import functools
import random
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from etils import epath

from dgjax.errors import DgjaxError
from dgjax.experiments import adapted, halving, records, tensorboard
from dgjax.experiments.progress import View
from dgjax.experiments.run import score_stage
from dgjax.experiments.sweep import Job, first_jobs
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log
from dgjax.training.folder import locks
from dgjax.training.keys.graph import Stage
from dgjax.training.loop import Options
from dgjax.training.stages import finish


@dataclass(eq=False)
class Work:
    """One stage to train, with the scoring of the runs that end in it."""

    stage: Stage
    jobs: list[Job]  # every unfinished run that needs the stage, as its last or as a parent
    title: str
    tensorboard_run: str


@dataclass
class Outcome:
    """How some work ended, for each run by the name of its result."""

    scored: dict[str, float | None] = field(default_factory=dict)  # with its source validation accuracy
    failed: dict[str, str] = field(default_factory=dict)  # with the reason


class Schedule:
    """The stages that are left, in the order of their runs."""

    def __init__(self, jobs: Sequence[Job], workdir: epath.Path, live: bool) -> None:
        self.pending: dict[str, Work] = {}
        self.failed: dict[Job, str] = {}
        is_finished = functools.cache(lambda stage: bool(devices.on_any_host(stage.finished)))

        def needed(stage: Stage) -> Iterator[Stage]:
            """A finished stage has no need of its parents."""
            if not is_finished(stage):
                for parent in stage.parents.values():
                    if isinstance(parent, Stage) and not is_finished(parent):
                        yield from needed(parent)
            yield stage

        left = [job for job in jobs if not devices.on_any_host(job.finished(workdir))]
        named_by = first_jobs(jobs)
        for job in left:
            for key in dict.fromkeys(stage.key for stage in needed(job.stage)):
                if key not in self.pending:
                    self.pending[key] = _work(*named_by[key])
                self.pending[key].jobs.append(job)
            if devices.is_leader():  # so any failure that is found from now on is of this attempt
                records.failure_path(workdir, job.result).unlink(missing_ok=True)
        self.view = View(len(jobs), len(jobs) - len(left), len(self.pending), live)

    def ready(self) -> Iterator[Work]:
        """The stages that wait for no parent."""
        for work in self.pending.values():
            if not any(stage.key in self.pending for stage in work.stage.walk() if stage is not work.stage):
                yield work

    def settle(self, work: Work, outcome: Outcome) -> None:
        """Takes a stage off the schedule, and with it the stages that only its failed runs needed."""
        self.pending.pop(work.stage.key, None)
        for job in work.jobs:
            if job.result in outcome.scored:
                self.view.scored(job, outcome.scored[job.result])
            elif job.result in outcome.failed and job not in self.failed:
                self.failed[job] = outcome.failed[job.result]
                self.view.failed(job, self.failed[job])
        if outcome.failed:
            self.pending = {
                key: other
                for key, other in self.pending.items()
                if any(job not in self.failed for job in other.jobs)
            }
        self.view.stages_left(len(self.pending))


def _work(stage: Stage, first: Job) -> Work:
    title = str(first) if stage.key == first.stage.key else f"{stage.algorithm.name} for {first}"
    return Work(stage, [], title, tensorboard.run_name(stage, first))


def execute(schedule: Schedule, workdir: epath.Path, options: Options) -> None:
    """Claims the next ready stage, again and again. It stays to the end, to take over from one that dies."""
    while schedule.pending:
        for work in schedule.ready():
            with locks.claiming(work.stage.folder) as claimed:
                if not claimed:
                    continue
                with schedule.view.training_here(work.title):
                    outcome = attempt(work, workdir, options)
            schedule.settle(work, outcome)
            break
        else:
            schedule.view.waiting("Waiting for other commands, which have every stage that is ready.")
            time.sleep(random.uniform(0.5, 2))


def attempt(work: Work, workdir: epath.Path, options: Options) -> Outcome:
    """Does whatever nobody else has done of some work. The caller has claimed its stage."""
    outcome = Outcome()
    for job in work.jobs:
        reason = records.failure_of(workdir, job.result)
        if devices.on_any_host(reason is not None):
            outcome.failed[job.result] = reason or "Another command could not finish it."
    jobs = [job for job in work.jobs if job.result not in outcome.failed]
    if not jobs:
        return outcome
    own = [job for job in jobs if job.stage.key == work.stage.key]
    with tensorboard.mirrored(work.stage, work.tensorboard_run, workdir):
        pauses = any(job.until for job in own)
        if not pauses and not devices.on_any_host(work.stage.finished):
            with _recording_failure(jobs, workdir, outcome):
                finish(work.stage, jobs[0].data, options)
        for job in own:
            if job.result not in outcome.failed:
                with _recording_failure([job], workdir, outcome):
                    outcome.scored[job.result] = _score(job, workdir, options)
    return outcome


def _score(job: Job, workdir: epath.Path, options: Options) -> float | None:
    if devices.on_any_host(job.finished(workdir)):  # by another command
        return None
    if job.until:
        return halving.train_and_score(job, workdir, options)
    result = score_stage(job.stage, job.data, workdir / job.kind, options)
    if job.shots is not None:
        adapted.score(job.stage, job.data, job.shots, workdir / job.kind, result)
    return result["validation_accuracy"]


@contextlib.contextmanager
def _recording_failure(jobs: Sequence[Job], workdir: epath.Path, outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except DgjaxError as error:
        outcome.failed |= record_failure(jobs, str(error), workdir)
    except Exception as error:  # running out of memory, say, must not stop the other runs either
        log.warning("%s", traceback.format_exc().rstrip())
        outcome.failed |= record_failure(jobs, f"{type(error).__name__}: {error}", workdir)


def record_failure(jobs: Sequence[Job], reason: str, workdir: epath.Path) -> dict[str, str]:
    """For reports, and so that other commands of this sweep do not train the stage again."""
    if devices.is_leader():
        for job in jobs:
            settings = f"With {job.candidate.label}: " if job.candidate.label else ""
            fields = {"error": settings + reason.partition("\n")[0]}
            path = records.failure_path(workdir, job.result)
            storage.write_record(path, "failure", records.FAILURE_VERSION, fields)
    return {job.result: reason for job in jobs}
