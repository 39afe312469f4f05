"""MetaReg: "Towards Domain Generalization using Meta-Regularization" (Balaji et al., 2018).

    loss = cross-entropy + Σ φ_k · |θ_k|,   over the head's weights θ

An earlier stage learns φ. It trains one encoder under a head for each source. At each step a copy of one
source's head takes a few penalised steps on that source, and φ moves to lower the copy's loss on another.

This rests on the paper's abstract and a summary of it. The inner steps, which share one batch, and the
defaults are ours. φ starts at 0, and nothing keeps it positive.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, Plan, State, Task
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised, handed_down
from dgjax.model import Model, Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, NonNegative, Positive


def penalty(phi: Array, kernel: Array) -> Array:
    return jnp.sum(phi * jnp.abs(kernel))


class MetaRegStage(Supervised):
    needs_domains = True

    batch_size: Count = 24
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3


class Regulariser(MetaRegStage):
    name = "regulariser"
    stands_alone = False

    inner_steps: Count = 3
    inner_lr: Positive = 1e-3

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        labels = batch.labels
        own = net.params["heads"]
        risk = cross_entropy(jax.vmap(heads.mlp, (0, 1), 1)(own, z), labels)

        a, b = jax.random.permutation(ctx.key, labels.shape[1])[:2]
        z, head = jax.lax.stop_gradient((z, jax.tree.map(lambda stacked: stacked[a], own["dense0"])))

        def penalised(head: Tree) -> Array:
            return cross_entropy(heads.dense(head, z[:, a]), labels[:, a]) + penalty(
                net.params["phi"], head["kernel"]
            )

        for _ in range(self.inner_steps):
            head = optax.tree.add_scale(head, -self.inner_lr, jax.grad(penalised)(head))
        transfer = cross_entropy(heads.dense(head, z[:, b]), labels[:, b])
        return Loss(risk + transfer, net, {"risk": risk, "transfer": transfer})

    def extra_params(self, key: Array, task: Task) -> Tree:
        shape = self.spec(task).width, len(task.classes)
        return {"heads": heads.init_mlps(key, len(task.sources), shape), "phi": jnp.zeros(shape)}

    def rate(self, path: tuple[str, ...]) -> float:
        return self.head_rate if path[0] == "heads" else super().rate(path)

    def read_out(self, task: Task, state: State, parents: Parents) -> Model:
        return Model(self.spec(task), state.params, state.stats)

    def plan(self, task: Task) -> Plan:
        """Only φ is wanted, so there is nothing to validate."""
        return dataclasses.replace(super().plan(task), validate_at=(), score=None)


class MetaReg(MetaRegStage):
    name = "meta_reg"
    search: ClassVar[dict[str, Any]] = Supervised.search | {"penalty_weight": LogUniform(-1, 1)}

    regulariser: Regulariser | None = None  # None is its defaults on this backbone
    penalty_weight: NonNegative = 1.0

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = net.logits(batch)
        risk = cross_entropy(logits, batch.labels)
        learned = penalty(ctx.parents["regulariser"].params["phi"], net.params["head"]["kernel"])
        return Loss(risk + self.penalty_weight * learned, net, {"risk": risk, "penalty": learned})

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {**super().parents(task), "regulariser": handed_down(self, self.regulariser or Regulariser())}

    def check(self, task: Task) -> None:
        super().check(task)
        backbone = self.parents(task)["regulariser"].backbone
        self.require(
            backbone == self.backbone, f"needs its regulariser on {self.backbone}, not on {backbone}"
        )
