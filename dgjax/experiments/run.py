"""One scored run: fit on the sources, then score the target once, and keep the result.

A model's card has what training knew, and never changes. A result is that card with the target's scores.
"""

import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from dgjax.algorithms.core.interface import Algorithm, nested
from dgjax.data import Data, Images
from dgjax.experiments import records
from dgjax.experiments.records import RESULT_VERSION, RESULTS, Result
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


class Scored(NamedTuple):
    result: Result
    predicted: list[np.ndarray]  # the class of each image, for each target


def run(
    algorithm: Algorithm, data: Data, workdir: storage.PathLike, options: Options | None = None
) -> Result:
    """The result of an algorithm on some data. A post-hoc method's base gets a result of its own too."""
    stage = stage_of(algorithm, data, workdir)
    return score_stage(stage, data, storage.resolve(workdir) / RESULTS, options or Options())


def score_stage(stage: Stage, data: Data, folder: epath.Path, options: Options) -> Result:
    """Finishes a stage and keeps its result in `folder`, unless that is there already."""
    result = _scored(stage, data, folder, options).result
    files = {"model": str(stage.folder / "model"), "result": str(folder / result_name(stage, data))}
    result = {name: value for name, value in result.items() if name != "parquet_bytes"}
    return {"format": "dgjax.result", "version": RESULT_VERSION} | result | files


def result_name(stage: Stage, data: Data) -> str:
    scored = [[images.name, images.fingerprint] for images in (*data.targets, *data.target_holdouts)]
    return f"{stage.folder.name}-{storage.digest([scored, data.record])[:8]}.json"


def bases(stage: Stage) -> Iterator[Stage]:
    while isinstance(base := stage.parents.get("base"), Stage):
        yield (stage := base)


def is_scored(stage: Stage, data: Data, folder: epath.Path) -> bool:
    """Whether `folder` has the result of the stage's present model, and no damaged one of its bases."""
    checksum = stage.checksum()
    result = checksum and records.sound_result(folder / result_name(stage, data))
    if not result or any(_is_damaged(folder / result_name(base, data)) for base in bases(stage)):
        return False
    same_model = result.get("model_sha256", checksum) == checksum
    return same_model and result["contents"] == contents(stage, task_of(data.sources))


def _is_damaged(path: epath.Path) -> bool:
    return storage.exists(path) and not records.sound_result(path)


def _scored(
    stage: Stage, data: Data, folder: epath.Path, options: Options, cached: Mapping[str, int] | None = None
) -> Scored:
    """`cached` names the blocks whose outputs a method on top of this stage has cached."""
    path = folder / result_name(stage, data)
    trained = devices.on_any_host(stage.checksum(thorough=True) is not None)
    if trained and devices.on_any_host(is_scored(stage, data, folder)):
        with contextlib.suppress(storage.Damaged):
            tables = [records.read_predictions(path, images.name) for images in data.targets]
            log.info("%s: scored already, in %s", stage.algorithm.name, path)
            return Scored(records.read_result(path), [table["predicted"].to_numpy() for table in tables])
    if _is_damaged(path):
        log.warning("The result %s is damaged, so it is made again.", path)
    model = load_stage(stage) if trained else finish(stage, data, options)
    cached = cached or cached_blocks(stage.algorithm, task_of(data.sources), model)
    scores, tables = _score(model, data, cached)
    # In a result, "adapted" marks the adaptation that a sweep adds.
    card = {name: value for name, value in model.card.items() if name != "adapted"}
    result = card | about(stage, data) | _about_model(stage, model, data) | scores
    base = stage.parents.get("base")
    if isinstance(base, Stage):
        result |= against(tables, _scored(base, data, folder, options, cached))
    elif isinstance(base, Model):
        base_scores, base_tables = _score(base, data, cached)
        result |= against(
            tables, Scored({**base.card, **base_scores}, [table.predicted for table in base_tables])
        )
    if data.targets and model.spec.masks and model.spec.masks[-1].generator:
        result["mask_collapsed"] = 1 - result["mean_mask"] < (1 - COLLAPSED) * result.get("mask_strength", 1)
    if devices.is_leader():
        write_outcome(stage.folder, result)
        records.write_result(path, result, tables)
    return Scored(result, [table.predicted for table in tables])


