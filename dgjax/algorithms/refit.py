"""The control for any mask: a finished model keeps its features, and its head trains again.

    loss = cross-entropy(head(features(x)), y)

A mask also re-weighs frozen features after training, so it earns its second backbone only by beating
this. The head starts from the base's, and sees the pooled sources without augmentation, as DISPEL's
generator does. Needs no domain labels.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from jax import Array

from dgjax.algorithms.core.gradient import Augmentation, Gradient, Loss, StepContext
from dgjax.algorithms.core.interface import Algorithm, Batch, Parents, Task, Weights, spec_of
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.erm import ERM
from dgjax.model import Model, Spec, Tree
from dgjax.runtime.settings import Count, Positive


class Refit(Gradient):
    name = "refit"
    title = "Refitted head"
    search: ClassVar[dict[str, Any]] = {"lr": LogUniform(-4, -2)}

    base: Algorithm | Model = ERM()
    steps: Count = 1000
    batch_size: Count = 128  # in all, from the pooled sources
    lr: Positive = 1e-3
    augmentation: Augmentation = "none"
    eval_every: Count = 100

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        inputs, labels = merge(batch)
        return Loss(cross_entropy(net.model(inputs).logits, labels), net)

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        return Weights({"head": parents["base"].params["head"]}, {})

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        return Model(self.spec(task), parents["base"].params | params, parents["base"].stats)

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {"base": self.base}

    def spec(self, task: Task) -> Spec:
        return spec_of(self.base, task)

    def frozen(self, path: tuple[str, ...]) -> bool:
        return path[0] != "head"

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        return task.pooled
