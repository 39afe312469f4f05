"""Scores a stage's model after it has adapted to the target, as a result beside the model's own."""

import dataclasses

import numpy as np
from etils import epath

from dgjax.data import Data, Images
from dgjax.data.images import join
from dgjax.data.splitting.folds import group_folds
from dgjax.errors import DataError
from dgjax.experiments import older, records, run
from dgjax.experiments.records import Result
from dgjax.inference import passes
from dgjax.inference.features import shared_reader
from dgjax.model import Model
from dgjax.runtime import devices
from dgjax.scoring.predictions import Predictions
from dgjax.site import adapting
from dgjax.training.keys.graph import Stage
from dgjax.training.stages import load_stage

OF_THE_PLAIN_RESULT = ("format", "version", "model", "result", "mean_mask", "expected")


def name(shots: int) -> str:
    """`shots` is the number of labelled images of each class."""
    return f"adapt_{shots}_shot" if shots else "adapt"


def result_name(stage: Stage, data: Data, shots: int) -> str:
    return f"{name(shots)}-{run.result_name(stage, data)}"


def wrapped(record: Result, shots: int) -> Result:
    """A result or a planned run, as that of a method on top of it."""
    contents = record["contents"] | {
        "settings": {"name": name(shots), "base": record["contents"]["settings"]}
    }
    settings = {"name": name(shots), "base": record["settings"]}
    stage = f"{name(shots)}-{record['stage']}"
    return record | {"adapted": shots, "stage": stage, "settings": settings, "contents": contents}


def is_scored(stage: Stage, data: Data, shots: int, folder: epath.Path) -> bool:
    result = records.sound_result(folder / result_name(stage, data, shots))
    if not result or result["model_sha256"] != stage.checksum():
        return False
    if shots and any(older.divided_groups(result, each.groups, each.digests) for each in data.targets):
        return False
    return run.is_scored(stage, data, folder)


def score(stage: Stage, data: Data, shots: int, folder: epath.Path, plain: Result) -> Result:
    """`plain` is the result of the stage itself."""
    model = load_stage(stage)
    adapting.check(model, "auto")
    if shots:
        seen = f"{shots} labelled target images a class, none of them scored"
        tables = [_with_labels(model, *parts, shots, data.seed) for parts in run.with_holdouts(data)]
    else:
        method = "shift" if adapting.has_class_means(model) else "prototypes"
        seen = f"unlabelled target images, by {method}"
        tables = [predict(adapting.adapted(model, images, method), images) for images in data.targets]
    targets = {
        each.name: run.target_record(each, table) for each, table in zip(data.targets, tables, strict=True)
    }
    before = run.Scored(plain, [predict(model, images).predicted for images in data.targets])
    result = wrapped({name: value for name, value in plain.items() if name not in OF_THE_PLAIN_RESULT}, shots)
    result |= run.pooled(data, targets, ["accuracy"]) | run.against(tables, before)
    result["uses_target"] = f"it adapts to {seen}"
    if devices.is_leader():
        records.write_result(folder / result_name(stage, data, shots), result, tables)
    return result


def _with_labels(model: Model, images: Images, spare: Images, shots: int, seed: int) -> Predictions:
    """Each half of the target is scored by a model whose labels came from groups outside that half."""
    halves = group_folds(images.groups, images.labels, 2, seed)
    if not halves.any():
        raise DataError(
            f"All images of {images.name} are of one group, so it cannot be split for adapting and scoring. "
            "Leave out --adapt."
        )
    random = np.random.default_rng(seed)
    predictions = predict(model, images)
    logits = np.zeros_like(predictions.logits)
    for half in (halves == 0, halves == 1):
        scored = images.take(half)
        pool = join([images, spare])
        pool = pool.take(~np.isin(pool.groups, scored.groups))
        labelled = pool.take(_draw(passes.labels_for(model, pool), pool.groups, shots, random))
        logits[half] = predict(adapting.adapted(model, labelled, "labels"), scored).logits
    return dataclasses.replace(predictions, logits=logits)


def _draw(labels: np.ndarray, groups: np.ndarray, shots: int, random: np.random.Generator) -> list[int]:
    """A few images of each known class. A group gives a second only once every group has given one."""
    drawn: list[int] = []
    for label in np.unique(labels[labels >= 0]):
        rows = random.permutation(np.flatnonzero(labels == label))
        first_of_group = np.isin(np.arange(len(rows)), np.unique(groups[rows], return_index=True)[1])
        drawn += [*rows[first_of_group], *rows[~first_of_group]][:shots]
    return drawn


def predict(model: Model, images: Images) -> Predictions:
    return passes.predict(model, images, shared_reader(model, [images]))
