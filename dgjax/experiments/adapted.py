"""Scores a stage's model after it has adapted to the target, as a result beside the model's own."""

from typing import Any

import numpy as np
from etils import epath

from dgjax.data import Data, Images
from dgjax.data.images import join
from dgjax.experiments import run
from dgjax.experiments.results import RESULT_VERSION, Result
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.runtime import devices, storage
from dgjax.site import adapting
from dgjax.training.features import cached_reader
from dgjax.training.graph import Stage
from dgjax.training.stages import load_stage


def name(shots: int) -> str:
    """`shots` is the number of labelled images of each class."""
    return f"adapt_{shots}_shot" if shots else "adapt"


def result_name(stage: Stage, data: Data, shots: int) -> str:
    return f"{name(shots)}-{run.result_name(stage, data)}"


def on(settings: Any, shots: int) -> dict[str, Any]:
    return {"name": name(shots), "base": settings}


def wrapped(record: Result, shots: int) -> Result:
    """A result or a sweep's entry, as that of a method on top of it."""
    contents = record["contents"]
    return record | {
        "adapted": shots,
        "stage": f"{name(shots)}-{record['stage']}",
        "settings": on(record["settings"], shots),
        "contents": contents
        | ({"settings": on(contents["settings"], shots)} if "settings" in contents else {}),
    }


def is_scored(stage: Stage, data: Data, shots: int, folder: epath.Path) -> bool:
    result = storage.sound_record(folder / result_name(stage, data, shots), "result", RESULT_VERSION)
    return bool(result and result["model_sha256"] == stage.checksum()) and run.is_scored(stage, data, folder)


def score(stage: Stage, data: Data, shots: int, folder: epath.Path, plain: Result) -> Result:
    """`plain` is the result of the stage itself."""
    model = load_stage(stage)
    adapting.check(model, "auto")
    holdouts = data.target_holdouts or [images.take([]) for images in data.targets]
    targets = {}
    for images, spare in zip(data.targets, holdouts, strict=True):
        logits = _with_labels(model, images, spare, shots, data.seed) if shots else _without(model, images)
        targets[images.name] = run.scored(model, images, logits)
    scores = run.pooled(targets)
    seen = (
        f"{shots} labelled target images a class, none of them scored"
        if shots
        else "unlabelled target images"
    )
    own = {name: value for name, value in plain.items() if name not in ("model", "mean_mask", "expected")}
    result = (
        wrapped(own, shots) | scores | run.against(scores, plain) | {"uses_target": f"it adapts to {seen}"}
    )
    if devices.is_leader():
        storage.write_record(folder / result_name(stage, data, shots), "result", RESULT_VERSION, result)
    return result


def _without(model: Model, images: Images) -> np.ndarray:
    return _logits(adapting.adapted(model, images, adapting.without_labels(model)), images)


def _with_labels(model: Model, images: Images, spare: Images, shots: int, seed: int) -> np.ndarray:
    """Each half of the target is scored by a model whose labels came from the other half, or were spare."""
    random = np.random.default_rng(seed)
    logits = np.zeros((len(images), len(model.spec.classes)), np.float32)
    by_class = np.lexsort((random.random(len(images)), images.labels))
    for half, other in ((by_class[::2], by_class[1::2]), (by_class[1::2], by_class[::2])):
        scored, pool = images.take(half), join([images.take(other), spare])
        labels = np.where(np.isin(pool.digests, scored.digests), -1, passes.labels_for(model, pool))
        drawn = [random.permutation(np.flatnonzero(labels == k))[:shots] for k in range(logits.shape[1])]
        logits[half] = _logits(adapting.adapted(model, pool.take(np.concatenate(drawn)), "labels"), scored)
    return logits


def _logits(model: Model, images: Images) -> np.ndarray:
    return passes.judge(model, images, cached_reader(model, model.spec.depths, [images])).logits
