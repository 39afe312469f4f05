"""Times the sides of a row. Each has its own process, and they take turns so that noise hits all alike."""

import contextlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import pathlib
import platform
import re
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    name: str
    images: int
    """How many images one call of the work handles."""
    sides: Mapping[str, Callable[[], Work]]
    """Picklable set-up functions, dgjax's first. The work that one returns must block until it is done."""
    device: str | None = None
    """The default device that the row needs, cpu or gpu, if it needs one."""
    warm_up: int = 1
    """Untimed calls at the start of each turn. Use 0 to count compilation, as for a whole stage."""
    repeats: int = 6
    """Timed calls for each side, shared between its two turns."""
    environments: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Variables for the process of any side that needs its own."""


_work: list[Work] = []


def _set_up(set_up: Callable[[], Work]) -> None:
    _work.append(set_up())


def _time() -> float:
    start = time.perf_counter()
    _work[0]()
    return time.perf_counter() - start


def _peak_bytes(device: str | None) -> int:
    """The accelerator's peak for a GPU row, and otherwise the process's or its largest child's."""
    if device == "gpu" and "torch" in sys.modules:
        return sys.modules["torch"].cuda.max_memory_allocated()
    if device == "gpu":
        return sys.modules["jax"].local_devices()[0].memory_stats()["peak_bytes_in_use"]
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return max(peaks) * (1 if sys.platform == "darwin" else 1024)


def machine() -> dict[str, Any]:
    import jax

    info = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    installed = filter(importlib.util.find_spec, ("jax", "flax", "torch", "timm"))
    return {
        "processor": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.default_backend(),
        "device_kind": jax.devices()[0].device_kind,
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES"),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in installed},
    }


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(row: Row, repeats: int) -> dict[str, dict[str, Any]]:
    """For each side, the seconds of its warm-up calls and of its timed calls, and its peak memory."""
    with contextlib.ExitStack() as stack:
        workers = {side: stack.enter_context(process()) for side in row.sides}
        starting = []
        for side, worker in workers.items():
            with mock.patch.dict(os.environ, row.environments.get(side, {})):  # its first job starts it
                starting.append(worker.submit(_set_up, row.sides[side]))
        for ready in starting:
            ready.result()
        found: dict[str, dict[str, Any]] = {side: {"warm_up_seconds": [], "seconds": []} for side in workers}
        # A turn is a run of calls, as in training: the first one after a pause is slower.
        for calls in filter(None, (repeats - repeats // 2, repeats // 2)):
            for side, worker in workers.items():
                seconds = [worker.submit(_time).result() for _ in range(row.warm_up + calls)]
                found[side]["warm_up_seconds"] += seconds[: row.warm_up]
                found[side]["seconds"] += seconds[row.warm_up :]
                found[side]["peak_bytes"] = worker.submit(_peak_bytes, row.device).result()
        return found
