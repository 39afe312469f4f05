"""SWAD: "Domain Generalization by Seeking Flat Minima" (Cha et al., 2021).

The weights after every step are averaged into segments, each closed by a validation of the live model.
The result is the mean of the segments in the valley of the validation loss, and training stops when
the loss has left it. This is the rule that the paper states. The authors' code can also let in two
segments from before the valley, and counts some twice.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dgjax.algorithms.core.interface import Batch, Learner, Metrics, Parents, Plan, State, Task, Validation
from dgjax.algorithms.core.milestones import in_steps
from dgjax.algorithms.core.search import OneOf
from dgjax.algorithms.core.wrapper import Wrapper, running_mean, unwrapped
from dgjax.model import Model, Tree
from dgjax.runtime.settings import Count, Fraction, NonNegative, Whole


class Segments(NamedTuple):
    open: Tree  # the mean since the last validation
    opened: Array  # the step of that validation
    recent: Tree  # segment k is at position k mod end_patience
    losses: Array
    closed: Array
    average: Tree


class SWAD(Wrapper):
    name = "swad"
    search: ClassVar[dict[str, Any]] = {"tolerance": OneOf((0.2, 0.3))}

    start_patience: Count = 3  # N_s
    end_patience: Count = 6  # N_e
    tolerance: NonNegative = 0.3  # r
    segment_steps: Count | Fraction = 100  # or a share of the run; in place of the base's eval_every
    refresh_steps: Whole = 500  # batches that re-estimate batch norm's statistics, if the base trains them

    def valley(self, losses: Sequence[float]) -> tuple[range, bool]:
        """The segments to average, given the losses so far, and whether training should stop."""
        n_s = self.start_patience
        n_e = self.end_patience
        start = next((k for k in range(len(losses) - n_s + 1) if losses[k] == min(losses[k : k + n_s])), None)
        if start is None:
            return range(0), False
        threshold = (1 + self.tolerance) * sum(losses[start : start + n_s]) / n_s
        end = next(
            (j for j in range(start + 1, len(losses)) if min(losses[j : j + n_e]) > threshold), len(losses)
        )
        return range(start, end), end + n_e <= len(losses)

    def learner(self, task: Task) -> Learner:
        inner = self.base.learner(task)
        if self._refreshes(task):
            return refreshed(inner, self.refresh_steps)

        def init(key: Array, parents: Parents) -> State:
            state = inner.init(key, parents)
            recent = jax.tree.map(lambda p: jnp.zeros((self.end_patience, *p.shape)), state.params)
            losses = jnp.zeros(len(self.plan(task).validate_at))
            segments = Segments(state.params, state.step, recent, losses, state.step, state.params)
            return state._replace(memory=(state.memory, segments))

        def step(key: Array, state: State, parents: Parents, batch: Batch) -> tuple[State, Metrics]:
            live, metrics = inner.step(key, unwrapped(state), parents, batch)
            segments = state.memory[1]
            mean = running_mean(segments.open, live.params, live.step - segments.opened)
            return live._replace(memory=(live.memory, segments._replace(open=mean))), metrics

        def readout(state: State, parents: Parents) -> Model:
            return inner.readout(unwrapped(state)._replace(params=state.memory[1].average), parents)

        def live(state: State, parents: Parents) -> Model:
            return inner.readout(unwrapped(state), parents)

        return inner._replace(init=init, step=step, readout=readout, watched=live, review=self._review)

    def _review(self, state: State, validation: Validation) -> tuple[State, bool]:
        segments = _close(state.memory[1], state.step, np.mean(validation.loss))
        losses = np.asarray(segments.losses)[: int(segments.closed)].tolist()
        added, _ = self.valley(losses[:-1])
        wanted, stop = self.valley(losses)
        # Until there is a valley, the last segment stands in for it.
        for count, k in list(enumerate(wanted or [len(losses) - 1], 1))[len(added) :]:
            segments = _add(segments, k % self.end_patience, count)
        return state._replace(memory=(state.memory[0], segments)), stop

    def plan(self, task: Task) -> Plan:
        plan = dataclasses.replace(self.base.plan(task), score=None)
        if self._refreshes(task):
            steps = self.refresh_steps  # their gradients go unused, and are never computed
            return dataclasses.replace(plan, steps=steps, validate_at=(steps,), passes=plan.passes / 3)
        segment = max(in_steps(self.segment_steps, plan.steps), 1)
        closings = (*range(segment, plan.steps, segment), plan.steps)
        return dataclasses.replace(plan, validate_at=closings)

    def parents(self, task: Task) -> Mapping[str, Any]:
        """Re-estimating statistics is a stage of its own, after the one that averages."""
        average = {"average": dataclasses.replace(self, refresh_steps=0)} if self._refreshes(task) else {}
        return {**self.base.parents(task), **average}

    def _refreshes(self, task: Task) -> bool:
        trains_statistics = self.base.batch_norm == "train" or self.spec(task).mapper is not None
        return trains_statistics and self.refresh_steps > 0

    def check(self, task: Task) -> None:
        super().check(task)
        self.require(
            self.start_patience <= self.end_patience, "needs a start_patience of at most end_patience"
        )
        self.require(
            self.spec(task).members == 1 or not self._refreshes(task),
            f"cannot re-estimate the statistics of {self.base.name}'s encoders. "
            "Set refresh_steps=0, or batch_norm=frozen",
        )


@jax.jit
def _close(segments: Segments, step: Array, loss: float) -> Segments:
    k = segments.closed
    recent = jax.tree.map(lambda ring, mean: ring.at[k % len(ring)].set(mean), segments.recent, segments.open)
    return segments._replace(opened=step, recent=recent, losses=segments.losses.at[k].set(loss), closed=k + 1)


@jax.jit
def _add(segments: Segments, position: int, count: int) -> Segments:
    segment = jax.tree.map(lambda ring: ring[position], segments.recent)
    return segments._replace(average=running_mean(segments.average, segment, count))


def refreshed(inner: Learner, steps: int) -> Learner:
    """Runs training batches through the averaged weights, and keeps only the statistics.

    They are averaged over the last half of the steps, by when the live model's are forgotten.
    """

    def init(key: Array, parents: Parents) -> State:
        state = inner.init(key, parents)
        average = parents["average"]
        params = {part: average.params.get(part, weights) for part, weights in state.params.items()}
        stats = {part: average.stats.get(part, own) for part, own in state.stats.items()}
        return state._replace(params=params, stats=stats, memory=(state.memory, stats))

    def step(key: Array, state: State, parents: Parents, batch: Batch) -> tuple[State, Metrics]:
        after, metrics = inner.step(key, unwrapped(state), parents, batch)
        mean = running_mean(state.memory[1], after.stats, after.step - steps // 2)
        return state._replace(step=after.step, stats=after.stats, memory=(state.memory[0], mean)), metrics

    def readout(state: State, parents: Parents) -> Model:
        model = inner.readout(unwrapped(state)._replace(stats=state.memory[1]), parents)
        return Model(model.spec, parents["average"].params, model.stats)

    return inner._replace(init=init, step=step, readout=readout)
