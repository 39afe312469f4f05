"""What the recipe chooses among. A candidate can be scored on a fold, and made from all the sources."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dgjax.algorithms.core.folds import Features, Fold
from dgjax.algorithms.core.solver import Workbench
from dgjax.algorithms.eoa import ensemble
from dgjax.algorithms.recipe.tuning import Tuning
from dgjax.model import Model, linear
from dgjax.model.linear import Examples, Head
from dgjax.scoring.predictions import Predictions

Scored = list[tuple[int, Predictions]]  # held-out sources, each with its predictions


@dataclass(frozen=True, eq=False)
class Frozen:
    """Logistic regression on a frozen encoder. Sources weigh the same, and with `balance` so do classes."""

    encoder: Model
    sample: Sequence[Features]
    decay: float
    anchor: np.ndarray | None  # the zero-shot kernel, if the L2 penalty pulls towards it
    balance: bool

    def describe(self) -> dict[str, Any]:
        return {
            "backbone": self.encoder.spec.backbone,
            "colour": "grey" if self.encoder.spec.grey else "RGB",
            "L2 penalty": self.decay,
            "towards": "zero" if self.anchor is None else "zero-shot",
        }

    def score(self, fold: Fold) -> Scored:
        return _scored(self.model(fold.train(self.sample)), self.sample, fold)

    def model(self, sources: Sequence[Features]) -> Model:
        return Model(
            self.encoder.spec, self.encoder.params | {"head": self._fit(sources)}, self.encoder.stats
        )

    def _fit(self, sources: Sequence[Features]) -> Head:
        z = np.concatenate([source.z for source in sources])
        labels = np.concatenate([source.labels for source in sources])
        weights = np.concatenate([linear.sample_weights(source.labels, self.balance) for source in sources])
        bias = np.zeros(len(self.encoder.spec.classes), np.float32)
        kernel = np.zeros((z.shape[1], len(bias)), np.float32) if self.anchor is None else self.anchor
        start = {"kernel": kernel, "bias": bias}
        return linear.fit(Examples(z, labels), weights / len(sources), self.decay, start)


@dataclass(frozen=True, eq=False)
class Run:
    """One way to fine-tune. On each fold it is a stage of its own."""

    tuning: Tuning
    image_size: int
    sources: int
    sample: int
    bench: Workbench
    scores: dict[Fold, Scored] = field(default_factory=dict)

    def score(self, fold: Fold) -> Scored:
        if fold not in self.scores:
            model = self.model(fold)
            self.scores[fold] = _scored(model, self.bench.embed(model, self.sample), fold)
        return self.scores[fold]

    def model(self, fold: Fold) -> Model:
        return self.bench.train(self.tuning.without(len(fold.held), self.sources), self.image_size, fold)


@dataclass(frozen=True)
class Tuned:
    """A fine-tuned network, or the mean logits of several runs of one."""

    runs: tuple[Run, ...]

    def describe(self) -> dict[str, Any]:
        first = self.runs[0].tuning
        kind = "LoRA" if first.lora_rank else "whole"
        how = " and with ".join(run.tuning.augmentation for run in self.runs)
        return {"backbone": first.backbone, "training": f"{kind}, with {how}"}

    def score(self, fold: Fold) -> Scored:
        each = [dict(run.score(fold)) for run in self.runs]
        return [
            (source, dataclasses.replace(table, logits=np.mean([own[source].logits for own in each], 0)))
            for source, table in each[0].items()
        ]

    def model(self) -> Model:
        models = [run.model(Fold()) for run in self.runs]
        return ensemble(models) if len(models) > 1 else models[0]


def _scored(model: Model, sample: Sequence[Features], fold: Fold) -> Scored:
    classes = model.spec.classes

    def table(source: Features) -> Predictions:
        logits = linear.logits(model.params["head"], source.z)
        return Predictions.of(classes, logits, groups=source.groups, labels=np.array(classes)[source.labels])

    return [(i, table(source)) for i, source in fold.scored(sample).items()]
