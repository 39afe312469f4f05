"""A trained model's card: how it was made, on what, and how it scored on the sources."""

import importlib.metadata
import shlex
import sys
from typing import Any

import dgjax
from dgjax.algorithms.core.interface import Algorithm, Pretrained, Task, mean_accuracy
from dgjax.data import Data
from dgjax.model import Model
from dgjax.runtime import devices
from dgjax.training.graph import Stage, describe, task_of
from dgjax.training.loop import Progress, as_validation
from dgjax.training.steps import compute_dtype


def precision_of(algorithm: Algorithm, task: Task) -> str:
    """What its steps ran in. Features that are cached whole meet only heads, which are float32."""
    plan = algorithm.plan(task)
    if plan is None or not plan.steps or plan.cached == algorithm.spec(task).depths:
        return "float32"
    return compute_dtype(plan)


def card_of(stage: Stage, data: Data, progress: Progress, parents: dict[str, Any]) -> dict[str, Any]:
    task, models = task_of(data.sources), {role: p for role, p in parents.items() if isinstance(p, Model)}
    seconds = {key: s for model in models.values() for key, s in model.card.get("stage_seconds", {}).items()}
    inherited = {source for model in models.values() for source in model.card.get("pretrained", ())}
    unknown = any(model.card.get("unknown_sources") for model in models.values())
    adapted = {
        k: m.card[k] for m in models.values() if "adapted" in m.card for k in ("adapted", "uses_target")
    }
    return ({"unknown_sources": True} if unknown else {}) | {
        **adapted,
        "algorithm": stage.algorithm.name,
        "settings": describe(stage.algorithm),
        "pretrained": sorted(
            inherited | {p.source for p in stage.parents.values() if isinstance(p, Pretrained)}
        ),
        "classes": task.classes,
        "sources": task.sources,
        "dataset": data.name,
        "protocol": data.sources.protocol,
        "split": data.sources.fingerprint,
        "seed": data.seed,
        "stage": stage.folder.name,
        "steps": progress.step,
        "selected_step": progress.selected_step,
        "validation": progress.selected,
        "validation_accuracy": progress.selected and mean_accuracy(as_validation(progress.selected)),
        "last_validation_accuracy": progress.last and mean_accuracy(as_validation(progress.last)),
        "tables": stage.algorithm.tables(task, {role: model.card for role, model in models.items()}),
        "stage_seconds": seconds | {stage.folder.name: round(progress.seconds, 1)},
        "hardware": devices.describe() | {"precision": precision_of(stage.algorithm, task)},
        "versions": {"dgjax": dgjax.__version__}
        | {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")},
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
    }
