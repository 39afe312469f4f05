"""One scored run: fit on the sources, then score the target once, and keep the result.

Scores flow one way. A model's card has what training knew, and never changes. A result adds the target.
"""

import dataclasses
import shlex
import sys
from collections.abc import Iterator, Mapping

import numpy as np
from etils import epath

from dgjax.algorithms.core.interface import Algorithm
from dgjax.data import Data, Images
from dgjax.data.batches import Reader
from dgjax.experiments.records import RESULT_VERSION, Result, per_image, read_result
from dgjax.experiments.results import RESULTS
from dgjax.inference import doubt, passes
from dgjax.inference.evaluation import check_classes
from dgjax.inference.features import cached_reader
from dgjax.model import Model
from dgjax.runtime import devices, resizing, storage
from dgjax.runtime.console import log
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions
from dgjax.training.folder.curves import write_outcome
from dgjax.training.keys.graph import Stage, backbone_of, cached_blocks, contents, describe, stage_of, task_of
from dgjax.training.loop import Options
from dgjax.training.stages import finish, load_stage

COLLAPSED = 0.9  # a mean mask above this keeps nearly every feature of every image


def run(
    algorithm: Algorithm, data: Data, workdir: storage.PathLike, options: Options | None = None
) -> Result:
    """The result of an algorithm on some data. A post-hoc method's base gets a result of its own too."""
    stage = stage_of(algorithm, data, workdir)
    return score_stage(stage, data, storage.resolve(workdir) / RESULTS, options or Options())


def result_name(stage: Stage, data: Data) -> str:
    scored = [[images.name, images.fingerprint] for images in (*data.targets, *data.target_holdouts)]
    return f"{stage.folder.name}-{storage.digest([scored, data.record])[:8]}.json"


def bases(stage: Stage) -> Iterator[Stage]:
    while isinstance(base := stage.parents.get("base"), Stage):
        yield (stage := base)


def is_scored(stage: Stage, data: Data, folder: epath.Path) -> bool:
    """Whether the stage is finished and `folder` has the result of that very model, and none in pieces."""
    checksum = stage.checksum()
    result = checksum and storage.sound_record(folder / result_name(stage, data), "result", RESULT_VERSION)
    if not result or any(_is_damaged(folder / result_name(base, data)) for base in bases(stage)):
        return False
    # Early results have neither field. One that needs `contents` is scored again, so that reports pool it.
    same_model = result.get("model_sha256", checksum) == checksum
    return same_model and result.get("contents", {}) == contents(stage, task_of(data.sources))


def _is_damaged(path: epath.Path) -> bool:
    return storage.exists(path) and not storage.sound_record(path, "result", RESULT_VERSION)


def score_stage(
    stage: Stage, data: Data, folder: epath.Path, options: Options, known: Mapping[str, int] | None = None
) -> Result:
    """Finishes a stage and keeps its result in `folder`, unless that is there already.

    `known` names the blocks whose outputs a method on top of this stage has cached.
    """
    path = folder / result_name(stage, data)
    where = {"model": str(stage.folder / "model")}
    whole = devices.on_any_host(stage.checksum(thorough=True) is not None)
    if whole and devices.on_any_host(is_scored(stage, data, folder)):
        log.info("%s: scored already, in %s", stage.algorithm.name, path)
        return read_result(path) | where
    if _is_damaged(path):
        log.warning("The result %s is damaged, so it is made again.", path)
    model = load_stage(stage) if whole else finish(stage, data, options)
    cached = known or cached_blocks(stage.algorithm, task_of(data.sources), model)
    # In a result, "adapted" marks the adaptation that a sweep adds.
    trained = {name: value for name, value in model.card.items() if name != "adapted"}
    result = trained | _about(stage, model, data) | _score(model, data, cached)
    base = stage.parents.get("base")
    if isinstance(base, Stage):
        result |= against(result, score_stage(base, data, folder, options, cached))
    elif isinstance(base, Model):
        given = {name: base.card.get(name) for name in ("stage", "validation_accuracy")}
        result |= against(result, given | _score(base, data, cached))
    if data.targets and model.spec.masks and model.spec.masks[-1].generator:
        result["mask_collapsed"] = result["mean_mask"] > COLLAPSED
    if devices.is_leader():
        write_outcome(stage.folder, result)
        storage.write_record(path, "result", RESULT_VERSION, result)
    return {"format": "dgjax.result", "version": RESULT_VERSION} | result | where


def _about(stage: Stage, model: Model, data: Data) -> Result:
    """What a report needs beside the card, which holds no path, so that it can be handed on."""
    task = task_of(data.sources)
    own_resize = model.spec.resize
    crops_unasked = resizing.parse(own_resize).crop and not resizing.parse(task.resize).crop
    return {
        "settings": describe(stage.algorithm),
        "contents": contents(stage, task),
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "model_sha256": stage.checksum(),
        "dataset": data.name,
        "data": data.record,
        "backbone": backbone_of(stage.algorithm, task),
        "image_size": task.image_size,
        "resize": own_resize if crops_unasked else task.resize,
        "masks": [dataclasses.asdict(mask) for mask in model.spec.masks],
        "uses_target": _use_of_target(model, data),
    }


def _use_of_target(model: Model, data: Data) -> str | None:
    if "adapted" in model.card:
        return model.card["uses_target"]
    adapts = model.spec.head.adapts and data.targets
    return "unlabelled target images give the model its context" if adapts else None


def _score(model: Model, data: Data, cached: Mapping[str, int]) -> Result:
    """Several targets are pooled image by image; `targets` has each on its own."""
    holdouts = data.target_holdouts or [images.take([]) for images in data.targets]
    cached = {part: blocks for part, blocks in cached.items() if part in model.spec.depths}
    read = cached_reader(model, cached, [*data.targets, *data.target_holdouts])
    targets = {}
    for images, holdout in zip(data.targets, holdouts, strict=True):
        targets[images.name] = _score_target(model, read, images, holdout)
        targets[images.name]["kept_out"] = data.kept_out.get(images.name, 0)
    return pooled(targets, "mean_mask") if model.spec.masks else pooled(targets)


def pooled(targets: Mapping[str, Result], *others: str) -> Result:
    images = sum(each["images"] for each in targets.values())
    means = {
        name: sum(each[name] * each["images"] for each in targets.values()) / images if images else None
        for name in ("accuracy", *others)
    }
    return {"target": ",".join(targets) or None, "images": images, **means, "targets": targets}


def _score_target(model: Model, read: Reader, images: Images, holdout: Images) -> Result:
    check_classes(model, images, strict=False)
    context = passes.conditioning(model, None, passes.context_of(model, holdout if len(holdout) else images))
    table = passes.predict(model, images, read, **context)
    result = target_record(images, table) | doubt.summary(model, table, doubt.least_confidence(model, None))
    result["mean_mask"] = float(table.mean_masks.mean())
    if len(holdout):  # read by oracle selection alone
        result["holdout_accuracy"] = float(passes.predict(model, holdout, read, **context).correct.mean())
    return result


def target_record(images: Images, table: Predictions) -> Result:
    return metrics.scores(table) | {"fingerprint": images.fingerprint} | per_image(table)


def against(scores: Result, base: Result) -> Result:
    def predictions(result: Result) -> np.ndarray:
        return np.array(" ".join(each["predictions"] for each in result["targets"].values()).split())

    changed = predictions(scores) != predictions(base)
    return {
        "base_stage": base["stage"],
        "base_accuracy": base["accuracy"],
        "base_validation_accuracy": base["validation_accuracy"],
        "predictions_changed": float(changed.mean()) if changed.size else None,
    }
