"""`fit`: trains the stages of a run that are not finished, parents first.

A stage's folder gets `stage.json` first and `done.json` last, so it is absent, resumable or complete.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from etils import epath

from dgjax.algorithms.core import cost
from dgjax.algorithms.core.interface import Algorithm, Captions, Finished, Pretrained, Scores, Task, Weights
from dgjax.algorithms.core.solver import Solution, Solver, workload_of
from dgjax.data import Data, Sources
from dgjax.errors import StorageError
from dgjax.inference.features import cached_reader
from dgjax.model import Model, saving
from dgjax.nets.backbones import REGISTERED, get_backbone
from dgjax.runtime import devices, hub, resizing, storage
from dgjax.runtime.console import duration, log, show_logs
from dgjax.training import forecast, solving
from dgjax.training.demo_weights import DEMO_WEIGHTS, demo_pretraining
from dgjax.training.feeding.feed import validate
from dgjax.training.folder import locks, references
from dgjax.training.folder.cards import card_of, precision_of
from dgjax.training.folder.curves import write_outcome
from dgjax.training.keys.graph import (
    STAGE_VERSION,
    Stage,
    backbone_of,
    cached_blocks,
    describe,
    stage_of,
    task_of,
)
from dgjax.training.loop import Loop, Options, Progress
from dgjax.training.step import memory
from dgjax.weights import load_weights, registered, text

LONG_ON_A_CPU = 2e9  # pixels: several times what any cpu preset reads in a stage


def fit(
    algorithm: Algorithm,
    data: Data,
    workdir: storage.PathLike = "runs",
    *,
    checkpoint_seconds: float = Options.checkpoint_seconds,
    shard_state: bool = Options.shard_state,
) -> Model:
    """Trains an algorithm on the sources of `data`, and returns the model chosen on their validation images.

    Whatever `workdir` holds of the run already is reused or resumed. `shard_state` slices weights and
    optimiser state over the devices, for models that do not fit on one.
    """
    return finish(stage_of(algorithm, data, workdir), data, Options(checkpoint_seconds, shard_state))


def finish(last: Stage, data: Data, options: Options) -> Model:
    show_logs()
    stages = _unfinished(last)
    _warn_if_long(stages, data)
    for stage in stages:
        _announce(stage.algorithm, data)
    # All weights are fetched first, so that missing ones do not show up after hours of training.
    needed = (
        parent for stage in stages for parent in stage.parents.values() if isinstance(parent, Pretrained)
    )
    weights = {each: load_pretrained(each) for each in dict.fromkeys(needed)}
    for stage in stages:
        with locks.holding(stage.folder):
            if not _is_finished(stage):  # another command may have trained it while this one waited
                _train(stage, data, weights, options)
    return load_stage(last)


def load_pretrained(parent: Pretrained) -> Weights:
    if isinstance(parent, Captions):
        return Weights({"kernel": text.class_directions(parent.backbone, parent.source, parent.texts)}, {})
    if parent.source == DEMO_WEIGHTS:
        model = fit(*demo_pretraining(parent.backbone), storage.cache_dir("demo"))
        return Weights(model.params["encoder"], model.stats.get("encoder", {}))
    if parent.source == REGISTERED:
        return Weights(*registered.weights(parent.backbone))
    if hub.is_id(parent.backbone):
        own = get_backbone(parent.backbone)
        log.info(
            "%s: its config gives %s, mean %s and std %s", parent.backbone, own.module, own.mean, own.std
        )
    return Weights(*load_weights(parent.backbone, parent.source))


def load_stage(stage: Stage) -> Model:
    _drop_checkpoints(stage)  # in case its command was killed just after finishing
    return saving.load(stage.folder / "model")


def _drop_checkpoints(stage: Stage) -> None:
    if devices.is_leader():
        with contextlib.suppress(OSError):
            (stage.folder / "checkpoints").rmtree(missing_ok=True)


def _wait_for_leader(file: epath.Path) -> None:
    """Returns once the leader has written `file` and every host can see it."""
    devices.on_any_host(False)
    if devices.on_any_host(not storage.exists(file)):
        raise StorageError(
            f"Some hosts cannot see {file}. Give all of them one --workdir, in a bucket or on a shared disk."
        )


def _is_finished(stage: Stage) -> bool:
    return bool(devices.on_any_host(stage.checksum(thorough=True) is not None))


def _unfinished(last: Stage) -> list[Stage]:
    """The stages to train, parents first. A finished stage has no need of its parents."""
    if _is_finished(last):
        log.info("%s: trained already, in %s", last.algorithm.name, last.folder)
        return []
    above = (s for parent in last.parents.values() if isinstance(parent, Stage) for s in _unfinished(parent))
    return [*{stage.key: stage for stage in above}.values(), last]


def _warn_if_long(stages: list[Stage], data: Data) -> None:
    task = task_of(data.sources)
    runs = [(stage.algorithm, task) for stage in stages]
    runs += [run for stage in stages for run in workload_of(stage.algorithm, task).runs]

    def pixels(algorithm: Algorithm, task: Task) -> int:
        all_cached = cost.cached_blocks(algorithm, task).keys() == algorithm.spec(task).depths.keys()
        return 0 if all_cached else cost.images_drawn(algorithm.plan(task)) * task.image_size**2

    if devices.on_cpu() and any(pixels(*run) > LONG_ON_A_CPU for run in runs):
        log.warning(
            "JAX is using no accelerator. On this CPU, expect this run to take roughly %s. "
            "For minutes instead, use the cpu preset: --config=FILE.py:cpu",
            duration(sum(forecast.seconds(*run) for run in runs)),
        )


def _announce(algorithm: Algorithm, data: Data) -> None:
    task = task_of(data.sources)
    workload = workload_of(algorithm, task)
    for warning in workload.warnings:
        log.warning("%s %s.", algorithm.name, warning)
    if workload.encoders:
        targets = {images.name: len(images) for images in data.targets}
        seconds = sum(forecast.feature_seconds(algorithm, task, targets).values())
        seconds += forecast.workload_seconds(algorithm, task)
        for line in workload.outline:
            log.info("%s will %s.", algorithm.name, line)
        log.info(
            "%s on %s: up to roughly %s here, and less where features are cached.",
            *(algorithm.name, backbone_of(algorithm, task), duration(seconds)),
        )


def _train(stage: Stage, data: Data, weights: dict[Any, Weights], options: Options) -> None:
    algorithm, folder = stage.algorithm, stage.folder
    task = task_of(data.sources)
    _begin(stage, data)
    parents = {role: _loaded(parent, weights) for role, parent in stage.parents.items()}
    with memory.explained(algorithm.name):
        if isinstance(algorithm, Solver):
            log.info("%s: working on %s, in %s", algorithm.name, ", ".join(task.sources), folder)
            ctx = solving.Context(data.sources, functools.partial(_beside, stage, data, options))
            solution, progress = solving.solve(algorithm, task, parents, ctx)
        else:
            trained, progress = _take_steps(stage, data, parents, options)
            solution = _finished(algorithm, trained, progress, parents, data.sources)
        model = solution.model
        if algorithm.stands_alone:
            cached = cached_blocks(algorithm, task, model)
            sources = solving.sampled(data.sources, solution.sample)
            model = references.with_reference(model, sources, cached, solution.held_out, solution.validated)
    if devices.is_leader():
        card = card_of(stage, data, progress, parents, model.spec) | dict(solution.card)
        saving.save(dataclasses.replace(model, card=card), folder / "model", overwrite=True)
        write_outcome(folder, card)
        storage.remove_partial_files(folder)
        storage.write_record(folder / "done.json", "stage", STAGE_VERSION, {"steps": progress.step})
    _wait_for_leader(folder / "done.json")
    _drop_checkpoints(stage)


def _loaded(parent: Stage | Pretrained | Model, weights: dict[Any, Weights]) -> Model | Weights:
    """A stored model may decode large JPEGs at reduced scale. A new one that is built on it must not."""
    if isinstance(parent, Pretrained):
        return weights[parent]
    model = load_stage(parent) if isinstance(parent, Stage) else parent
    spec = dataclasses.replace(model.spec, resize=resizing.whole(model.spec.resize))
    return dataclasses.replace(model, spec=spec)


def _finished(
    algorithm: Algorithm, model: Model, progress: Progress, parents: dict[str, Any], sources: Sources
) -> Solution:
    """Runs the learner's `finish`, if it has one, and notes the final model's validation in `progress`."""
    task = task_of(sources)
    finish = algorithm.learner(task).finish
    if finish is None:
        return Solution(model)

    def scores(other: Model, names: Sequence[str]) -> Scores:
        sets = [sources.validation[sources.names.index(name)] for name in names]
        some = dataclasses.replace(sources, names=tuple(names), validation=tuple(sets))
        return validate(other, some, cached_reader(other, other.spec.depths, sets))

    model, progress.selected, card = finish(Finished(model, progress.selected or {}), parents, scores)
    return Solution(model, card)


def _beside(stage: Stage, data: Data, options: Options, algorithm: Algorithm, sources: Sources) -> Model:
    """Finishes a stage that `stage` has asked for, in the same workdir."""
    part = dataclasses.replace(data, sources=sources)
    return finish(stage_of(algorithm, part, stage.folder.parent.parent), part, options)


def _begin(stage: Stage, data: Data) -> None:
    """Leaves the stage's folder with its `stage.json`, and with no `done.json`."""
    folder = stage.folder
    begun = storage.sound_record(folder / "stage.json", "stage", STAGE_VERSION)
    if devices.is_leader() and storage.exists(folder / "done.json"):
        log.warning("The model in %s is missing or damaged, so it is trained again.", folder)
        try:
            (folder / "done.json").unlink()
        except OSError as error:
            raise storage.cannot_write(folder, error) from error
    if devices.is_leader() and not begun:
        about = {"settings": describe(stage.algorithm), "sources": data.sources.names, "seed": data.seed}
        storage.write_record(folder / "stage.json", "stage", STAGE_VERSION, about)
    _wait_for_leader(folder / "stage.json")


def _take_steps(
    stage: Stage, data: Data, parents: dict[str, Any], options: Options
) -> tuple[Model, Progress]:
    """Runs the loop. If a step does not fit the device, it tries again with remat."""
    name, task = stage.algorithm.name, task_of(data.sources)
    plan = stage.algorithm.plan(task)
    assert plan is not None
    log.info(
        "%s: training for %d steps on %s, in %s", name, plan.steps, ", ".join(task.sources), stage.folder
    )
    if plan.precision == "bfloat16" and precision_of(stage.algorithm, task) != plan.precision:
        log.warning("%s trains on cached float32 features, so precision=bfloat16 does nothing.", name)

    def run(algorithm: Algorithm) -> tuple[Model, Progress]:
        return Loop(algorithm, parents, data.sources, data.seed, stage.folder, options).run()

    lean = memory.with_remat(stage.algorithm)
    if lean != stage.algorithm:
        try:
            return run(stage.algorithm)
        except memory.TooLarge as error:
            log.warning("%s So it trains with remat, which is slower and gives the same result.", str(error))
    return run(lean)
