"""What is left of a sweep, in stages and in seconds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from dgjax.algorithms.core import cost
from dgjax.algorithms.core.interface import Pretrained, Task
from dgjax.algorithms.core.solver import workload_of
from dgjax.data import Data
from dgjax.experiments import records
from dgjax.experiments.run import bases
from dgjax.experiments.sweep import Job, first_jobs
from dgjax.training import forecast
from dgjax.training.keys.graph import Stage, describe, task_of


def costs_of(jobs: Sequence[Job], timed: bool, shares: Mapping[str, float]) -> dict[str, Counter[str]]:
    """For each kind of stage: how many are needed, shared and finished, and the seconds for the others.

    `shares` has, by key, how much of a stage halving is expected to train.
    """
    stages = [(stage, task_of(job.data.sources), stage.finished) for stage, job in first_jobs(jobs).values()]
    seconds = _seconds(stages, jobs) if timed else {}
    users = Counter(stage.key for job in jobs for stage in job.stage.walk())
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    for stage, _, finished in stages:
        counts = tally[records.method_name(describe(stage.algorithm))]
        counts.update(stages=1, shared=int(users[stage.key] > 1), finished=int(finished))
        if timed:
            counts.update(seconds=round(seconds.get(stage.key, 0) * shares.get(stage.key, 1)))
    return tally


def _seconds(stages: Sequence[tuple[Stage, Task, bool]], jobs: Sequence[Job]) -> dict[str, float]:
    """Of each unfinished stage. A frozen backbone's pass over a domain counts for the first that needs it."""
    targets = {each.key: _scored(job.data) for job in jobs for each in (job.stage, *bases(job.stage))}
    seconds = {}
    counted: set[Any] = set()
    for stage, task, finished in sorted(stages, key=lambda each: not each[2]):
        algorithm = stage.algorithm
        scored = targets.get(stage.key, {})
        if workload_of(algorithm, task).encoders:
            timed = forecast.feature_seconds(algorithm, task, scored)
            new = sum(timed[key] for key in timed.keys() - counted)
            seconds[stage.key] = 0 if finished else new + forecast.workload_seconds(algorithm, task)
            counted |= timed.keys()
            continue
        passes = _cached_passes(stage, task, scored)
        uncached = dict.fromkeys(cost.cached_blocks(algorithm, task), 0)
        for part, images in (passes[key] for key in passes.keys() - counted):
            uncached[part] += images
        seconds[stage.key] = (
            0 if finished else forecast.seconds(algorithm, task, uncached, sum(scored.values()))
        )
        counted |= passes.keys()
    return seconds


def _scored(data: Data) -> dict[str, int]:
    images: Counter[str] = Counter()
    for each in (*data.targets, *data.target_holdouts):
        images[each.name] += len(each)
    return images


def _cached_passes(
    stage: Stage, task: Task, targets: Mapping[str, int]
) -> dict[tuple[Any, ...], tuple[str, int]]:
    """The part and the number of images of each pass over a domain. Equal keys mean shared work."""
    domains = cost.whole_sources(task) | dict(targets)
    return {
        (_origin(stage, part, task), blocks, task.image_size, task.resize, domain): (part, images)
        for part, blocks in cost.cached_blocks(stage.algorithm, task).items()
        for domain, images in domains.items()
    }


def _origin(stage: Stage, part: str, task: Task) -> Pretrained | tuple[str, str]:
    """The pretrained weights that a stage's `part` has, or else the stage that last changed them."""
    if part in cost.cached_blocks(stage.algorithm, task):
        base = stage.parents.get("base")
        backbone = stage.algorithm.spec(task).towers[part]
        if isinstance(base, Stage) and part in base.algorithm.spec(task).towers:
            return _origin(base, part, task)
        for parent in stage.parents.values():
            if isinstance(parent, Pretrained) and parent.backbone == backbone:
                return parent
    return stage.key, part
