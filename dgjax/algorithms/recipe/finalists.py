"""The recipe's second round: the best head against fine-tuned networks, on a few folds."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from dgjax.algorithms.core.folds import Fold, folds
from dgjax.algorithms.core.solver import SolverContext
from dgjax.algorithms.eoa import ensemble
from dgjax.algorithms.recipe.budget import Budget
from dgjax.algorithms.recipe.heads import Head
from dgjax.algorithms.recipe.trials import Scored, Trial, held_out, mean_logits
from dgjax.algorithms.recipe.tuning import Tuning
from dgjax.model import Model, Partner


@dataclass(frozen=True, eq=False)
class Run:
    """One way to fine-tune. On each fold it is a stage of its own."""

    tuning: Tuning
    image_size: int
    sources: int
    sample: int
    ctx: SolverContext
    scores: dict[Fold, Scored] = field(default_factory=dict)

    def score(self, fold: Fold) -> Scored:
        if fold not in self.scores:
            model = self.model(fold)
            self.scores[fold] = held_out(model, self.ctx.sample(model, self.sample), fold)
        return self.scores[fold]

    def model(self, fold: Fold) -> Model:
        return self.ctx.train(self.tuning.without(len(fold.held), self.sources), self.image_size, fold)


@dataclass(frozen=True)
class FineTuned:
    """A fine-tuned network, or the mean logits of several runs of one."""

    runs: tuple[Run, ...]

    def describe(self) -> dict[str, Any]:
        first = self.runs[0].tuning
        kind = "LoRA" if first.lora_rank else "fine-tuned"
        augmentations = " and with ".join(run.tuning.augmentation for run in self.runs)
        return {"backbone": first.backbone, "training": f"{kind}, with {augmentations}"}

    def trial(self, on: Sequence[Fold], balance: bool) -> Trial:
        scored = [each for fold in on for each in mean_logits([run.score(fold) for run in self.runs])]
        return Trial(self.describe(), scored, balance)

    def model(self) -> Model:
        models = [run.model(Fold()) for run in self.runs]
        return ensemble(models) if len(models) > 1 else models[0]


def final_round(
    head: Head, is_weak: bool, budget: Budget, sample: int, ctx: SolverContext
) -> tuple[Trial, dict[Trial, FineTuned]]:
    """The trials of the head and of its rivals, on the same folds.

    A head that is not weak, and clearly leads on the first fold, is spared the other folds.
    """
    spec = head.encoder.spec
    features = ctx.sample(head.encoder, sample)
    networks = [
        [FineTuned((Run(tuning, size, len(spec.sources), sample, ctx),)) for tuning in tunings]
        for tunings, size in budget.fine_tunings(spec)
    ]
    every_fold = [first_part for first_part, *_ in folds(features, budget.folds)]

    def trials(rivals: Sequence[FineTuned], on: Sequence[Fold]) -> tuple[Trial, dict[Trial, FineTuned]]:
        description = {"backbone": spec.backbone, "training": "a head alone"}
        own = dataclasses.replace(head.trial(features, on), description=description)
        return own, {rival.trial(on, head.balance): rival for rival in rivals}

    if not is_weak:
        own, rivals = trials([run for runs in networks for run in runs], every_fold[:1])
        if all(map(own.leads, rivals)):
            return own, rivals
    candidates = []
    for runs in networks:
        losses = [run.trial(every_fold, head.balance).loss() for run in runs]
        best_two = tuple(runs[i].runs[0] for i in sorted(np.argsort(losses)[:2]))
        average = [FineTuned(best_two)] if len(runs) > 1 else []
        candidates += [runs[0], *average, *runs[1:]]
    return trials(candidates, every_fold)


def averaged(frozen: Model, tuned: Model) -> Model:
    """One model with both encoders, whose logits are the mean of theirs."""
    partner = Partner(tuned.spec.backbone, tuned.spec.image_size, tuned.spec.members)
    first, second = frozen.params["head"], tuned.params["head"]
    kernel = np.concatenate([first["kernel"], second["kernel"] * partner.scale])
    head = {"kernel": kernel / 2, "bias": (first["bias"] + second.get("bias", 0)) / 2}
    return Model(
        dataclasses.replace(frozen.spec, partner=partner, cosine=False),
        frozen.params | {"partner": tuned.params["encoder"], "head": head},
        frozen.stats | {"partner": tuned.stats.get("encoder", {})},
    )


def scaled(model: Model, inverse_temperature: float) -> Model:
    head = jax.tree.map(lambda array: np.float32(inverse_temperature) * array, model.params["head"])
    return Model(model.spec, model.params | {"head": head}, model.stats)
