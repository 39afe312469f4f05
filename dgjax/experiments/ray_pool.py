"""A sweep's schedule on Ray: one long-lived worker for each device, and one task for each stage.

Workers are actors, since only an actor keeps its device, and with it its compiled steps and its pixels.
Nothing large passes through Ray: each worker plans the sweep itself, and all else is in the work folder.
"""

import contextlib
import dataclasses
import itertools
import logging.handlers
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import ray
from etils import epath
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dgjax.errors import ConfigError, DataError, DgjaxError, StorageError
from dgjax.experiments.schedule import Outcome, Schedule, Work, attempt, record_failure
from dgjax.experiments.sweep import Job
from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.training.folder import locks
from dgjax.training.loop import Options

TRIES = 3  # of a stage whose workers die
STARTS = 5  # that may fail in a row on a node, if no other worker is running
MEMORY_OF_A_CPU_WORKER = 2 * 2**30  # bytes
PAUSE = 5.0  # seconds before a held stage, or a device that did not start, is tried again


@dataclass(frozen=True)
class Setting:
    """What each worker needs to know of the command."""

    plan: Callable[[], list[Job]]  # sets a process up as the command line does, and plans the sweep
    directory: str  # from which relative paths start
    record: str  # the sweep's file, by which a worker knows that it sees the same work folder
    options: Options

    @property
    def workdir(self) -> epath.Path:
        return epath.Path(self.record).parent.parent


class Worker:
    """Runs in a process of its own, which sees one device."""

    def start(self, setting: Setting, device: str) -> None:
        if device == "CPU":  # Ray hides no accelerator from a worker that asked for none
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            jax.config.update("jax_platforms", "cpu")
        self.setting = setting
        self.warnings = logging.handlers.BufferingHandler(sys.maxsize)
        log.addHandler(self.warnings)
        log.setLevel(logging.WARNING)
        with contextlib.suppress(OSError):  # absolute paths and buckets work without it
            os.chdir(setting.directory)
        if not storage.exists(epath.Path(setting.record)):
            raise StorageError(
                f"It cannot see {setting.workdir}. Put --workdir on a shared disk or in a bucket."
            )
        self.jobs = {job.result: job for job in setting.plan()}
        self.warnings.flush()  # the driver has shown those of planning

    def run(
        self, key: str, names: Sequence[tuple[str, int | None]], *labels: str
    ) -> tuple[Outcome | None, list[str]]:
        """The outcome, or None if another command has the stage, and the warnings that were logged.

        `names` has each job's planned result, and its `until`.
        """
        if any(result not in self.jobs for result, _ in names):
            raise DataError(
                "It plans other runs. Give every node the same data, weights, config, plugins and dgjax."
            )
        jobs = [dataclasses.replace(self.jobs[result], until=until) for result, until in names]
        stage = next(stage for stage in jobs[0].stage.walk() if stage.key == key)
        work = Work(stage, jobs, *labels)
        try:
            with locks.claiming(stage.folder) as claimed:
                outcome = attempt(work, self.setting.workdir, self.setting.options) if claimed else None
        except KeyboardInterrupt:  # its node is shutting down. The stage is saved, for another to take over.
            os._exit(1)
        warnings = [record.getMessage() for record in self.warnings.buffer]
        self.warnings.flush()
        return outcome, warnings


@dataclass(eq=False)
class Member:
    """A worker, as the driver knows it."""

    name: str
    node: str
    actor: Any
    call: Any  # the task that it is busy with, if any. The first is `start`.
    work: Work | None = None
    started: bool = False


