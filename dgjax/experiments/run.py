"""One scored run: fit on the sources, then score the target once, and keep the result."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from dgjax.algorithms.core.interface import Algorithm
from dgjax.data import Data, Images
from dgjax.data.batches import Reader
from dgjax.experiments.results import RESULT_VERSION, RESULTS, Result
from dgjax.inference import doubt, passes
from dgjax.inference.evaluation import check_classes
from dgjax.model import Model, saving
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log
from dgjax.training.curves import write_outcome
from dgjax.training.features import cached_reader
from dgjax.training.graph import Stage, backbone_of, contents, stage_of, task_of
from dgjax.training.loop import Options
from dgjax.training.solving import cached_blocks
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
    path, where = folder / result_name(stage, data), {"model": str(stage.folder / "model")}
    sound = devices.on_any_host(stage.checksum(thorough=True) is not None)
    if sound and devices.on_any_host(is_scored(stage, data, folder)):
        log.info("%s: scored already, in %s", stage.algorithm.name, path)
        update_card(stage, data, folder)
        return storage.read_record(path, "result", RESULT_VERSION) | where
    if _is_damaged(path):
        log.warning("The result %s is damaged, so it is made again.", path)
    model = load_stage(stage) if sound else finish(stage, data, options)
    cached = known or cached_blocks(stage.algorithm, task_of(data.sources), model)
    scores = _score(model, data, cached)
    result = {name: model.card[name] for name in FROM_THE_CARD} | _about(stage, model, data) | scores
    result |= {name: model.card[name] for name in ("chosen", "expected") if name in model.card}
    result |= {"model_sha256": stage.checksum(), "contents": contents(stage, task_of(data.sources))}
    if (base := stage.parents.get("base")) is not None:
        theirs = (
            score_stage(base, data, folder, options, cached)
            if isinstance(base, Stage)
            else _given(base, data, cached)
        )
        result |= against(scores, theirs)
    if devices.is_leader():
        _put_on_card(result, stage)
        storage.write_record(path, "result", RESULT_VERSION, result)
    return {"format": "dgjax.result", "version": RESULT_VERSION} | result | where


def update_card(stage: Stage, data: Data, folder: epath.Path) -> None:
    """A target may change and change back, so the card follows whichever result was asked for last."""
    for each in (stage, *bases(stage)) if devices.is_leader() else ():
        result = storage.sound_record(folder / result_name(each, data), "result", RESULT_VERSION)
        if result and (checksum := each.checksum()) and result.get("model_sha256", checksum) == checksum:
            _put_on_card(result, each)


def _put_on_card(result: Result, stage: Stage) -> None:
    card = saving.load_card(model := stage.folder / "model")
    scores = dict(card.get("targets", {}))
    for name, each in result["targets"].items():
        old, new = scores.get(name, {}), {k: each[k] for k in ("images", "accuracy", "fingerprint")}
        scores[name] = old if old and old.items() <= new.items() else new
    if (updated := card | {"targets": scores, "uses_target": result["uses_target"]}) != card:
        saving.save_card(model, updated)
        write_outcome(stage.folder, updated)


def _about(stage: Stage, model: Model, data: Data) -> Result:
    spec = model.spec
    return {
        "dataset": data.name,
        "data": data.record,
        "backbone": backbone_of(stage.algorithm, task_of(data.sources)),
        "image_size": spec.image_size,
        "resize": data.sources.resize,
        **({"unknown_sources": True} if model.card.get("unknown_sources") else {}),
        "masks": [dataclasses.asdict(mask) for mask in spec.masks],
        "uses_target": _use_of_target(model, data),
    }


def _use_of_target(model: Model, data: Data) -> str | None:
    if "adapted" in model.card:
        return model.card["uses_target"]
    adapts = model.spec.head.adapts and data.targets
    return "unlabelled target images give the model its context" if adapts else None


def _score(model: Model, data: Data, cached: Mapping[str, int]) -> Result:
    """Several targets are pooled image by image; `targets` has each on its own."""
    holdouts = data.target_holdouts or (None,) * len(data.targets)
    cached = {part: blocks for part, blocks in cached.items() if part in model.spec.depths}
    read = cached_reader(model, cached, [*data.targets, *data.target_holdouts])
    targets = {
        t.name: _score_target(model, read, t, held) for t, held in zip(data.targets, holdouts, strict=True)
    }
    return pooled(targets, "mean_mask") if model.spec.masks else pooled(targets)


def pooled(targets: Mapping[str, Result], *others: str) -> Result:
    images = sum(each["images"] for each in targets.values())
    means = {
        name: sum(each[name] * each["images"] for each in targets.values()) / images if images else None
        for name in ("accuracy", *others)
    }
    return {"target": ",".join(targets) or None, "images": images, **means, "targets": targets}


def _score_target(model: Model, read: Reader, images: Images, holdout: Images | None) -> Result:
    check_classes(model, images, strict=False)
    unlabelled = holdout if holdout is not None and len(holdout) else images
    context = passes.conditioning(model, None, passes.context_of(model, unlabelled))
    logits, masks, distances = passes.judge(model, images, read, **context)
    result = scored(model, images, logits) | {"mean_mask": float(masks.mean())}
    if holdout is not None and len(holdout):  # read by oracle selection alone
        held = passes.judge(model, holdout, read, **context).logits
        result["holdout_accuracy"] = passes.score(held, passes.labels_for(model, holdout)).accuracy
    confidence = np.exp(passes.log_softmax(logits).max(-1))
    marks = doubt.marks(model, confidence, distances, doubt.least_confidence(model, None))
    return result | doubt.summary(marks, logits.argmax(-1) == passes.labels_for(model, images))


def scored(model: Model, images: Images, logits: np.ndarray) -> Result:
    labels = passes.labels_for(model, images)
    per_image = {"labels": labels, "predictions": logits.argmax(-1)}
    packed = {name: " ".join(map(str, values)) for name, values in per_image.items()}
    return passes.score(logits, labels)._asdict() | {"fingerprint": images.fingerprint} | packed


def _given(model: Any, data: Data, cached: Mapping[str, int]) -> Result:
    return {name: model.card.get(name) for name in ("stage", "validation_accuracy")} | _score(
        model, data, cached
    )


def against(scores: Result, base: Result) -> Result:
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
