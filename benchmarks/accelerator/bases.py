"""DISPEL's base at the paper's full length, on every target. The comparison gets the time that is left."""

from collections.abc import Iterator
from concurrent.futures import as_completed
from typing import Any

from benchmarks.accelerator import comparison
from benchmarks.accelerator.papers import Setup
from dgjax.experiments.run import run


def names(setup: Setup) -> list[str]:
    return setup.targets()


def measure(setup: Setup, names: list[str], jobs: int, workdir: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with comparison.sharing_the_device(jobs) as workers:
        started = {workers.submit(base, setup, target, workdir): target for target in names}
        for finished in as_completed(started):
            yield started[finished], finished.result()


def base(setup: Setup, target: str, workdir: str) -> dict[str, Any]:
    dispel, data = setup.dispel(target)
    return comparison.summary(run(comparison.base_of(setup, dispel), data, workdir, comparison.OPTIONS))
