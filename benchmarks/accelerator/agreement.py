"""Whether two steps of every algorithm, and then a prediction, come out as they do on the CPU.

Both sides start from the same arrays and the same augmented images. The optimiser is SGD, whose update is
proportional to the gradient. Adam's first steps follow signs, and would magnify rounding.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.accelerator.papers import FAMILIES, Setup, untrained_parents
from benchmarks.accelerator.workers import pool
from dgjax import algorithms
from dgjax.algorithms.core.interface import Parents, State
from dgjax.algorithms.core.solver import Solver
from dgjax.config import load_config
from dgjax.data import Sources
from dgjax.inference import passes
from dgjax.runtime import devices
from dgjax.training.feeding.feed import Feed
from dgjax.training.keys.graph import task_of
from dgjax.training.step import steps

STEPS = 2  # DANN takes one for each side
LIMITS = {"logits": 1e-4, "float32 loss": 1e-4, "float32 update": 1e-2, "bfloat16 loss": 5e-2}
BACKBONES = {"resnet50": 224, "dinov2_small": 112, "resnet18": 224, "alexnet": 112}  # ERM, at these sizes
BACKBONES |= dict.fromkeys(FAMILIES, 112)
# What lets every term act within two steps.
EARLY: dict[str, dict[str, Any]] = {
    **{name: {"anneal_steps": 1} for name in ("irm", "vrex", "fishr")},
    **{name: {"gradient_penalty": 0.1} for name in ("dann", "cdann")},
    "erm_plus_plus": {"head_steps": 1, "average_from": 1},
    # At the usual rate, a random U-Net's first update magnifies rounding to 8% of the second.
    "lrdg": {"residual": False, "lambda2": 1.0, "lr": 1e-4},
    "dispel": {"freeze_generator": False, "generator_weights": "none"},
    "epi_fcr": {"episodes_from": 1},
    "swad": {"refresh_steps": 0},
}


class Trace(NamedTuple):
    parents: Parents
    before: State
    after: State
    losses: np.ndarray
    logits: np.ndarray


def measure(setup: Setup, names: list[str], jobs: int) -> Iterator[tuple[str, dict[str, Any]]]:
    size = min(2 * jobs, max((os.cpu_count() or 1) // 2, 1))
    with (
        pool(size, JAX_PLATFORMS="cpu") as cpu,
        pool(size) as device,
        ThreadPoolExecutor(2 * size) as threads,
    ):

        def both(name: str) -> tuple[str, dict[str, Any]]:
            expected = cpu.submit(on_cpu, setup, name).result()
            try:
                return name, device.submit(compare, setup, name, expected).result()
            except jax.errors.JaxRuntimeError as error:  # a finding too, and no reason to skip the others
                return name, {"error": str(error), "agrees": False}

        for finished in as_completed([threads.submit(both, name) for name in names]):
            yield finished.result()


def names(setup: Setup) -> list[str]:
    trained = (name for name in algorithms.CLASSES if not issubclass(algorithms.get(name), Solver))
    return ["coral"] if setup.tiny else [*BACKBONES, *trained]


def on_cpu(setup: Setup, name: str) -> Trace:
    algorithm, sources = _case(setup, name)
    task = task_of(sources)
    parents = jax.device_get(untrained_parents(algorithm, task))
    before = jax.device_get(jax.jit(algorithm.learner(task).init)(jax.random.key(7), parents))
    after, losses = _train(algorithm, sources, parents, before, "float32")
    return Trace(parents, before, after, losses, _predict(algorithm, sources, parents, after))


def compare(setup: Setup, name: str, cpu: Trace) -> dict[str, Any]:
    """Relative errors. An update's is ‖Δ − Δ on the CPU‖ / ‖Δ on the CPU‖, over all weights.

    None stands for an error that is not finite, which JSON cannot hold.
    """
    algorithm, sources = _case(setup, name)
    errors = {"logits": largest_error(_predict(algorithm, sources, cpu.parents, cpu.after), cpu.logits)}
    for precision in ("float32", "bfloat16"):
        after, losses = _train(algorithm, sources, cpu.parents, cpu.before, precision)
        errors[f"{precision} loss"] = largest_error(losses, cpu.losses)
        errors[f"{precision} update"] = update_error(cpu.before.params, after.params, cpu.after.params)
    agrees = all(errors.get(kind, 0) <= limit for kind, limit in LIMITS.items())
    return {kind: error if math.isfinite(error) else None for kind, error in errors.items()} | {
        "agrees": agrees
    }


def largest_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(abs(found - expected).max() / abs(expected).max())


def update_error(*trees: Any) -> float:
    before, found, expected = (np.concatenate([x.ravel() for x in jax.tree.leaves(tree)]) for tree in trees)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected - before))


def _case(setup: Setup, name: str) -> tuple[Any, Sources]:
    settings = {} if name == "global_mask" else {"optimizer": "sgd", "lr": 0.01} | EARLY.get(name, {})
    choice = f"algorithm={name}"
    if name in BACKBONES:
        weights = setup.weights(name) if name.startswith("resnet") or name in FAMILIES else "none"
        settings |= {"weights": weights, "batch_norm": "frozen", "batch_size": 8, "lr": 1e-3}
        choice = f"algorithm=erm,backbone={name}"
    overrides = {f"algorithm.{setting}": value for setting, value in settings.items()}
    data = {"name": None, "root": setup.data, "target": None, "image_size": BACKBONES.get(name, 24)}
    config = load_config(f"configs/demo.py:{choice}", overrides | {f"data.{k}": v for k, v in data.items()})
    return config.algorithm(), config.data().sources


def _train(algorithm: Any, sources: Sources, parents: Parents, state: State, precision: str) -> Any:
    task = task_of(sources)
    key = np.zeros(2, np.uint32)
    changes: Any = dict(steps=STEPS, precision=precision, augmentation="domainbed", cached={})
    learner = algorithm.learner(task)
    plan = dataclasses.replace(algorithm.plan(task), **changes)
    step = jax.jit(functools.partial(steps.step, learner, plan, task.image_size))
    state = devices.replicate(jax.tree.map(np.array, state))
    losses = []
    for rows in Feed(sources, plan, 0, None).batches(0):
        state, metrics = step(key, state, parents, rows)
        losses.append(float(metrics.get("loss", 0)))
    return jax.device_get(state), np.array(losses)


def _predict(algorithm: Any, sources: Sources, parents: Parents, state: State) -> np.ndarray:
    learner = algorithm.learner(task_of(sources))
    model = jax.jit(learner.readout)(state, parents)
    images = sources.validation[0].take(slice(16))
    return passes.predict(model, images, domain=np.int32(0)).logits
