"""What is left of a sweep, in stages and in seconds."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dgjax.algorithms.core.interface import Pretrained, Task
from dgjax.algorithms.core.solver import Solver
from dgjax.experiments import results
from dgjax.experiments.sweep import Job, stages_of
from dgjax.training import forecast
from dgjax.training.graph import Stage, describe


def costs_of(jobs: Sequence[Job]) -> dict[str, Counter[str]]:
    """For each kind of stage: how many are needed, shared and finished, and the seconds for the rest."""
    users = Counter(stage.key for job in jobs for stage in job.stage.walk())
    tally: dict[str, Counter[str]] = {}
    stages = [(stage, task, stage.finished) for stage, task in stages_of(jobs)]
    met = {key for stage, task, finished in stages if finished for key in _cached_passes(stage, task)}
    solved: set[Any] = set()
    for stage, task, finished in stages:
        algorithm, passes = stage.algorithm, _cached_passes(stage, task)
        plan, spec = algorithm.plan(task), algorithm.spec(task)
        uncached = dict.fromkeys(plan.cached, 0)
        for part, images in (passes[key] for key in passes.keys() - met):
            uncached[part] += images
        met |= passes.keys()
        seconds = 0 if finished else forecast.seconds(plan, spec, task, uncached)
        if isinstance(algorithm, Solver):
            own = forecast.solver_passes(algorithm, task, {})
            seconds = 0 if finished else sum(own[key] for key in own.keys() - solved)
            solved |= own.keys()
        tally.setdefault(results.method_name(describe(algorithm)), Counter()).update(
            stages=1, shared=int(users[stage.key] > 1), finished=int(finished), seconds=round(seconds)
        )
    return tally


def _cached_passes(stage: Stage, task: Task) -> dict[tuple[Any, ...], tuple[str, int]]:
    """The part and the number of images of each pass over a source. Equal keys mean shared work."""
    return {
        (_origin(stage, part, task), blocks, task.image_size, task.resize, source): (part, images)
        for part, blocks in stage.algorithm.plan(task).cached.items()
        for source, images in zip(task.sources, task.sizes, strict=True)
    }


def _origin(stage: Stage, part: str, task: Task) -> Pretrained | tuple[str, str]:
    """The pretrained weights that a stage's `part` has, or else the stage that last changed them."""
    if part in stage.algorithm.plan(task).cached:
        base, backbone = stage.parents.get("base"), stage.algorithm.spec(task).towers[part]
        if isinstance(base, Stage) and part in base.algorithm.spec(task).towers:
            return _origin(base, part, task)
        for parent in stage.parents.values():
            if isinstance(parent, Pretrained) and parent.backbone == backbone:
                return parent
    return stage.key, part
