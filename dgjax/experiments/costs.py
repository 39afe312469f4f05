"""What is left of a sweep, in stages and in seconds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dgjax.algorithms.core import cost
from dgjax.algorithms.core.interface import Pretrained, Task
from dgjax.algorithms.core.solver import workload_of
from dgjax.data import Data
from dgjax.experiments import records
from dgjax.experiments.run import bases
from dgjax.experiments.sweep import Job, stages_of
from dgjax.training import forecast
from dgjax.training.keys.graph import Stage, describe


def counts_of(jobs: Sequence[Job]) -> dict[str, Counter[str]]:
    """For each kind of stage: how many are needed, shared and finished."""
    users = Counter(stage.key for job in jobs for stage in job.stage.walk())
    tally: dict[str, Counter[str]] = {}
    for stage, _ in stages_of(jobs):
        counts = tally.setdefault(_kind(stage), Counter())
        counts.update(stages=1, shared=int(users[stage.key] > 1), finished=int(stage.finished))
    return tally


def costs_of(jobs: Sequence[Job]) -> dict[str, Counter[str]]:
    """The counts, and the seconds for the stages that are not finished."""
    tally = counts_of(jobs)
    stages = [(stage, task, stage.finished) for stage, task in stages_of(jobs)]
    targets = {each.key: _scored(job.data) for job in jobs for each in (job.stage, *bases(job.stage))}
    cached = {stage.key: _cached_passes(stage, task, targets.get(stage.key, {})) for stage, task, _ in stages}
    met = {key for stage, _, finished in stages if finished for key in cached[stage.key]}
    solved: set[Any] = set()
    for stage, task, finished in stages:
        algorithm = stage.algorithm
        passes = cached[stage.key]
        uncached = dict.fromkeys(cost.cached_blocks(algorithm, task), 0)
        for part, images in (passes[key] for key in passes.keys() - met):
            uncached[part] += images
        met |= passes.keys()
        if workload_of(algorithm, task).encoders:
            own = forecast.feature_seconds(algorithm, task, targets.get(stage.key, {}))
            features = sum(own[key] for key in own.keys() - solved)
            seconds = 0 if finished else features + forecast.workload_seconds(algorithm, task)
            solved |= own.keys()
        else:
            scored = sum(targets.get(stage.key, {}).values())
            seconds = 0 if finished else forecast.seconds(algorithm, task, uncached, scored)
        tally[_kind(stage)].update(seconds=round(seconds))
    return tally


def _kind(stage: Stage) -> str:
    return records.method_name(describe(stage.algorithm))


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
