"""ERM++: "An Improved Baseline for Domain Generalization" (Teterwak et al., 2023).

ERM with batch norm training, where the head first trains alone with an optimiser of its own, and the
model is the moving average of sma.py. This is DomainBed's one-pass version, without the optional
retraining on all source data. DomainBed starts from `weights="timm/resnet50.ram_in1k"`, and also runs
each batch through the averaged model; here its statistics are averaged like its weights. Needs no domain
labels.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import optax
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import StepContext, direction
from dgjax.algorithms.core.interface import Batch, Learner, Metrics, State, Task
from dgjax.algorithms.core.milestones import Milestone, in_steps
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.algorithms.erm import ERM
from dgjax.algorithms.sma import averaged
from dgjax.runtime.settings import Positive


class ERMPlusPlus(ERM):
    name = "erm_plus_plus"
    title = "ERM++"
    averages = True
    milestones: ClassVar[Mapping[str, int]] = {**ERM.milestones, "head_steps": 1, "average_from": 0}
    search: ClassVar[dict[str, Any]] = Supervised.search | {"head_lr": LogUniform(-5, -3.5)}

    head_steps: Milestone = 501 / 5001
    head_lr: Positive = 5e-5
    average_from: Milestone = 0.12
    batch_norm: Literal["frozen", "train"] = "train"

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        return jax.lax.cond(
            ctx.step < self.head_steps,
            lambda: self.descend(task, state, batch, ctx, self.head_lr, optimizer="head"),
            lambda: self.descend(task, state, batch, ctx, lr, optimizer="all"),
        )

    def optimizers(self) -> dict[str, optax.GradientTransformation]:
        plain = optimizers.direction(self.optimizer, self.weight_decay)
        return {"head": optimizers.freeze(plain, lambda path: path[0] != "head"), "all": direction(self)}

    def learner(self, task: Task) -> Learner:
        return averaged(super().learner(task), in_steps(self.average_from, self.plan(task).steps))