class Pool:
    """Its workers stay from one schedule to the next, and end when the driver leaves Ray."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        resources = ray.cluster_resources()
        self.device = next((kind for kind in ("GPU", "TPU") if resources.get(kind)), "CPU")
        self.members: list[Member] = []
        self.numbers = itertools.count()
        self.deaths = Counter[str]()  # by a stage's key, or by a node's id for those at the start
        self.paused_until: dict[str, float] = {}  # likewise
        self.warned: set[str] = set()
        places = sum(map(self._places, ray.nodes()))
        log.info("Ray has room for %s, each with one %s.", count(places, "worker"), self.device)

    def run(self, schedule: Schedule) -> None:
        self.schedule = schedule
        while schedule.pending or any(member.work for member in self.members):
            self._add_workers()
            self._assign()
            self._collect()
            schedule.view.refresh()

    def _places(self, node: Mapping[str, Any]) -> int:
        devices = int(node["Resources"].get(self.device, 0)) if node["Alive"] else 0
        if self.device != "CPU":
            return devices
        return min(devices, max(1, int(node["Resources"].get("memory", 0) // MEMORY_OF_A_CPU_WORKER)))

    def _is_paused(self, name: str) -> bool:
        return time.monotonic() < self.paused_until.get(name, 0)

    def _add_workers(self) -> None:
        """Fills every node's devices, so a node may join late and a dead worker is replaced."""
        for node in (node for node in ray.nodes() if not self._is_paused(node["NodeID"])):
            taken = sum(member.node == node["NodeID"] for member in self.members)
            for _ in range(min(self._places(node), len(self.schedule.pending)) - taken):
                self.members.append(self._new_member(node))
        if not any(member.started for member in self.members):
            self.schedule.view.waiting(f"Waiting for a worker to start, on a {self.device} that is free.")

    def _new_member(self, node: Mapping[str, Any]) -> Member:
        options = {
            "num_cpus": int(node["Resources"].get("CPU", 0)) // self._places(node),
            "num_gpus": int(self.device == "GPU"),
            "resources": {"TPU": 1} if self.device == "TPU" else {},
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        }
        actor = ray.remote(Worker).options(**options).remote()
        name = f"{node['NodeManagerHostname'].partition('.')[0]}/{next(self.numbers)}"
        return Member(name, node["NodeID"], actor, actor.start.remote(self.setting, self.device))

    def _assign(self) -> None:
        running = [member.work for member in self.members]
        ready = (w for w in self.schedule.ready() if w not in running and not self._is_paused(w.stage.key))
        idle = [member for member in self.members if member.call is None]
        for member, work in zip(idle, ready, strict=False):
            member.work = work
            names = [(dataclasses.replace(job, until=None).result, job.until) for job in work.jobs]
            member.call = member.actor.run.remote(work.stage.key, names, work.title, work.tensorboard_run)
            self.schedule.view.follow(member.name, work.title, work.stage, work.jobs[0])

    def _collect(self) -> None:
        """Waits a moment for a task to end."""
        busy = {member.call: member for member in self.members if member.call is not None}
        if not busy:
            time.sleep(0.5)
        for call in ray.wait(list(busy), timeout=0.5)[0]:
            member = busy[call]
            work = member.work
            member.call = None
            member.work = None
            if work:
                self.schedule.view.unfollow(member.name)
            try:
                answer = ray.get(call)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                if isinstance(cause, DgjaxError):
                    raise ConfigError(f"Ray's worker {member.name} cannot do this sweep. {cause}") from error
                self._replace(member, work, cause)
            else:
                member.started = True
                if work:
                    self._settle(work, *answer)
                else:
                    self.deaths[member.node] = 0

    def _settle(self, work: Work, outcome: Outcome | None, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self.warned:
                log.warning("%s", warning)
            self.warned.add(warning)
        if outcome is None:
            self.paused_until[work.stage.key] = time.monotonic() + PAUSE
        else:
            self.schedule.settle(work, outcome)

    def _replace(self, member: Member, work: Work | None, error: Exception) -> None:
        """Forgets a dead worker. Its stage stays on the schedule, and resumes from its checkpoint."""
        self.members.remove(member)
        ray.kill(member.actor)
        # A lost node says nothing about the stage.
        node_lives = any(node["Alive"] for node in ray.nodes() if node["NodeID"] == member.node)
        self.deaths[work.stage.key if work else member.node] += node_lives
        if work is None:
            self._start_later(member, error)
        elif self.deaths[work.stage.key] < TRIES:
            log.warning("%s died, so %s is tried again.", member.name, work.title)
        else:
            reason = f"Its worker died {TRIES} times, perhaps because memory ran out.\n{error}"
            self.schedule.settle(
                work, Outcome(failed=record_failure(work.jobs, reason, self.setting.workdir))
            )

    def _start_later(self, member: Member, error: Exception) -> None:
        """A chip stays busy for a while after the process that had it has died."""
        failures = self.deaths[member.node]
        if failures >= STARTS and not any(each.started for each in self.members):
            raise ConfigError(f"Ray's workers failed to start {failures} times in a row. {error}")
        log.warning("%s did not start, so its device is tried again later. %s", member.name, error)
        self.paused_until[member.node] = time.monotonic() + PAUSE * 2 ** min(failures, 6)
