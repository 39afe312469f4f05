"""Successive halving (Jamieson and Talwalkar, 2016), which stops the poor draws of a search early.

All draws train for a ninth of their steps. The best third on source validation go on from their checkpoints
to a third of their steps, and the best third of those finish. A pause changes nothing in a run, so one that
finishes has the weights that a full search gives it. Scores are stored, so a resumed sweep decides the same.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from etils import epath

from dgjax.experiments.sweep import Job
from dgjax.runtime import devices, storage
from dgjax.training.folder import locks
from dgjax.training.keys.graph import task_of
from dgjax.training.loop import Options, Paused
from dgjax.training.stages import finish

VERSION = 1
ROUNDS = {1 / 9: 6, 1 / 3: 2}  # the share of the steps, and the fewest draws that are compared there
Search = list[Job]


def halve(jobs: Sequence[Job], workdir: epath.Path, execute: Callable[[list[Job]], object]) -> dict[str, str]:
    """Runs the rounds. For the key of each stage that it stops, it returns where."""
    stopped: dict[str, str] = {}
    for _, searches in itertools.groupby(sorted(_searches(jobs), key=_depth), _depth):  # bases come first
        draws = [_on_surviving_bases(search, stopped) for search in searches]
        for share, fewest in ROUNDS.items():
            rounds = [[*_until(share, search)] for search in draws if len(search) >= fewest]
            execute([job for search in rounds for job in search])
            for search in rounds:
                stopped |= _stop_worst(search, workdir)
            draws = [[job for job in search if job.stage.key not in stopped] for search in draws]
    return stopped


def expected_shares(jobs: Sequence[Job]) -> dict[str, float]:
    """By stage key, the mean share of their steps that the draws of its search will take."""
    shares: dict[str, float] = {}
    for search in _searches(jobs):
        draws = len(search)
        saved = 0.0
        for share, fewest in ROUNDS.items():
            kept = _kept(draws) if draws >= fewest else draws
            saved += (draws - kept) * (1 - share)
            draws = kept
        shares |= {job.stage.key: 1 - saved / len(search) for job in _until(1, search)}
    return shares


def train_and_score(job: Job, workdir: epath.Path, options: Options) -> float | None:
    """Trains a draw up to the step of its round, and keeps its scores on the sources there."""
    assert job.until is not None
    try:
        finish(job.stage, job.data, dataclasses.replace(options, pause=(job.stage.folder, job.until)))
    except Paused as paused:
        scores = {name: float(np.mean(values)) for name, values in paused.validation._asdict().items()}
        if devices.is_leader():
            storage.write_record(workdir / job.result, "halving", VERSION, scores)
        devices.on_any_host(False)  # the other hosts wait for that file
        return scores["accuracy"]
    return None


def _searches(jobs: Sequence[Job]) -> list[Search]:
    searches = defaultdict(list)
    for job in jobs:
        if job.shots is None:
            searches[job.search, id(job.data)].append(job)
    return list(searches.values())


def _depth(search: Search) -> int:
    return max(len([*job.stage.walk()]) for job in search)


def _kept(draws: int) -> int:
    return max(draws // 3, 1)


def _on_surviving_bases(search: Search, stopped: dict[str, str]) -> Search:
    """Stops the draws whose base was stopped, unless none would be left."""
    left = [job for job in search if not any(stage.key in stopped for stage in job.stage.walk())]
    if left:
        stopped |= {job.stage.key: "with its base" for job in search if job not in left}
    return left or search


def _until(share: float, search: Search) -> Iterator[Job]:
    """A method that takes no steps of its own cannot be paused."""
    for job in search:
        plan = job.stage.algorithm.plan(task_of(job.data.sources))
        if plan and plan.steps:
            yield dataclasses.replace(job, until=math.ceil(share * plan.steps))


def _stop_worst(search: Search, workdir: epath.Path) -> Mapping[str, str]:
    """Ties go to the lower loss. A draw that failed, or was finished beforehand, has no score and stays."""
    found = {job: storage.sound_record(workdir / job.result, "halving", VERSION) for job in search}
    scores = {job: record for job, record in found.items() if record}
    ranked = sorted(scores, key=lambda job: (-scores[job]["accuracy"], scores[job]["loss"]))
    stopped = {}
    for job in ranked[_kept(len(ranked)) :]:
        stopped[job.stage.key] = f"at step {job.until}, {scores[job]['accuracy']:.1%}"
        with locks.claiming(job.stage.folder) as claimed:
            if claimed and devices.is_leader():
                (job.stage.folder / "checkpoints").rmtree(missing_ok=True)
    return stopped
