"""ERM++: "An Improved Baseline for Domain Generalization" (Teterwak et al., 2023).

ERM with batch norm training, where the head first trains alone with an optimiser of its own, and the
model is the moving average of sma.py. This is DomainBed's one-pass version, without the optional
retraining on all source data. DomainBed starts from `weights="timm/resnet50.ram_in1k"`, and also runs
each batch through the averaged model; here its statistics are averaged like its weights. Needs no domain
labels.
"""

from typing import Any, ClassVar, Literal

import jax
from jax import Array

from dgjax.algorithms import optimizers
from dgjax.algorithms.erm import ERM
from dgjax.algorithms.gradient import Moment
from dgjax.algorithms.interface import Batch, Learner, Metrics, State, Task
from dgjax.algorithms.search import LogUniform
from dgjax.algorithms.sma import averaged
from dgjax.algorithms.supervised import Supervised
from dgjax.model import Tree
from dgjax.settings import Count, Positive, Whole


class ERMPlusPlus(ERM):
    name = "erm_plus_plus"
    averages = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"head_lr": LogUniform(-5, -3.5)}

    head_steps: Whole = 501
    head_lr: Positive = 5e-5
    average_from: Count = 600
    batch_norm: Literal["frozen", "train"] = "train"

    def update(self, task: Task, state: State, batch: Batch, now: Moment, lr: Array) -> tuple[State, Metrics]:
        def phase(name: str, lr: Array | float) -> tuple[State, Metrics]:
            grads, loss = self.gradient(self.loss, task, state, batch, now)
            params, moved = optimizers.descend(
                self._phases()[name], state.optimizer[name], state.params, grads, lr
            )
            after = State(state.step, params, self.stats_after(loss, state), state.optimizer | {name: moved})
            return after, {"loss": loss.value}

        return jax.lax.cond(
            now.step < self.head_steps, lambda: phase("head", self.head_lr), lambda: phase("all", lr)
        )

    def _phases(self) -> dict[str, Any]:
        plain = optimizers.direction(self.optimizer, self.weight_decay)
        return {"head": optimizers.freeze(plain, lambda path: path[0] != "head"), "all": self.direction()}

    def initial_optimizer(self, params: Tree) -> Any:
        return {name: optimizer.init(params) for name, optimizer in self._phases().items()}

    def learner(self, task: Task) -> Learner:
        return averaged(super().learner(task), self.average_from)
