"""DISPEL's controls, which ask where a gain comes from, and its other rules of inference."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from dgjax.algorithms import DISPEL, Probe
from dgjax.algorithms.core.interface import Parents, Task, Weights
from dgjax.data import Images
from dgjax.inference import passes
from dgjax.inference.features import cached_reader
from dgjax.model import Inputs, Model
from dgjax.nets import gumbel, heads


class OwnFeatures(DISPEL):
    """The generator is the base's own encoder, so the mask knows nothing that the base does not."""

    name = "dispel_own_features"

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {"base": self.base}

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        base = parents["base"]
        encoder = Weights(base.params["encoder"], base.stats["encoder"])
        return super().initial(key, task, {"generator": encoder})


def on_own_features(dispel: Any) -> OwnFeatures:
    return OwnFeatures(**_settings(dispel) | {"generator": dispel.base.backbone})


def _settings(dispel: Any) -> dict[str, Any]:
    return {field.name: getattr(dispel, field.name) for field in dataclasses.fields(dispel)}


def generator_probe(dispel: DISPEL) -> Probe:
    """What the generator's pretrained features can do alone, given the labels that DISPEL never sees."""
    return Probe(backbone=dispel.generator, weights=dispel.generator_weights)


def predictions(model: Model, probe: Model, images: Images) -> dict[str, np.ndarray]:
    """The classes that each variant of a DISPEL model predicts, by the name of its row."""
    base, masked = _gather(_logits, model, images)
    probed = _gather(Model.__call__, probe, images).logits
    scores = {
        "The base averaged with a probe on the generator": jax.nn.softmax(base) + jax.nn.softmax(probed),
        "That probe alone": probed,
    }
    for rule, logits in masked.items():
        if rule != model.spec.masks[0].inference:
            scores[f"DISPEL, inference={rule}"] = logits
    return {name: np.argmax(each, -1) for name, each in scores.items()}


def _logits(model: Model, inputs: Inputs) -> tuple[Array, dict[str, Array]]:
    """The base's, and the masked ones under each rule."""
    (mask,) = model.spec.masks
    z = model.tower("encoder", inputs)
    a = heads.dense(model.params["mask0"], model.tower("generator0", inputs))
    masks = {
        rule: gumbel.infer(a, rule, mask.tau, mask.samples) for rule in typing.get_args(gumbel.Inference)
    }
    return model.classify(z), {rule: model.classify(m * z) for rule, m in masks.items()}


def _gather(forward: passes.Forward, model: Model, images: Images) -> Any:
    return passes.gather(forward, model, images, cached_reader(model, model.spec.depths, [images]))
