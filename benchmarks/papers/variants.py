"""More predictions from one DISPEL run: other inference rules, other steps, and a head that needs no mask."""

import dataclasses
import pathlib
import typing
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax import Array
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dgjax.algorithms import DISPEL
from dgjax.algorithms.core.interface import Learner, State, Task, Validation
from dgjax.data import Data, Images
from dgjax.data.images import join
from dgjax.inference import passes
from dgjax.model import Inputs, Model
from dgjax.nets import gumbel, heads
from dgjax.runtime import storage
from dgjax.training.features import cached_reader

RULES = typing.get_args(gumbel.Inference)
STRENGTHS = (1e-3, 1e-2, 1e-1)  # scikit-learn's C


class Remembering(DISPEL):
    """DISPEL, which also writes what it has trained to a folder at each validation."""

    folder: str = ""

    def learner(self, task: Task) -> Learner:
        def remember(state: State, validation: Validation) -> tuple[State, bool]:
            params = {part: tree for part, tree in state.params.items() if not self.frozen((part,))}
            content = serialization.msgpack_serialize(jax.device_get([params, state.stats]))
            storage.write_bytes(f"{self.folder}/{int(state.step)}.msgpack", content)
            return state, False

        return super().learner(task)._replace(review=remember)


def predictions(model: Model, data: Data, folder: str) -> Iterator[tuple[str, np.ndarray]]:
    assert data.target is not None
    for rule, found in by_rule(model, data.target).items():
        if rule != model.spec.masks[0].inference:
            yield f"DISPEL, inference={rule}", found
    labels = passes.labels_for(model, data.target)
    steps = (_gather(Model.__call__, each, data.target).logits.argmax(-1) for each in _steps(model, folder))
    yield "DISPEL, step picked on the target (oracle)", max(steps, key=lambda found: np.mean(found == labels))
    yield "A head on both networks' features", _joint_head(model, data)


def by_rule(model: Model, images: Images) -> dict[str, np.ndarray]:
    return dict(_gather(_by_rule, model, images))


def _by_rule(model: Model, inputs: Inputs) -> dict[str, Array]:
    (mask,), z = model.spec.masks, model.tower("encoder", inputs)
    a = heads.dense(model.params["mask0"], model.tower("generator0", inputs))
    masks = {rule: gumbel.infer(a, rule, mask.tau, mask.samples) for rule in RULES}
    return jax.tree.map(lambda m: model.classify(m * z).argmax(-1), masks)


def _steps(model: Model, folder: str) -> Iterator[Model]:
    for file in sorted(pathlib.Path(folder).glob("*.msgpack"), key=lambda file: int(file.stem)):
        params, stats = serialization.msgpack_restore(file.read_bytes())
        yield dataclasses.replace(model, params=model.params | params, stats=model.stats | stats)


def _joint_head(model: Model, data: Data) -> np.ndarray:
    """Logistic regression on the base's and the generator's features, tuned on source validation."""

    def features(images: Images) -> tuple[np.ndarray, np.ndarray]:
        return np.concatenate(_gather(_both, model, images), -1), images.labels

    assert data.target is not None
    train, validation = features(join(data.sources.train)), list(map(features, data.sources.validation))
    fitted = (
        make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=500)).fit(*train) for c in STRENGTHS
    )
    best = max(fitted, key=lambda head: np.mean([head.score(*source) for source in validation]))
    return best.predict(features(data.target)[0])


def _both(model: Model, inputs: Inputs) -> tuple[Array, Array]:
    return model.tower("encoder", inputs), model.tower("generator0", inputs)


def _gather(forward: passes.Forward, model: Model, images: Images) -> Any:
    return passes.gather(forward, model, images, cached_reader(model, model.spec.depths, [images]))
