"""Training speed and peak memory at the papers' sizes, from image files, against PyTorch."""

import atexit
import contextlib
import dataclasses
import importlib.util
import tempfile
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.accelerator import timing, torch_trainers
from benchmarks.accelerator.papers import FAMILIES, Setup, first_classifier, untrained_parents
from benchmarks.accelerator.workers import pool
from benchmarks.measure import process
from dgjax import load_data
from dgjax.data import Data
from dgjax.data.batches import evaluation_batches, prefetch
from dgjax.data.pixels.augment import AUGMENTATIONS
from dgjax.runtime import storage
from dgjax.training.keys.graph import task_of
from dgjax.training.loop import Loop, Options

ROWS: tuple[str, ...] = ("erm_resnet18", "dispel", "lrdg_stage_1", "lrdg_stage_2", "erm_resnet50")
ROWS += tuple(f"erm_{name}" for name in FAMILIES)


def names(setup: Setup) -> list[str]:
    return list(ROWS[:4] if setup.tiny else ROWS)


def measure(setup: Setup, names: list[str], jobs: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Up to `jobs` rows compile side by side. Then each side is timed with the machine to itself."""
    seconds = 0.01 if setup.tiny else 1.0
    with_torch = not setup.tiny and all(map(importlib.util.find_spec, ("torch", "timm")))
    for start in range(0, len(names), jobs):
        with contextlib.ExitStack() as stack:
            works = {name: work(setup, name) for name in names[start : start + jobs]}
            ours = {name: stack.enter_context(pool(1)) for name in works}
            theirs = {name: stack.enter_context(process()) for name in works if with_torch}
            ready = [ours[name].submit(timing.set_up, trainer, setup, name) for name in ours]
            ready += [theirs[n].submit(timing.set_up, torch_trainers.trainer, works[n]) for n in theirs]
            for each in ready:
                each.result()
            for name, done in works.items():
                sides = {"dgjax": ours[name]} | ({"torch": theirs[name]} if with_torch else {})
                timed = {}
                for side, worker in sides.items():
                    timed[side] = worker.submit(timing.time_steps, seconds).result()
                    worker.shutdown()
                yield name, {"images": done.batch_size * len(done.groups), **timed}


def stage(setup: Setup, name: str) -> tuple[Any, Data]:
    """The row's algorithm, with the last domain as the target."""
    target = load_data(setup.data).domains[-1]
    if name.startswith("lrdg"):
        lrdg, data = setup.lrdg(target)
        return (first_classifier(lrdg, task_of(data.sources)) if name == "lrdg_stage_1" else lrdg), data
    dispel, data = setup.dispel(target, name.removeprefix("erm_") if name != "dispel" else "resnet18")
    as_in_pytorch = dataclasses.replace(dispel, optimizer="sgd", weight_decay=5e-4)
    return (as_in_pytorch if name == "dispel" else dispel.base), data


def work(setup: Setup, name: str) -> torch_trainers.Work:
    algorithm, data = stage(setup, name)
    task = task_of(data.sources)
    plan = algorithm.plan(task)
    augmentation = AUGMENTATIONS[algorithm.augmentation]
    return torch_trainers.Work(
        algorithm.name,
        algorithm.generator if name == "dispel" else algorithm.spec(task).backbone,
        tuple(tuple(f"{setup.data}/{task.sources[source]}" for source in group) for group in plan.groups),
        plan.batch_size,
        task.image_size,
        len(task.classes),
        dataclasses.asdict(augmentation) if augmentation else None,
    )


def trainer(setup: Setup, name: str) -> timing.Trainer:
    """The real loop, logging included, once every image has been decoded."""
    algorithm, data = stage(setup, name)
    task = task_of(data.sources)
    scratch = tempfile.TemporaryDirectory()
    atexit.register(scratch.cleanup)
    parents = untrained_parents(algorithm, task)
    folder = storage.resolve(scratch.name)
    loop = Loop(algorithm, parents, data.sources, 0, folder, Options())
    read = dataclasses.replace(loop.feed.reader, augmentation=AUGMENTATIONS[loop.plan.augmentation])
    for images in data.sources.train:
        for _ in prefetch(evaluation_batches(images, read, 32, slice(None))):
            pass
    batches = loop.start()

    def peak_bytes() -> int | None:
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    return timing.Trainer(
        lambda: batches, loop.advance, lambda: jax.block_until_ready(loop.state), peak_bytes
    )
