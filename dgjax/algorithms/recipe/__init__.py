"""The recommended recipe: the best of a few frozen and fine-tuned networks, by held-out sources.

1. Linear heads on frozen backbones are tried, with each source held out in turn.
2. Unless the chosen head is nearly perfect, it meets fine-tuned networks on a few folds.
3. The winner is made from all sources, at the temperature that its held-out scores call for.

`trials.py` has the rule that chooses, and `work.py` the time limit.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.folds import Fold, folds, held_sources
from dgjax.algorithms.core.gradient import Augmentation, initial_backbone, pretrained
from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.solver import FrozenEncoder, Solution, Workbench, Workload
from dgjax.algorithms.recipe.candidates import Frozen, Run, Tuned
from dgjax.algorithms.recipe.trials import Trial, choose, expected, ranking
from dgjax.algorithms.recipe.tuning import LowRank, Tuning
from dgjax.algorithms.recipe.work import Work
from dgjax.algorithms.zero_shot import Prompted
from dgjax.model import Model
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, Positive, WeightsSource
from dgjax.runtime.words import listed
from dgjax.scoring.predictions import concatenate

HEAD_FOLDS = 8
# Of `Trial.skill`. Above the first nothing is fine-tuned, and below the second fine-tuning is preferred.
NEARLY_PERFECT, WEAK = 0.9, 0.5


class Recipe(Prompted, FrozenEncoder):
    name = "recipe"
    revision = 3

    backbone: str = "dinov2_small_concat,siglip_b16"  # the frozen ones to choose among
    weights: WeightsSource = "default"  # others are the first backbone's, which is then the only one
    grey: bool = True  # whether to try the first backbone on grey images too
    decays: tuple[Positive, ...] = (0.1, 1.0, 10.0)
    balance: bool = True
    sample: Count = 400  # images of each source to choose on
    all_images: bool | None = None  # fit a head on the validation images too. By default, with no target

    fine_tune: bool | None = None  # by default, unless it was given one backbone, or weights
    tuning: Tuning = Tuning()
    tuning_size: Count = 112  # or the data's, if that is less and the network takes it
    low_rank: LowRank | None = None  # on the best frozen backbone
    augmentations: tuple[Augmentation, ...] = ("stain_zoom", "stain")  # each network gets a run with each
    folds: Count = 2  # for fine-tuned candidates

    minutes: Positive | None = None
    gflops: Positive = 150.0  # the speed that `minutes` assumes: about that of two cores

    def solve(self, task: Task, parents: Parents, bench: Workbench) -> Solution:
        work = self.work(task)
        heads = self.heads(work, parents, bench)
        parts = [part for fold in folds(heads[0].sample, HEAD_FOLDS) for part in fold]
        first = {self.trial(head, head.describe(), parts): head for head in heads}
        trial = choose([*first])
        head = first[trial]
        final = self.final_round(work, head, trial.skill, bench) if trial.skill < NEARLY_PERFECT else {}
        where = "held-out sources" if len(task.sources) > 1 else "validation images and shifted copies"
        rounds = {f"Heads on {where}": [*first], f"Finalists on {where}": [*final]}
        card: dict[str, Any] = {"tables": {name: ranking(each) for name, each in rounds.items() if each}}

        rivals, validated = [*first], None
        winner = choose([*final]) if final else trial
        if isinstance(tuned := final.get(winner), Tuned):
            rivals, trial = [*final], winner
            model = _tempered(tuned.model(), trial.scale)
        else:
            sources = bench.embed(head.encoder)
            model = _tempered(head.model(Fold().train(sources)), trial.scale)
            if self.all_images:
                validated, model = model, _tempered(head.model(sources), trial.scale)
                card["trained_on_validation"] = True
        inputs = {"image_size": model.spec.image_size, "resize": model.spec.resize}
        card["chosen"] = {**trial.description, **inputs, "temperature": 1 / trial.scale}
        card["expected"] = expected(task.sources, rivals)
        unseen = concatenate([*trial.tables.values()]) if len(task.sources) > 1 else None
        return Solution(model, card, unseen, validated)

    def heads(self, work: Work, parents: Parents, bench: Workbench) -> list[Frozen]:
        """In the order of preference: a backbone that reads text first, and then as they were given."""
        found = []
        for view, most in work.views.items():
            start = initial_backbone(jax.random.key(0), view.backbone, work.task, parents.get(view.backbone))
            encoder = Model(view, {"encoder": start.params}, {"encoder": start.stats})
            sample, text = bench.embed(encoder, most), parents.get(f"text of {view.backbone}")
            for anchor in (text.params["kernel"], None) if text else (None,):
                found += [Frozen(encoder, sample, decay, anchor, self.balance) for decay in self.decays]
        return sorted(found, key=lambda head: not get_backbone(head.encoder.spec.backbone).reads_text)

    def final_round(
        self, work: Work, head: Frozen, skill: float, bench: Workbench
    ) -> dict[Trial, Frozen | Tuned]:
        """The head and the fine-tuned candidates on the same folds, in the order of preference."""
        view = head.encoder.spec
        families = [
            [Tuned((Run(run, size, len(view.sources), work.views[view], bench),)) for run in runs]
            for runs, size in work.on(view)
        ]
        if not families:
            return {}
        parts = [first for first, *_ in folds(head.sample, self.folds)]

        def tried(candidates: Sequence[Frozen | Tuned], parts: Sequence[Fold]) -> dict[Trial, Frozen | Tuned]:
            frozen = {"backbone": view.backbone, "training": "a head alone"}
            return {self.trial(c, frozen if c is head else c.describe(), parts): c for c in candidates}

        if skill >= WEAK:
            ahead, *others = opening = tried([head, *itertools.chain(*families)], parts[:1])
            if all(map(ahead.leads, others)):
                return opening
        found: list[Frozen | Tuned] = []
        for family in families:
            losses = [trial.loss() for trial in tried(family, parts)]
            best_two = tuple(family[i].runs[0] for i in sorted(np.argsort(losses)[:2]))
            average = [Tuned(best_two)] if len(family) > 1 else []
            found += [family[0], *average, *family[1:]]
        return tried([head, *found] if skill >= WEAK else [*found, head], parts)

    def trial(self, candidate: Frozen | Tuned, about: Mapping[str, Any], parts: Sequence[Fold]) -> Trial:
        return Trial(about, [each for fold in parts for each in candidate.score(fold)], self.balance)

    def work(self, task: Task) -> Work:
        """With many sources each gives fewer images to choose on, and with many classes more."""
        views = [self.view(task, name) for name in self.backbones(task)]
        if self.grey:
            views.append(dataclasses.replace(views[0], grey=True))
        sample = max(self.sample * 5 // max(len(task.sources), 5), 5 * len(task.classes))
        low_rank = self.low_rank and dataclasses.replace(self.low_rank, weights=self.weights)
        size = min(self.tuning_size, max(task.image_size, get_backbone(self.tuning.backbone).min_size))
        small, adapters = self.runs(self.tuning, task), self.runs(low_rank, task)
        most = Work(task, dict.fromkeys(views, sample), small, size, adapters, self.folds)
        if self.minutes is None:
            return most
        *_, least = choices = [*most.shrinking()]
        needed = math.ceil(least.minutes(self.gflops))
        fitting = [work for work in choices if work.minutes(self.gflops) <= self.minutes]
        self.require(
            bool(fitting),
            f"needs minutes of at least {needed} for these images. On a machine that is quicker than "
            f"{self.gflops:g} GFLOP/s, raise gflops",
        )
        return fitting[0]

    def runs(self, tuning: Tuning | None, task: Task) -> tuple[Tuning, ...]:
        free = len(self.named) > 1 and self.weights == "default"
        if tuning is None or not (free if self.fine_tune is None else self.fine_tune):
            return ()
        run = dataclasses.replace(
            tuning.sized(task), balanced_batches=self.balance and tuning.balanced_batches
        )
        return tuple(
            dataclasses.replace(run, augmentation=kind) for kind in dict.fromkeys(self.augmentations)
        )

    def workload(self, task: Task) -> Workload:
        work, sources = self.work(task), len(task.sources)
        fits = [(sum(task.sizes), max(view.width for view in work.views))]
        for view, most in work.views.items():
            heads = len(self.decays) * (1 + self.reads_text(view.backbone, task))
            for held in held_sources(sources, HEAD_FOLDS):
                examples = sum(min(size, most) for i, size in enumerate(task.sizes) if i not in held)
                fits += [(examples, view.width)] * heads
        return Workload(work.views, work.runs(), fits, work.outline(), self.remarks(task))

    def for_deployment(self) -> "Recipe":
        return dataclasses.replace(self, all_images=True) if self.all_images is None else self

    def remarks(self, task: Task) -> Sequence[str]:
        kept = self.backbones(task)
        why = "its patches do not divide the image" if self.weights == "default" else "weights were given"
        remarks = [f"leaves out {name}, as {why}" for name in self.named if name not in kept]
        if self.nameless(task) and any(get_backbone(name).reads_text for name in kept):
            remarks.append(
                f"leaves out its zero-shot candidates, as the classes {listed(self.nameless(task))} tell a "
                "text model nothing. To try them, give algorithm.descriptions"
            )
        return remarks

    @property
    def named(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.backbone.split(",")))

    def backbones(self, task: Task) -> list[str]:
        """Those whose patches divide the image. If none does, `check` refuses the first."""
        names = self.named if self.weights == "default" else self.named[:1]
        return [name for name in names if get_backbone(name).takes(task.image_size)] or names[:1]

    def reads_text(self, backbone: str, task: Task) -> bool:
        return get_backbone(backbone).reads_text and self.weights != "none" and not self.nameless(task)

    def parents(self, task: Task) -> Mapping[str, Any]:
        """With the small network's weights, which are then fetched first and count in the stage's key."""
        work, found = self.work(task), dict[str, Any]()
        for name in dict.fromkeys(view.backbone for view in work.views):
            found |= pretrained(name, name, self.weights)
            if self.reads_text(name, task):
                found[f"text of {name}"] = self.captions(task, name, self.weights)
        return found | (pretrained("tuning", self.tuning.backbone, self.tuning.weights) if work.small else {})

    def check(self, task: Task) -> None:
        checks.image_size(self, task, self.backbones(task)[0])
        super().check(task)
        self.require(bool(self.decays), "needs at least one of decays")
        self.require(self.folds >= 2, "needs at least two folds")
        for tuning in filter(None, (self.tuning, self.low_rank)):
            self.require(
                tuning.augmentation == Tuning.augmentation,
                f"takes {tuning.name}'s augmentation from its own setting, augmentations",
            )
        for run, part in self.work(task).runs():
            run.check(part)


def _tempered(model: Model, scale: float) -> Model:
    head = jax.tree.map(lambda array: np.float32(scale) * array, model.params["head"])
    return Model(model.spec, model.params | {"head": head}, model.stats)
