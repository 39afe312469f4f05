"""The one training loop. It knows a learner and a plan, and no algorithm's name."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from dgjax.algorithms.core.interface import Algorithm, Metrics, Parents, State, Validation, mean_accuracy
from dgjax.data import Sources
from dgjax.errors import TrainingError
from dgjax.inference.passes import NotFinite
from dgjax.model import Model
from dgjax.runtime import devices
from dgjax.runtime.console import log, progress
from dgjax.training.feeding.feed import Feed, validate
from dgjax.training.folder.checkpoints import Checkpoints
from dgjax.training.folder.curves import Curves, write_curves
from dgjax.training.interrupts import Interrupted, Interrupts
from dgjax.training.keys.graph import task_of
from dgjax.training.step import memory, steps
from dgjax.training.step.programs import Program
from dgjax.training.step.steps import Rows

STEPS_AHEAD = 2  # queued on the device, which keeps it busy and still lets a signal be answered soon
HOSTS_CONFER_EVERY = 10  # steps


@dataclass(frozen=True)
class Options:
    """How to run a stage. It changes results by rounding at most, so it is not in a stage's key."""

    checkpoint_seconds: float = 15.0  # stretched where saving would take over a thirtieth of the time
    shard_state: bool = False  # slice weights and optimiser state over the devices
    pause: tuple[epath.Path, int] | None = None  # a stage's folder, and the step at which it raises `Paused`


class Paused(Exception):
    """A stage is saved at the step that was asked for, and can go on as if it had never stopped."""

    def __init__(self, validation: Validation) -> None:
        self.validation = validation


@dataclass
class Progress:
    """All that a checkpoint needs beside its arrays. Batch N depends only on N, so the data needs nothing."""

    step: int = 0
    validated_step: int = -1
    stopped: bool = False
    selected_step: int | None = None
    best_score: float | None = None
    selected: dict[str, Any] | None = None  # the scores of each source at the selected step
    last: dict[str, Any] | None = None  # and at the last validation
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)


