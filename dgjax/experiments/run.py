"""One scored run: fit on the sources, then score the target once, and keep the result."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from dgjax import devices, inference, saving, storage
from dgjax.algorithms.interface import Algorithm
from dgjax.console import log
from dgjax.data import Data, Images
from dgjax.data.batches import Reader
from dgjax.evaluation import check_classes
from dgjax.experiments.results import RESULT_VERSION, RESULTS, Result
from dgjax.model import Model
from dgjax.training.features import cached_reader
from dgjax.training.graph import Stage, stage_of, task_of
from dgjax.training.loop import Options
from dgjax.training.stages import finish, load_stage

FROM_THE_CARD = (
    *("algorithm", "settings", "pretrained", "classes", "sources", "protocol", "split", "seed", "stage"),
    *("steps", "selected_step", "validation", "validation_accuracy", "last_validation_accuracy"),
    *("tables", "stage_seconds", "hardware", "versions", "command"),
)


def run(
    algorithm: Algorithm, data: Data, workdir: storage.PathLike, options: Options | None = None
) -> Result:
    """The result of an algorithm on some data. A post-hoc method's base gets a result of its own too."""
    stage = stage_of(algorithm, data, workdir)
    return score_stage(stage, data, storage.resolve(workdir) / RESULTS, options or Options())


def result_name(stage: Stage, data: Data) -> str:
    scored = [[images.name, images.fingerprint] for images in (*data.targets, *data.target_holdouts)]
    return f"{stage.folder.name}-{storage.digest([scored, data.record])[:8]}.json"


def score_stage(
    stage: Stage, data: Data, folder: epath.Path, options: Options, known: Mapping[str, int] | None = None
) -> Result:
    """Finishes a stage and keeps its result in `folder`, unless that is there already.

    `known` names the blocks whose outputs a method on top of this stage has cached.
    """
    path, where = folder / result_name(stage, data), {"model": str(stage.folder / "model")}
    if devices.on_any_host(stage.finished and storage.exists(path)):
        log.info("%s: scored already, in %s", stage.algorithm.name, path)
        return storage.read_record(path, "result", RESULT_VERSION) | where
    model = load_stage(stage) if devices.on_any_host(stage.finished) else finish(stage, data, options)
    cached = known or stage.algorithm.plan(task_of(data.sources)).cached
    scores = _score(model, data, cached)
    result = {name: model.card[name] for name in FROM_THE_CARD} | _about(model, data) | scores
    if (base := stage.parents.get("base")) is not None:
        theirs = (
            score_stage(base, data, folder, options, cached)
            if isinstance(base, Stage)
            else _given(base, data, cached)
        )
        result |= _against(scores, theirs)
    if devices.is_leader():
        measured = {
            name: {k: each[k] for k in ("images", "accuracy")} for name, each in scores["targets"].items()
        }
        card = saving.load_card(where["model"])
        card |= {"targets": card.get("targets", {}) | measured, "uses_target": result["uses_target"]}
        saving.save_card(where["model"], card)
        storage.write_record(path, "result", RESULT_VERSION, result)
    return {"format": "dgjax.result", "version": RESULT_VERSION} | result | where


def _about(model: Model, data: Data) -> Result:
    spec = model.spec
    return {
        "dataset": data.name,
        "data": data.record,
        "backbone": spec.backbone,
        "image_size": spec.image_size,
        "resize": spec.resize,
        "masks": [dataclasses.asdict(mask) for mask in spec.masks],
        "uses_target": "unlabelled target images give the model its context"
        if spec.context and data.targets
        else None,
    }


def _score(model: Model, data: Data, cached: Mapping[str, int]) -> Result:
    """Several targets are pooled image by image; `targets` has each on its own."""
    holdouts = data.target_holdouts or (None,) * len(data.targets)
    cached = {part: blocks for part, blocks in cached.items() if part in model.spec.depths}
    read = cached_reader(model, cached, [*data.targets, *data.target_holdouts])
    targets = {
        t.name: _score_target(model, read, t, held) for t, held in zip(data.targets, holdouts, strict=True)
    }
    images = sum(each["images"] for each in targets.values())

    def pooled(name: str) -> float | None:
        return sum(each[name] * each["images"] for each in targets.values()) / images if images else None

    summary = {"target": ",".join(targets) or None, "images": images, "accuracy": pooled("accuracy")}
    return summary | ({"mean_mask": pooled("mean_mask")} if model.spec.masks else {}) | {"targets": targets}


def _score_target(model: Model, read: Reader, images: Images, holdout: Images | None) -> Result:
    check_classes(model, images, strict=False)
    unlabelled = holdout if holdout is not None and len(holdout) else images
    context: dict[str, Any] = (
        {"context": inference.context_of(model, unlabelled)} if model.spec.context else {}
    )
    logits, masks = inference.gather(inference.logits_and_mean_mask, model, images, read, **context)
    labels = inference.labels_for(model, images)
    result = inference.score(logits, labels)._asdict() | {"fingerprint": images.fingerprint}
    if holdout is not None and len(holdout):  # read by oracle selection alone
        held, _ = inference.gather(inference.logits_and_mean_mask, model, holdout, read, **context)
        result["holdout_accuracy"] = inference.score(held, inference.labels_for(model, holdout)).accuracy
    per_image = {"labels": labels, "predictions": logits.argmax(-1)}
    packed = {name: " ".join(map(str, values)) for name, values in per_image.items()}
    return result | {"mean_mask": float(masks.mean())} | packed


def _given(model: Any, data: Data, cached: Mapping[str, int]) -> Result:
    return {name: model.card.get(name) for name in ("stage", "validation_accuracy")} | _score(
        model, data, cached
    )


def _against(scores: Result, base: Result) -> Result:
    def predictions(result: Result) -> np.ndarray:
        return np.array(" ".join(each["predictions"] for each in result["targets"].values()).split())

    return {
        "base_stage": base["stage"],
        "base_accuracy": base["accuracy"],
        "base_validation_accuracy": base["validation_accuracy"],
        "predictions_changed": float(np.mean(predictions(scores) != predictions(base)))
        if scores["images"]
        else None,
    }
