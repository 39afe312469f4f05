"""Refusals that several methods share. Each raises a `ConfigError` that names the method."""

from typing import TYPE_CHECKING

from dgjax.algorithms.core.interface import Algorithm, Task
from dgjax.algorithms.core.milestones import in_steps
from dgjax.nets.backbones import get_backbone

if TYPE_CHECKING:
    from dgjax.algorithms.core.supervised import Supervised


def image_size(method: Algorithm, task: Task, name: str) -> None:
    """The backbone called `name` must take the task's images."""
    backbone = get_backbone(name)
    method.require(
        task.image_size >= backbone.min_size,
        f"needs images of at least {backbone.min_size} pixels for {name}, not {task.image_size}",
    )
    patch = backbone.patch
    below = task.image_size // patch * patch
    method.require(
        backbone.takes(task.image_size),
        f"needs whole {patch}-pixel patches for {name}: set image_size to {below} or {below + patch}",
    )


def milestones(method: Algorithm, length: int) -> None:
    for name, following in method.milestones.items():
        step = in_steps(getattr(method, name), length)
        method.require(
            step + following <= length,
            f"would end too soon: its {name} of {step} is {'above' if step > length else 'all of'} its "
            f"{length} steps. Lower {name}, give it as a share of the run such as 0.1, or train longer",
        )


def convolutional(method: "Supervised") -> None:
    maps = get_backbone(method.backbone).maps
    method.require(maps, f"needs convolutional maps, which {method.backbone} lacks")


def no_probe(method: "Supervised") -> None:
    method.require(method.head is None, "has a head of its own kind, and cannot start from a probe's")


def two_examples(method: "Supervised", purpose: str) -> None:
    method.require(method.batch_size >= 2, f"needs a batch_size of at least 2, for {purpose}")
