"""Stage 1 of LRDG (see lrdg.py): a classifier F_i that works on source i and on no other.

    loss = cross-entropy(F_i(x), y) + λ₁ · uncertainty(F_i(x′))

with x from source i and x′ from the other sources, pooled. The paper adds the *entropy* to a loss that
it minimises; its text and its code maximise it, and so does this.
"""

import dataclasses
import functools
from typing import Literal

from dgjax.algorithms import optimizers
from dgjax.algorithms.gradient import Augmentation, Loss, Moment
from dgjax.algorithms.interface import Batch, Plan, Task, Validation
from dgjax.algorithms.losses import cross_entropy, least_likely, negative_entropy
from dgjax.algorithms.network import Network
from dgjax.algorithms.supervised import Supervised
from dgjax.settings import Count, NonNegative, Positive, Whole

Uncertainty = Literal["entropy", "least_likely"]
UNCERTAINTIES = {"entropy": negative_entropy, "least_likely": least_likely}


class LRDGStage(Supervised):
    """The settings that the authors' code uses in both stages."""

    needs_domains = True

    uncertainty: Uncertainty = "entropy"
    steps: Whole = 0  # 0 trains for `epochs` instead
    epochs: Count
    backbone: str = "resnet18"
    head_bias: bool = False
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 1e-4
    augmentation: Augmentation = "lrdg"
    replacement: bool = False

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        return task.separately

    def length(self, task: Task) -> int:
        """An epoch ends with the shortest stream of images."""
        shortest = min(sum(task.sizes[source] for source in group) for group in self.groups(task))
        return self.steps or self.epochs * max(shortest // self.batch_size, 1)


class DomainSpecific(LRDGStage):
    name = "domain_specific"

    domain: str = ""  # LRDG fills this in, once for each source
    lambda1: NonNegative = 1.0
    epochs: Count = 1000
    batch_size: Count = 200  # from its own source, and as many from the others

    def loss(self, net: Network, batch: Batch, now: Moment) -> Loss:
        z, net = net.embed_each(batch)
        logits = net.classify(z)
        own = cross_entropy(logits[:, 0], batch.labels[:, 0])
        others = UNCERTAINTIES[self.uncertainty](logits[:, 1])
        return Loss(own + self.lambda1 * others, net, {"classification": own, "uncertainty": others})

    def score(self, task: Task, validation: Validation) -> float:
        """Minus the entropy form of the loss, on validation. Mean accuracy would reward the opposite."""
        (own,), others = self.groups(task)
        entropy = sum(validation.entropy[source] for source in others) / len(others)
        return self.lambda1 * entropy - validation.loss[own]

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        own = task.sources.index(self.domain)
        return (own,), tuple(source for source in range(len(task.sources)) if source != own)

    def plan(self, task: Task) -> Plan:
        score = functools.partial(self.score, task) if self.selection == "validation" else None
        return dataclasses.replace(super().plan(task), groups=self.groups(task), score=score)

    def check(self, task: Task) -> None:
        super().check(task)
        sources = ", ".join(task.sources)
        self.require(self.domain in task.sources, f"needs a domain among {sources}, not {self.domain!r}")
