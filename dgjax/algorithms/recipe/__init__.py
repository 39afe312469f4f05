"""The recommended recipe: the best of a few frozen and fine-tuned networks, by held-out sources.

1. Linear heads on frozen backbones are tried, with each source held out in turn (heads.py).
2. Unless the best is nearly perfect, it is compared with fine-tuned networks (finalists.py).
   If neither is clearly better, they are averaged.
3. The winner is made from all sources, and calibrated on its held-out predictions.

trials.py has the rule that chooses, and budget.py the time limit.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from dgjax.algorithms.core import checks, cost
from dgjax.algorithms.core.folds import Fold, held_sources
from dgjax.algorithms.core.gradient import Augmentation, initial_backbone, pretrained
from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.solver import FrozenEncoder, Sample, Solution, SolverContext, Workload
from dgjax.algorithms.recipe import heads
from dgjax.algorithms.recipe.budget import Budget
from dgjax.algorithms.recipe.finalists import averaged, final_round, scaled
from dgjax.algorithms.recipe.heads import Head
from dgjax.algorithms.recipe.trials import Trial, choose, expected, mean_of, ranking
from dgjax.algorithms.recipe.tuning import LowRank, Tuning
from dgjax.algorithms.zero_shot import Prompted
from dgjax.model import Model
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, Positive, WeightsSource
from dgjax.runtime.words import listed
from dgjax.scoring.predictions import concatenate

# Of a head's balanced accuracy, adjusted for chance.
NEARLY_PERFECT = 0.9
WEAK = 0.5
SMALL_IMAGE = 0.6  # of the image size. Smaller images are also tried at half that size


class Recipe(Prompted, FrozenEncoder):
    name = "recipe"
    revision = 4

    backbone: str = "dinov2_small_concat,siglip_b16"  # the frozen ones to choose among
    weights: WeightsSource = "default"  # others are the first backbone's, which is then the only one
    grey: bool = True  # whether to try the first backbone on grey images too
    decays: tuple[Positive, ...] = (0.1, 1.0, 10.0)
    balance: bool = True
    sample: Count = 400  # images of each source to choose on
    stop_early: bool = True  # embed no more images once twice as many have not helped
    all_images: bool | None = None  # fit a head on the validation images too. By default, with no target

    fine_tune: bool | None = None  # by default, unless it was given one backbone, or weights
    tuning: Tuning = Tuning()
    tuning_size: Count = 112  # or the data's, if that is less and the network takes it
    low_rank: LowRank | None = None  # on the best frozen backbone
    augmentations: tuple[Augmentation, ...] = ("stain_zoom",)  # each network gets a run with each
    folds: Count = 2  # for fine-tuned candidates

    minutes: Positive | None = None
    gflops: Positive = 150.0  # the speed that `minutes` assumes: about that of two cores

    def solve(self, task: Task, parents: Parents, ctx: SolverContext) -> Solution:
        budget = self.budget(task)
        sample = max(budget.encoders.values())
        contenders, dropped = heads.contenders(self.heads(budget, parents, ctx.image_side()), sample, ctx)
        trials = heads.tried(contenders, sample, ctx)
        best = choose([*trials])
        head = trials[best]
        where = "held-out sources" if len(task.sources) > 1 else "validation images and shifted copies"
        tables = {f"Heads on {where}": ranking([*trials])}
        if dropped:
            tables["Encoders that were clearly behind on a small sample"] = ranking(dropped)

        def finished(solution: Solution, winner: Trial, rivals: Sequence[Trial]) -> Solution:
            inputs = {"image_size": solution.model.spec.image_size, "resize": solution.model.spec.resize}
            chosen = {**winner.description, **inputs, "temperature": 1 / winner.scale}
            card: dict[str, Any] = {"tables": tables, "chosen": chosen}
            card["expected"] = expected(task.sources, rivals)
            if solution.validated:
                card["trained_on_validation"] = True
            held_out = concatenate([*winner.tables.values()]) if len(task.sources) > 1 else None
            return _mapped(solution, lambda model: scaled(model, winner.scale))._replace(
                card=card, held_out=held_out
            )

        if best.adjusted_accuracy >= NEARLY_PERFECT or not budget.fine_tunings(head.encoder.spec):
            return finished(self.fitted(head, sample, task, ctx), best, [*trials])
        frozen, rivals = final_round(head, best.adjusted_accuracy < WEAK, budget, sample, ctx)
        tuned = choose([*rivals])
        tables[f"Finalists on {where}"] = ranking([frozen, *rivals])
        if frozen.leads(tuned):
            return finished(self.fitted(head, sample, task, ctx), best, [*trials])
        network = rivals[tuned].model()
        if tuned.leads(frozen):
            return finished(Solution(network), tuned, [frozen, *rivals])
        both = mean_of(frozen, tuned)
        tables[f"Finalists on {where}"] = ranking([frozen, *rivals, both])
        network = scaled(network, tuned.scale)
        solution = self.fitted(head, sample, task, ctx)
        solution = _mapped(solution, lambda model: averaged(scaled(model, frozen.scale), network))
        return finished(solution, both, [both])

    def heads(self, budget: Budget, parents: Parents, image_side: float) -> list[Head]:
        """In the order of preference: a backbone that reads text first, and then the smaller image size."""
        task = budget.task
        half = task.image_size // 2
        found = []
        for spec in budget.encoders:
            backbone = get_backbone(spec.backbone)
            weights = initial_backbone(jax.random.key(0), spec.backbone, task, parents.get(spec.backbone))
            text = parents.get(f"text of {spec.backbone}")
            anchors = (text.params["kernel"], None) if text else (None,)
            halves = (
                image_side <= SMALL_IMAGE * task.image_size and backbone.patch > 1 and backbone.takes(half)
            )
            for size in (half, task.image_size) if halves else (task.image_size,):
                sized = dataclasses.replace(spec, image_size=size)
                encoder = Model(sized, {"encoder": weights.params}, {"encoder": weights.stats})
                found += [
                    Head(encoder, decay, anchor, self.balance) for anchor in anchors for decay in self.decays
                ]
        return sorted(found, key=lambda head: not get_backbone(head.encoder.spec.backbone).reads_text)

    def fitted(self, head: Head, sample: int, task: Task, ctx: SolverContext) -> Solution:
        """The head on all sources. With `balance`, a rare class brings up to an equal share of images."""
        sizes = cost.whole_sources(task)
        most = heads.enough_images(head, sample, sizes, ctx) if self.stop_early else None
        per_class = most // len(task.classes) if most and self.balance else heads.LEAST_PER_CLASS
        images = Sample(most, per_class)
        sources = ctx.embed(head.encoder, images)
        on_training_part = head.fit(Fold().train(sources))
        if self.all_images:
            return Solution(head.fit(sources), validated=on_training_part, sample=images)
        return Solution(on_training_part, sample=images)

    def budget(self, task: Task) -> Budget:
        """With many sources each gives fewer images to choose on, and with many classes more."""
        encoders = [self.encoder(task, name) for name in self.backbones(task)]
        if self.grey:
            encoders.append(dataclasses.replace(encoders[0], grey=True))
        sample = max(self.sample * 5 // max(len(task.sources), 5), heads.LEAST_PER_CLASS * len(task.classes))
        low_rank = self.low_rank and dataclasses.replace(self.low_rank, weights=self.weights)
        size = min(self.tuning_size, max(task.image_size, get_backbone(self.tuning.backbone).min_size))
        tunings = self.runs(self.tuning, task)
        most = Budget(
            task, dict.fromkeys(encoders, sample), tunings, size, self.runs(low_rank, task), self.folds
        )
        if self.minutes is None:
            return most
        budgets = [*most.shrinking()]
        fitting = [budget for budget in budgets if budget.minutes(self.gflops) <= self.minutes]
        self.require(
            bool(fitting),
            f"needs more time for these images. Set minutes to at least "
            f"{math.ceil(budgets[-1].minutes(self.gflops))}, or raise gflops on a machine that is quicker "
            f"than {self.gflops:g} GFLOP/s",
        )
        return fitting[0]

    def runs(self, tuning: Tuning | None, task: Task) -> tuple[Tuning, ...]:
        """One for each augmentation, or none if nothing is to be fine-tuned."""
        free_to_choose = len(self.named) > 1 and self.weights == "default"
        if tuning is None or not (free_to_choose if self.fine_tune is None else self.fine_tune):
            return ()
        balanced = self.balance and tuning.balanced_batches
        run = dataclasses.replace(tuning.sized(task), balanced_batches=balanced)
        kinds = dict.fromkeys(self.augmentations)
        return tuple(dataclasses.replace(run, augmentation=kind) for kind in kinds)

    def workload(self, task: Task) -> Workload:
        budget = self.budget(task)
        fits = [(sum(task.sizes), max(spec.width for spec in budget.encoders))]
        for spec, most in budget.encoders.items():
            count = len(self.decays) * (2 if self.reads_text(spec.backbone, task) else 1)
            for held in held_sources(len(task.sources), heads.MOST_FOLDS):
                examples = sum(min(size, most) for i, size in enumerate(task.sizes) if i not in held)
                fits += [(examples, spec.width)] * count
        return Workload(budget.encoders, budget.runs(), fits, budget.outline(), self.warnings(task))

    def for_deployment(self) -> "Recipe":
        return dataclasses.replace(self, all_images=True) if self.all_images is None else self

    def warnings(self, task: Task) -> Sequence[str]:
        kept = self.backbones(task)
        why = "its patches do not divide the image" if self.weights == "default" else "weights were given"
        warnings = [f"leaves out {name}, as {why}" for name in self.named if name not in kept]
        if self.nameless(task) and any(get_backbone(name).reads_text for name in kept):
            warnings.append(
                f"leaves out its zero-shot candidates, as the classes {listed(self.nameless(task))} tell a "
                "text model nothing. To try them, give algorithm.descriptions"
            )
        return warnings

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
        budget = self.budget(task)
        found: dict[str, Any] = {}
        for name in dict.fromkeys(spec.backbone for spec in budget.encoders):
            found |= pretrained(name, name, self.weights)
            if self.reads_text(name, task):
                found[f"text of {name}"] = self.captions(task, name, self.weights)
        if budget.tunings:
            found |= pretrained("tuning", self.tuning.backbone, self.tuning.weights)
        return found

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
        for run, its_task in self.budget(task).runs():
            run.check(its_task)


def _mapped(solution: Solution, change: Callable[[Model], Model]) -> Solution:
    validated = solution.validated and change(solution.validated)
    return solution._replace(model=change(solution.model), validated=validated)
