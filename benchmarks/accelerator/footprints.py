"""The memory that each stage of the shipped configs needs, from its compiled step. It needs no data."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from concurrent.futures import as_completed
from typing import Any

import jax
import numpy as np

from benchmarks.accelerator.papers import Setup, untrained_parents
from benchmarks.accelerator.workers import pool
from dgjax.algorithms.core.interface import Plan, Task
from dgjax.config import load_config
from dgjax.data.pixels.augment import AUGMENTATIONS
from dgjax.data.pixels.cache import canvas_side
from dgjax.model import Spec, cut_name
from dgjax.nets import ops
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import devices
from dgjax.training.step import memory, steps

LIMIT = 12e9  # JAX takes three quarters of a 16 GB device
# "CONFIG" is its last stage, and "CONFIG parent" the one before. Other data sets have PACS's three sources.
STAGES = (
    "lrdg_pacs.py:backbone=resnet50 parent",
    "lrdg_pacs.py:backbone=resnet50",
    "dispel_domainnet.py:base=coral parent",
    "dispel_domainnet.py parent",
    "dispel_pacs.py:backbone=resnet18",
    "lrdg_pacs.py",
    "lrdg_pacs.py parent",
    "dispel_pacs.py:base=coral parent",
    "dispel_pacs.py parent",
    "dispel_pacs.py",
    "lrdg_vlcs.py",
    "lrdg_vlcs.py parent",
)


def names(setup: Setup) -> list[str]:
    return ["demo.py"] if setup.tiny else list(STAGES)


def measure(setup: Setup, names: list[str], jobs: int) -> Iterator[tuple[str, dict[str, Any]]]:
    # Tuning kernels would take most of the time, and run on the device.
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    with pool(jobs, XLA_FLAGS=flags) as workers:
        started = {workers.submit(footprint, name): name for name in names}
        for finished in as_completed(started):
            yield started[finished], finished.result()


def footprint(name: str) -> dict[str, Any]:
    """Bytes in each precision, and again with `remat` where that is over the limit."""
    file, _, parent = name.partition(" ")
    config = load_config(f"configs/{file}")
    sources, classes = (5, 345) if "domainnet" in file else (3, 7)
    labels = tuple(map(str, range(classes)))
    domains = tuple(map(str, range(sources)))
    task = Task(labels, domains, (2000,) * sources, config.data_options["image_size"])
    algorithm: Any = config.algorithm()
    if parent:
        algorithm = next(each for each in algorithm.parents(task).values() if hasattr(each, "learner"))
    found = {"algorithm": algorithm.name}
    # A CPU widens bfloat16 maps to float32, so its figure for them would mean nothing.
    for precision in ("float32",) if devices.on_cpu() else ("bfloat16", "float32"):
        found[precision] = _needed(dataclasses.replace(algorithm, precision=precision), task)
        if found[precision] > LIMIT and not algorithm.remat:
            lean = dataclasses.replace(algorithm, precision=precision, remat=True)
            found[f"{precision} with remat"] = _needed(lean, task)
    return found


def _needed(algorithm: Any, task: Task) -> Any:
    learner = algorithm.learner(task)
    plan = algorithm.plan(task)
    parents = jax.eval_shape(lambda: untrained_parents(algorithm, task, load=False))
    state = jax.eval_shape(learner.init, jax.random.key(0), parents)
    step = jax.jit(functools.partial(steps.step, learner, plan, task.image_size), donate_argnums=1)
    rows = _rows(plan, algorithm.spec(task))
    # The CPU's special cases keep buffers that no accelerator would.
    with ops.stock() if devices.on_cpu() else contextlib.nullcontext():
        return memory.needed(step.lower(np.zeros(2, np.uint32), state, parents, rows).compile())


def _rows(plan: Plan, spec: Spec) -> dict[str, jax.ShapeDtypeStruct]:
    augmentation = AUGMENTATIONS[plan.augmentation]
    size = spec.image_size
    side = canvas_side(size, augmentation.area) if augmentation else size
    rows = {"label": ((), "int32"), "domain": ((), "int32"), "frame": ((3,), "float32")}
    rows["image"] = (side, side, 3), "uint8"
    for part, blocks in plan.cached.items():  # whole towers, in every shipped config
        rows[cut_name(part, blocks)] = (get_backbone(spec.towers[part]).width(size),), "float32"
    lead = plan.batch_size, len(plan.groups)
    return {name: jax.ShapeDtypeStruct((*lead, *shape), kind) for name, (shape, kind) in rows.items()}
