"""The one view of a running sweep: a bar for the whole, a bar for each stage in training, a line a run."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator

from tqdm.auto import tqdm

from dgjax.experiments.sweep import Job
from dgjax.runtime.console import duration, log, progress
from dgjax.training.folder.curves import EVERY
from dgjax.training.keys.graph import Stage, task_of

WHOLE = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} stages [{elapsed}<{remaining}]"


class View:
    """A `live` view is redrawn in a terminal, and hides each stage's own log. Any other is a plain log."""

    def __init__(self, runs: int, finished: int, stages: int, live: bool) -> None:
        self.runs = runs
        self.finished = finished
        self.failures = 0
        self.stages = stages
        self.left = stages
        self.started = time.monotonic()
        self.waiting_for = ""
        self.elsewhere: dict[str, _Follower] = {}
        self.bar = None
        if live and stages:
            self.bar = progress(desc=self._tally(), total=stages, delay=0, smoothing=0, bar_format=WHOLE)

    def _tally(self) -> str:
        failures = f", {self.failures} failed" if self.failures else ""
        return f"{self.finished} of {self.runs} runs done{failures}"

    def scored(self, job: Job, validation: float | None) -> None:
        self.finished += 1
        score = "" if validation is None else f" (source validation {validation:.1%})"
        log.info("Done: %s%s", job, score)

    def failed(self, job: Job, reason: str) -> None:
        self.failures += 1
        log.warning("%s failed: %s", job, reason)

    def stages_left(self, left: int) -> None:
        self.left = left
        if self.bar is not None:
            self.bar.n = self.stages - left
            self.bar.set_description_str(self._tally())
        elif 0 < left < self.stages:
            each = (time.monotonic() - self.started) / (self.stages - left)
            log.info("%s, roughly %s left.", self._tally(), duration(each * left))

    def waiting(self, message: str) -> None:
        """Says it once, until something else happens."""
        if message != self.waiting_for:
            log.info("%s", message)
        self.waiting_for = message

    @contextlib.contextmanager
    def training_here(self, title: str) -> Iterator[None]:
        """For work in this process, whose loop draws its own bar below the sweep's."""
        self.waiting_for = ""
        if self.bar is None:
            log.info("Next: %s", title)
            yield
            return
        log.addFilter(_is_warning)
        try:
            with progress(desc=title, delay=0, bar_format="Now: {desc}"):
                yield
        finally:
            log.removeFilter(_is_warning)

    def follow(self, worker: str, title: str, stage: Stage, job: Job) -> None:
        """For work in another process."""
        self.waiting_for = ""
        if self.bar is None:
            log.info("%s takes %s", worker, title)
        self.elsewhere[worker] = _Follower(f"{worker}: {title}", stage, job)

    def unfollow(self, worker: str) -> None:
        self.elsewhere.pop(worker).bar.close()

    def refresh(self) -> None:
        for follower in self.elsewhere.values():
            follower.refresh()
        if self.bar is not None:
            self.bar.refresh()

    def close(self) -> None:
        for worker in list(self.elsewhere):
            self.unfollow(worker)
        if self.bar is not None:
            self.bar.close()


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


class _Follower:
    """A stage's bar, drawn from the curves that its worker keeps writing to the work folder."""

    def __init__(self, name: str, stage: Stage, job: Job) -> None:
        plan = stage.algorithm.plan(task_of(job.data.sources))
        self.bar: tqdm = progress(desc=name, total=plan and plan.steps, unit="step", miniters=0)
        self.curves = stage.folder / "metrics.jsonl"
        self.read_at = time.monotonic()

    def refresh(self) -> None:
        step = self.bar.n
        if time.monotonic() - self.read_at > EVERY / 2:
            self.read_at = time.monotonic()
            # There are no curves at first, and a bucket that does not answer must not end the sweep.
            with contextlib.suppress(Exception):
                rows = [json.loads(line) for line in self.curves.read_text().splitlines()]
                step = rows[-1]["step"]
                self.bar.set_postfix(loss=[row["loss"] for row in rows if "loss" in row][-1], refresh=False)
        self.bar.update(step - self.bar.n)