class Loop:
    """One stage in training. `run` is the loop; the rest is its bookkeeping."""

    def __init__(
        self,
        algorithm: Algorithm,
        parents: Parents,
        sources: Sources,
        seed: int,
        folder: epath.Path,
        options: Options,
    ) -> None:
        task = task_of(sources)
        plan = algorithm.plan(task)
        assert plan is not None, "a Solver takes no steps"
        self.name = algorithm.name
        self.learner = learner = algorithm.learner(task)
        self.plan = plan
        self.folder = folder
        self.options = options
        self.pause_at = options.pause[1] if options.pause and options.pause[0] == folder else None
        self.clock = self.saved_at = time.monotonic()
        self.save_seconds = 0.0
        self.unlogged: list[Metrics] = []
        self.parents = devices.replicate(parents)
        self.shardings = steps.state_shardings(learner, self.parents, options.shard_state)
        init_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), plan.replica))
        self.key = devices.replicate(jax.random.key_data(key))
        self.program = Program(algorithm, task, plan, self.shardings)
        self.state = self.program.initial_state(init_key, self.parents)
        self.best = _without_optimizer(self.state) if plan.score else None
        self.progress = Progress()
        self.curves = Curves(folder)
        self.checkpoints = Checkpoints(folder / "checkpoints")
        if restored := self.checkpoints.restore((self.state, self.best)):
            (self.state, self.best), saved = restored
            self.progress = Progress(**saved)
            log.info("%s: resuming at step %d of %d", self.name, self.progress.step, plan.steps)
        self.readout = jax.jit(learner.readout, out_shardings=devices.replicated())
        self.watched = jax.jit(learner.watched) if learner.watched else self.readout
        first_model = self._model(self.state) if plan.cached else None
        self.feed = Feed(sources, plan, seed, first_model, parents.get(plan.matched_by))

    def run(self) -> tuple[Model, Progress]:
        """Trains to the end and returns the selected model."""
        plan, done = self.plan, self.progress
        validate_at = set(plan.validate_at)
        batches = self.start() if not self._has_ended() else iter(())
        with (
            self.curves,
            Interrupts() as signals,
            progress(desc=self.name, initial=done.step, total=plan.steps, unit="step") as bar,
        ):
            while True:
                if done.step in validate_at and done.validated_step < done.step and not signals.urgent:
                    self._validate(signals)
                self._save_if_due(signals)
                if self._has_ended():
                    break
                if logged := self.advance(next(batches)):
                    bar.set_postfix(loss=logged.get("loss"), refresh=False)
                bar.update()
            self._log()
        if self.pause_at is not None:
            self._save()
            if devices.is_leader():
                write_curves(self.folder, done.history)
            raise Paused(as_validation(self._watched_scores()))
        return self._finish(), done

    def _has_ended(self) -> bool:
        return self.progress.stopped or self.progress.step >= (self.pause_at or self.plan.steps)

    def start(self) -> Iterator[Rows]:
        """Compiles the step, checks that it fits, and returns the batches that are left."""
        batches = self.feed.batches(self.progress.step)
        first = next(batches)
        with memory.compiling(self.name):
            self.step, self.numbers = self.program.step(self.key, self.state, self.parents, first)
        room = memory.spare(self.name, self.step)
        return self.feed.dense_batches(self.progress.step, room) or itertools.chain([first], batches)

    def advance(self, rows: Rows) -> dict[str, float]:
        """Queues one step. Now and then it logs, and returns the mean metrics since the last time."""
        done, last = self.progress, self.plan.steps
        self.state, metrics = self.step(self.key, self.state, self.parents, rows, numbers=self.numbers)
        done.step += 1
        self.unlogged.append(metrics)
        if len(self.unlogged) > STEPS_AHEAD:
            jax.block_until_ready(self.unlogged[-1 - STEPS_AHEAD])
        return self._log() if done.step % max(last // 200, 10) == 0 or done.step in (1, last) else {}

    def _model(self, state: State) -> Model:
        return self.readout(state._replace(optimizer=None), self.parents)

    def _log(self) -> dict[str, float]:
        """Records the mean metrics since the last time. Only here does the host read from the device."""
        rows = jax.device_get(self.unlogged)
        self.unlogged = []
        for behind, row in zip(range(len(rows) - 1, -1, -1), rows, strict=True):
            for name, value in row.items():
                if not np.isfinite(value):
                    raise self._diverged(f"the {name} is {value}", self.progress.step - behind)
        means = {name: float(np.mean([row[name] for row in rows])) for name in (rows[0] if rows else ())}
        if means:
            self._record(means)
        return means

    def _record(self, values: dict[str, float]) -> None:
        self.progress.history.append({"step": self.progress.step, "time": round(time.time(), 3), **values})
        if devices.is_leader():
            self.curves.offer(self.progress.history)

    def _scores(self, model: Model) -> dict[str, Any]:
        try:
            return validate(model, self.feed.sources, self.feed.reader)
        except NotFinite as error:
            raise self._diverged("the validation loss is not finite", self.progress.step) from error

    def _watched_scores(self) -> dict[str, Any]:
        if self.progress.validated_step == self.progress.step and self.progress.last:
            return self.progress.last
        return self._scores(self.watched(self.state._replace(optimizer=None), self.parents))

    def _validate(self, signals: Interrupts) -> None:
        self._log()
        done = self.progress
        scores = None
        with signals.abandoning():
            scores = self._watched_scores()
        if scores is None:
            return
        done.validated_step = done.step
        done.last = scores
        validation = as_validation(scores)
        accuracy = mean_accuracy(validation)
        summary = {"validation/accuracy": accuracy, "validation/loss": float(np.mean(validation.loss))}
        self._record(summary | {f"validation/accuracy/{name}": scores[name]["accuracy"] for name in scores})
        log.info("%s: step %d, source validation %.1f%%", self.name, done.step, 100 * accuracy)
        if self.plan.score and (done.best_score is None or self.plan.score(validation) > done.best_score):
            self.best = _without_optimizer(self.state)
            done.selected_step = done.step
            done.best_score = self.plan.score(validation)
            done.selected = scores
        if self.learner.review:
            state, done.stopped = self.learner.review(self.state, validation)
            self.state = jax.device_put(_copy(state), self.shardings)

    def _save_if_due(self, signals: Interrupts) -> None:
        ending = self._has_ended()
        if jax.process_count() > 1 and self.progress.step % HOSTS_CONFER_EVERY and not ending:
            return
        wait = self.options.checkpoint_seconds and max(
            self.options.checkpoint_seconds, 30 * self.save_seconds
        )
        due, leaving = devices.on_any_host(
            [time.monotonic() - self.saved_at >= wait, signals.received is not None]
        )
        if (leaving or (due and not ending)) and self.progress.step > 0:
            self._save()
        if leaving:
            raise Interrupted(signals.received or 15)

    def _save(self) -> None:
        self._log()
        self._check_weights()
        start = self._tick()
        self.checkpoints.save(self.progress.step, (self.state, self.best), dataclasses.asdict(self.progress))
        self.saved_at = time.monotonic()
        self.save_seconds = self.saved_at - start

    def _finish(self) -> Model:
        done = self.progress
        self._check_weights()
        model = self._model(self.state if self.best is None or done.selected is None else self.best)
        if done.selected is None:
            fresh = self.learner.watched and self.plan.validate_at
            done.selected_step = done.step
            done.selected = self._scores(model) if fresh else done.last
        self._tick()
        if devices.is_leader():
            write_curves(self.folder, done.history)
        return jax.device_get(model)

    def _tick(self) -> float:
        now = time.monotonic()
        self.progress.seconds += now - self.clock
        self.clock = now
        return now

    def _check_weights(self) -> None:
        if not _all_finite((self.state.params, self.state.stats)):
            raise self._diverged("some weights are not finite", self.progress.step)

    def _diverged(self, symptom: str, step: int) -> TrainingError:
        return TrainingError(
            f"{self.name} diverged: {symptom} at step {step}. Lower its lr, or the weight of its penalty. "
            "Finished stages and earlier checkpoints are kept."
        )


def as_validation(scores: dict[str, Any]) -> Validation:
    return Validation(*(tuple(score[name] for score in scores.values()) for name in Validation._fields))


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


def _without_optimizer(state: State) -> State:
    """A copy that outlives the donation of `state`."""
    return _copy(state._replace(optimizer=None))


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
