"""One way to time both frameworks. It imports neither."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

WORKERS = min(os.cpu_count() or 1, 16)  # as many as dgjax has reading threads
WINDOWS = 3


class Trainer(NamedTuple):
    batches: Callable[[], Iterator[Any]]  # from image files to the device
    step: Callable[[Any], object]
    wait: Callable[[], object]  # for the device to finish
    peak_bytes: Callable[[], int | None]


_trainer: list[Trainer] = []


def set_up(make: Callable[..., Trainer], *arguments: Any) -> None:
    _trainer.append(make(*arguments))


def time_steps(seconds: float) -> dict[str, Any]:
    """Seconds a step, in windows of at least `seconds`: fed, and then on one batch that stays in place."""
    (trainer,) = _trainer
    batches = trainer.batches()
    for _ in range(3):  # warms up, and uses up the batches that were read ahead meanwhile
        _window(trainer, batches, 0)
    fed = [_window(trainer, batches, seconds) for _ in range(WINDOWS)]
    batches = itertools.repeat(next(batches))  # which stops PyTorch's workers
    resident = [_window(trainer, batches, seconds / 2) for _ in range(WINDOWS)]
    return {"fed": fed, "resident": resident, "peak_bytes": trainer.peak_bytes()}


def _window(trainer: Trainer, batches: Iterator[Any], seconds: float) -> float:
    """Whole rounds of the workers, since they tend to finish their batches together."""
    start = time.perf_counter()
    steps = 0
    while not steps or time.perf_counter() - start < seconds:
        for _ in range(WORKERS):
            trainer.step(next(batches))
        steps += WORKERS
    trainer.wait()
    return (time.perf_counter() - start) / steps
