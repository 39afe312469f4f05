"""A sweep's schedule on Ray: one long-lived worker for each device, and one task for each stage.

Workers are actors, since only an actor keeps its device, and with it its compiled steps and its pixels.
Nothing large passes through Ray: a task says how to plan its runs again, and all else is in the work folder.
"""

import contextlib
import itertools
import logging.handlers
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from etils import epath
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dgjax.errors import ConfigError, DataError, DgjaxError, StorageError
from dgjax.experiments import sweep
from dgjax.experiments.schedule import Outcome, Schedule, Work, attempt, record_failure
from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.runtime.words import count
from dgjax.training.folder import locks
from dgjax.training.loop import Options

TRIES = 3  # of a stage whose workers die, and of a node whose workers die as they start
MEMORY_OF_A_CPU_WORKER = 2 * 2**30  # bytes
PAUSE = 5.0  # seconds before a stage that another command holds is asked for again


@dataclass(frozen=True)
class Setting:
    """What each worker needs to know of the command."""

    prepare: Callable[[], None]  # sets a process up as the command line does, and runs the plugins
    directory: str  # from which relative paths start
    workdir: str
    plan: str  # the sweep's record, by which a worker knows that it sees the same work folder
    options: Options


class Worker:
    """Runs in a process of its own, which sees one device."""

    def start(self, setting: Setting) -> None:
        self.setting = setting
        self.load = sweep.loader()
        self.warnings = logging.handlers.BufferingHandler(sys.maxsize)
        log.addHandler(self.warnings)
        log.setLevel(logging.WARNING)
        with contextlib.suppress(OSError):  # absolute paths and buckets work without it
            os.chdir(setting.directory)
        if not storage.exists(epath.Path(setting.plan)):
            raise StorageError(
                f"It cannot see {setting.workdir}. Put --workdir on a shared disk or in a bucket."
            )
        setting.prepare()

    def run(
        self, key: str, orders: Sequence[sweep.Order], title: str, tensorboard_run: str
    ) -> tuple[Outcome | None, list[str]]:
        """The outcome, or None if another command has the stage, and the warnings that were logged."""
        workdir = epath.Path(self.setting.workdir)
        jobs = [order.job(self.load, workdir) for order in orders]
        if [job.result for job in jobs] != [order.result for order in orders]:
            raise DataError(
                f"It plans another run for {jobs[0]}. Give every node the same data, weights, "
                "config, plugins and version of dgjax."
            )
        stage = next(stage for stage in jobs[0].stage.walk() if stage.key == key)
        work = Work(stage, jobs, title, tensorboard_run)
        try:
            with locks.claiming(stage.folder) as claimed:
                outcome = attempt(work, workdir, self.setting.options) if claimed else None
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
    def __init__(self, schedule: Schedule, setting: Setting) -> None:
        self.schedule = schedule
        self.setting = setting
        self.view = schedule.view
        resources = ray.cluster_resources()
        self.device = next((kind for kind in ("GPU", "TPU") if resources.get(kind)), "CPU")
        self.members: list[Member] = []
        self.numbers = itertools.count()
        self.deaths = Counter[str]()  # by a stage's key, or by a node's id
        self.paused_until: dict[str, float] = {}
        self.warned: set[str] = set()

    def run(self) -> None:
        places = sum(self._places(node["Resources"]) for node in ray.nodes() if node["Alive"])
        log.info("Ray has room for %s, each with one %s.", count(places, "worker"), self.device)
        try:
            while self.schedule.pending or any(member.work for member in self.members):
                self._hire()
                self._assign()
                self._collect()
                self.view.refresh()
        finally:
            for member in self.members:
                ray.kill(member.actor)

    def _places(self, resources: Mapping[str, float]) -> int:
        devices = int(resources.get(self.device, 0))
        if self.device != "CPU":
            return devices
        return min(devices, max(1, int(resources.get("memory", 0) // MEMORY_OF_A_CPU_WORKER)))

    def _hire(self) -> None:
        """Fills every node's devices, so a node may join late and a dead worker is replaced."""
        for node in ray.nodes():
            places = self._places(node["Resources"]) if node["Alive"] else 0
            taken = sum(member.node == node["NodeID"] for member in self.members)
            for _ in range(min(places, len(self.schedule.pending)) - taken):
                self.members.append(self._new_member(node, places))
        if not self.members:
            self.view.waiting(f"Waiting for a node with a {self.device} to join the cluster.")
        elif not any(member.started for member in self.members):
            self.view.waiting("Starting workers, on devices that no other Ray job holds.")

    def _new_member(self, node: Mapping[str, Any], places: int) -> Member:
        options = {
            "num_cpus": int(node["Resources"].get("CPU", 0)) // places,
            "num_gpus": int(self.device == "GPU"),
            "resources": {"TPU": 1} if self.device == "TPU" else {},
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        }
        actor = ray.remote(Worker).options(**options).remote()
        name = f"{node['NodeManagerHostname'].partition('.')[0]}/{next(self.numbers)}"
        return Member(name, node["NodeID"], actor, actor.start.remote(self.setting))

    def _assign(self) -> None:
        running = [member.work for member in self.members]
        ready = (
            work
            for work in self.schedule.ready()
            if work not in running and self.paused_until.get(work.stage.key, 0) <= time.monotonic()
        )
        idle = [member for member in self.members if member.call is None]
        for member, work in zip(idle, ready, strict=False):
            member.work = work
            orders = [job.order() for job in work.jobs]
            member.call = member.actor.run.remote(work.stage.key, orders, work.title, work.tensorboard_run)
            self.view.follow(member.name, work.title, work.stage, work.jobs[0])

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
                self.view.unfollow(member.name)
            try:
                answer = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                reason = error.cause if isinstance(error.cause, DgjaxError) else error
                raise ConfigError(f"Ray's worker {member.name} cannot do this sweep. {reason}") from error
            except ray.exceptions.RayError as error:
                self._replace(member, work, error)
            else:
                member.started = True
                if work:
                    self._settle(work, *answer)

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
        if not any(node["Alive"] for node in ray.nodes() if node["NodeID"] == member.node):
            blamed = None  # a lost node says nothing about the stage
        else:
            blamed = work.stage.key if work else member.node
            self.deaths[blamed] += 1
        gives_up = blamed is not None and self.deaths[blamed] >= TRIES
        if work is None and gives_up:
            raise ConfigError(f"Ray's worker {member.name} died {TRIES} times as it started. {error}")
        if work and gives_up:
            reason = f"Its worker died {TRIES} times, perhaps for want of memory.\n{error}"
            failed = record_failure(work.jobs, reason, epath.Path(self.setting.workdir))
            self.schedule.settle(work, Outcome(failed=failed))
        elif work:
            log.warning("%s died, so %s is tried again.", member.name, work.title)
