"""A trained model's card: how it was made, on what, and how it scored on the sources."""

import importlib.metadata
import os
from collections.abc import Iterable, Mapping
from typing import Any

import dgjax
from dgjax.algorithms.core.interface import Algorithm, Pretrained, Task, mean_accuracy
from dgjax.data import Data
from dgjax.model import Model, Spec
from dgjax.runtime import devices
from dgjax.training.keys.graph import Stage, describe, task_of
from dgjax.training.loop import Progress, as_validation
from dgjax.training.step.steps import compute_dtype
from dgjax.weights import weights_identity


def precision_of(algorithm: Algorithm, task: Task) -> str:
    """What its steps ran in. Features that are cached whole meet only heads, which are float32."""
    plan = algorithm.plan(task)
    if plan is None or not plan.steps or plan.cached == algorithm.spec(task).depths:
        return "float32"
    return compute_dtype(plan)


def card_of(
    stage: Stage, data: Data, progress: Progress, parents: dict[str, Any], spec: Spec
) -> dict[str, Any]:
    task = task_of(data.sources)
    cards = {role: parent.card for role, parent in parents.items() if isinstance(parent, Model)}
    seconds = {key: s for card in cards.values() for key, s in card.get("stage_seconds", {}).items()}
    return _inherited(cards.values()) | {
        "algorithm": stage.algorithm.name,
        "title": stage.algorithm.title,
        "settings": describe(stage.algorithm),
        "pretrained": _pretrained(stage, parents, spec),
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
        "tables": {},
        "stage_seconds": seconds | {stage.folder.name: round(progress.seconds, 1)},
        "hardware": devices.describe() | {"precision": precision_of(stage.algorithm, task)},
        "versions": {"dgjax": dgjax.__version__}
        | {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")},
    }


def _pretrained(stage: Stage, parents: dict[str, Any], spec: Spec) -> list[str]:
    """The weights that the model started from, and not those of a backbone that was only tried."""
    held = set(spec.towers.values())
    sources = set()
    for role, parent in parents.items():
        named = stage.parents[role]
        if isinstance(named, Pretrained):
            if named.backbone in held:
                sources.add(_named(named.source))
        elif isinstance(parent, Model) and held & set(parent.spec.towers.values()):
            sources.update(parent.card.get("pretrained", ()))
    return sorted(sources)


def _named(source: str) -> str:
    """A file of weights is known by its hash, since a card holds no path."""
    return weights_identity(source) if os.path.isfile(os.path.expanduser(source)) else source


def _inherited(cards: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """What a model may have seen because a model that it rests on has."""
    found: dict[str, Any] = {}
    for card in cards:
        if card.get("unknown_sources"):
            found["unknown_sources"] = True
        if "adapted" in card:
            found |= {"adapted": card["adapted"], "uses_target": card["uses_target"]}
    return found