def about(stage: Stage, data: Data) -> Result:
    """The fields of a result that are known before training."""
    task = task_of(data.sources)
    return {
        "stage": stage.folder.name,
        "settings": describe(stage.algorithm),
        "contents": contents(stage, task),
        "titles": {each.name: each.title for each in nested(stage.algorithm)},
        "seed": data.seed,
        "dataset": data.name,
        "data": data.record,
        "sources": task.sources,
        "protocol": data.sources.protocol,
        "backbone": backbone_of(stage.algorithm, task),
        "image_size": task.image_size,
        "resize": task.resize,
    }


def _about_model(stage: Stage, model: Model, data: Data) -> Result:
    crops_unasked = resizing.parse(model.spec.resize).crop and not resizing.parse(data.sources.resize).crop
    uses_target = None
    if "adapted" in model.card:
        uses_target = model.card["uses_target"]
    elif model.spec.head.adapts and data.targets:
        uses_target = "unlabelled target images give the model its context"
    return {
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "model_sha256": stage.checksum(),
        "resize": model.spec.resize if crops_unasked else data.sources.resize,
        "masks": [dataclasses.asdict(mask) for mask in model.spec.masks],
        "uses_target": uses_target,
    }


def with_holdouts(data: Data) -> Iterator[tuple[Images, Images]]:
    """Each target's scored images, and those that the protocol holds out, which may be none."""
    return zip(data.targets, data.target_holdouts or [each.take([]) for each in data.targets], strict=True)


def _score(model: Model, data: Data, cached: Mapping[str, int]) -> tuple[Result, list[Predictions]]:
    cached = {part: blocks for part, blocks in cached.items() if part in model.spec.depths}
    read = cached_reader(model, cached, [*data.targets, *data.target_holdouts])
    tables = []
    targets = {}
    for images, holdout in with_holdouts(data):
        check_classes(model, images, strict=False)
        context = passes.conditioning(
            model, None, passes.context_of(model, holdout if len(holdout) else images)
        )
        table = passes.predict(model, images, read, **context)
        scores = target_record(images, table) | doubt.summary(
            model, table, doubt.least_confidence(model, None)
        )
        scores["mean_mask"] = float(table.mean_masks.mean())
        if len(holdout):  # read by oracle selection alone
            scores["holdout_accuracy"] = float(passes.predict(model, holdout, read, **context).correct.mean())
        tables.append(table)
        targets[images.name] = scores
    return pooled(data, targets, ["accuracy", "mean_mask"] if model.spec.masks else ["accuracy"]), tables


def target_record(images: Images, table: Predictions) -> Result:
    return metrics.scores(table) | {"fingerprint": images.fingerprint}


def pooled(data: Data, targets: Mapping[str, Result], names: Sequence[str]) -> Result:
    """The named scores over the images of all targets together, and each target's own scores."""
    images = sum(each["images"] for each in targets.values())
    means = {
        name: sum(each[name] * each["images"] for each in targets.values()) / images if images else None
        for name in names
    }
    targets = {name: each | {"kept_out": data.kept_out.get(name, 0)} for name, each in targets.items()}
    return {"target": ",".join(targets) or None, "images": images, **means, "targets": targets}


def against(tables: Sequence[Predictions], base: Scored) -> Result:
    changed = [table.predicted != theirs for table, theirs in zip(tables, base.predicted, strict=True)]
    return {
        "base_stage": base.result.get("stage"),
        "base_accuracy": base.result["accuracy"],
        "base_validation_accuracy": base.result.get("validation_accuracy"),
        "predictions_changed": float(np.concatenate(changed).mean()) if changed else None,
    }
