"""SMA: the simple moving average of "Ensemble of Averages" (Arpit et al., 2022).

From update `start` on, the model is the uniform mean of the weights and statistics after updates
start − 1, …, t. Validation and selection see that average. It never feeds back into training.
"""

from collections.abc import Mapping
from typing import ClassVar

from jax import Array

from dgjax.algorithms.core.interface import Batch, Learner, Metrics, Parents, State, Task, Weights
from dgjax.algorithms.core.milestones import Milestone, in_steps
from dgjax.algorithms.core.wrapper import Wrapper, running_mean, unwrapped
from dgjax.model import Model


class SMA(Wrapper):
    name = "sma"
    milestones: ClassVar[Mapping[str, int]] = {"start": 0}

    start: Milestone = 0.02

    def learner(self, task: Task) -> Learner:
        return averaged(self.base.learner(task), in_steps(self.start, self.base.plan(task).steps))


def averaged(inner: Learner, start: int) -> Learner:
    def init(key: Array, parents: Parents) -> State:
        state = inner.init(key, parents)
        return state._replace(memory=(state.memory, Weights(state.params, state.stats)))

    def step(key: Array, state: State, parents: Parents, batch: Batch) -> tuple[State, Metrics]:
        live, metrics = inner.step(key, unwrapped(state), parents, batch)
        count = live.step - max(start, 1) + 2
        average = running_mean(state.memory[1], Weights(live.params, live.stats), count)
        return live._replace(memory=(live.memory, average)), metrics

    def readout(state: State, parents: Parents) -> Model:
        return inner.readout(unwrapped(state)._replace(**state.memory[1]._asdict()), parents)

    return inner._replace(init=init, step=step, readout=readout)
