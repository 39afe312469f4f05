"""The recommended recipe: the best of a few linear heads on frozen backbones, by held-out sources.

A candidate is a backbone, in colour or in grey, an L2 penalty, and whether that pulls the head towards the
zero-shot one. Each is fitted on a sample with one source left out, in turn, and scored on that source. The
one with the least cross-entropy there is fitted on all sources, at the temperature that those scores call
for. Every source weighs the same, and with `balance` every class does.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dgjax.algorithms.core.estimate import estimate
from dgjax.algorithms.core.gradient import initial_backbone, pretrained
from dgjax.algorithms.core.interface import Parents, Task
from dgjax.algorithms.core.solver import Embed, Features, FrozenEncoder, Solution
from dgjax.algorithms.zero_shot import Prompted
from dgjax.model import Model, Spec, linear
from dgjax.model.linear import Examples, Head
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, Positive, WeightsSource
from dgjax.runtime.words import listed
from dgjax.scoring.predictions import Predictions, concatenate

MOST_FOLDS = 8  # more sources than that are held out several at a time
GROUP_FOLDS = 3  # for held-out sources that share many of their groups with the others


class Candidate(NamedTuple):
    view: Spec
    decay: float
    anchored: bool

    def describe(self) -> dict[str, Any]:
        return {
            "backbone": self.view.backbone,
            "colour": "grey" if self.view.grey else "RGB",
            "L2 penalty": self.decay,
            "towards": "zero-shot" if self.anchored else "zero",
        }


class Recipe(Prompted, FrozenEncoder):
    name = "recipe"
    revision = 2

    backbone: str = "dinov2_small_concat,siglip_b16"  # those to choose among
    weights: WeightsSource = "default"  # others are the first backbone's, which is then the only one
    grey: bool = True  # whether to try the first backbone on grey images too
    decays: tuple[Positive, ...] = (0.1, 1.0, 10.0)
    balance: bool = True
    sample: Count = 400  # images of each source to choose on
    all_images: bool | None = None  # fit on the validation images too. By default, if there is no target

    def solve(self, task: Task, parents: Parents, embed: Embed) -> Solution:
        held_out, scales = {}, {}
        for view, sample in self.views(task).items():
            sources = embed(self.encoder(view, task, parents), sample)
            for candidate in self.candidates(view, task):
                tables = self.cross_validate(candidate, sources, parents)
                scale = scales[candidate] = self.inverse_temperature(tables)
                held_out[candidate] = [dataclasses.replace(t, logits=scale * t.logits) for t in tables]
        losses = np.array([[self.loss(table) for table in tables] for tables in held_out.values()])
        best = list(held_out)[losses.mean(1).argmin()]

        card = {"chosen": best.describe() | {"resize": best.view.resize, "temperature": 1 / scales[best]}}
        card |= estimate(task.sources, [each.describe() for each in held_out], [*held_out.values()], losses)
        unseen = concatenate(held_out[best]) if len(task.sources) > 1 else None
        encoder = self.encoder(best.view, task, parents)
        sources = embed(encoder, None)

        def fitted(sources: Sequence[Features]) -> Model:
            head = jax.tree.map(lambda x: np.float32(scales[best]) * x, self.fit(best, sources, parents))
            return Model(best.view, encoder.params | {"head": head}, encoder.stats)

        model = fitted([source.take(~source.validation) for source in sources])
        if self.all_images:
            return Solution(fitted(sources), card | {"trained_on_validation": True}, unseen, validated=model)
        return Solution(model, card, unseen)

    def cross_validate(
        self, candidate: Candidate, sources: Sequence[Features], parents: Parents
    ) -> list[Predictions]:
        """Each source under heads that saw neither it nor its groups. A lone one has only its validation."""
        classes = candidate.view.classes
        if len(sources) == 1:
            (source,) = sources
            head = self.fit(candidate, [source.take(~source.validation)], parents)
            held = source.take(source.validation)
            return [tabulate(classes, held, linear.logits(head, held.z))]
        logits = [np.zeros((len(source.z), len(classes)), np.float32) for source in sources]
        for train, scored in folds(sources):
            head = self.fit(candidate, train, parents)
            for i, rows in scored.items():
                logits[i][rows] = linear.logits(head, sources[i].z[rows])
        return [tabulate(classes, *pair) for pair in zip(sources, logits, strict=True)]

    def fit(self, candidate: Candidate, sources: Sequence[Features], parents: Parents) -> Head:
        z = np.concatenate([source.z for source in sources])
        labels = [source.labels for source in sources]
        bias = np.zeros(len(candidate.view.classes), np.float32)
        kernel = np.zeros((z.shape[1], len(bias)), np.float32)
        if candidate.anchored:
            kernel = parents[f"text of {candidate.view.backbone}"].params["kernel"]
        start = {"kernel": kernel, "bias": bias}
        return linear.fit(
            Examples(z, np.concatenate(labels)), self.sample_weights(labels), candidate.decay, start
        )

    def sample_weights(self, labels: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([linear.sample_weights(own, self.balance) for own in labels]) / len(labels)

    def inverse_temperature(self, tables: Sequence[Predictions]) -> float:
        every = concatenate(tables)
        weights = self.sample_weights([table.label_numbers for table in tables])
        return linear.inverse_temperature(every.logits, every.label_numbers, weights)

    def loss(self, table: Predictions) -> float:
        labels = table.label_numbers
        return linear.cross_entropy(table.logits, labels, self.sample_weights([labels]))

    def candidates(self, view: Spec, task: Task) -> list[Candidate]:
        anchors = (False, True) if self.reads_text(view.backbone, task) else (False,)
        return [Candidate(view, decay, anchored) for anchored in anchors for decay in self.decays]

    def views(self, task: Task) -> Mapping[Spec, int]:
        """With many sources each gives fewer images, and with many classes more."""
        views = [self.view(task, name) for name in self.backbones(task)]
        if self.grey:
            views.append(dataclasses.replace(views[0], grey=True))
        return dict.fromkeys(views, max(self.sample * 5 // max(len(task.sources), 5), 5 * len(task.classes)))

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

    def encoder(self, view: Spec, task: Task, parents: Parents) -> Model:
        params, stats = initial_backbone(jax.random.key(0), view.backbone, task, parents.get(view.backbone))
        return Model(view, {"encoder": params}, {"encoder": stats})

    def parents(self, task: Task) -> Mapping[str, Any]:
        found: dict[str, Any] = {}
        for name in self.backbones(task):
            found |= pretrained(name, name, self.weights)
            if self.reads_text(name, task):
                found[f"text of {name}"] = self.captions(task, name, self.weights)
        return found

    def check(self, task: Task) -> None:
        super().check(task)
        self.require(bool(self.decays), "needs at least one of decays")


def folds(sources: Sequence[Features]) -> Iterator[tuple[list[Features], dict[int, np.ndarray]]]:
    """What to fit on, and which rows of which sources to score. No source or group is on both sides.

    If leaving out every shared group would cost too much of the other sources, the held-out images are
    scored in parts, and each part costs only its own groups.
    """
    count = min(len(sources), MOST_FOLDS)
    for fold in range(count):
        held = {i: source.groups for i, source in enumerate(sources) if i % count == fold}
        others = [source for i, source in enumerate(sources) if i not in held]
        groups = np.unique(np.concatenate([*held.values()]))
        their_groups = np.concatenate([source.groups for source in others])
        parts = GROUP_FOLDS if np.isin(their_groups, groups).mean() > 1 / GROUP_FOLDS else 1
        shared_first = groups[np.argsort(~np.isin(groups, their_groups), kind="stable")]
        for part in range(min(parts, len(groups))):
            scored = shared_first[part::parts]
            train = [source.take(~np.isin(source.groups, scored)) for source in others]
            rows = {i: np.isin(own, scored) for i, own in held.items()}
            yield [source for source in train if len(source.z)], rows


def tabulate(classes: Sequence[str], source: Features, logits: np.ndarray) -> Predictions:
    return Predictions.of(classes, logits, groups=source.groups, labels=np.array(classes)[source.labels])
