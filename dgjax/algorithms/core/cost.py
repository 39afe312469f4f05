"""How long a stage takes, given the speed of its networks. Forecasts and the recipe's time limit use it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dgjax.algorithms.core.interface import Algorithm, Plan, Task
from dgjax.model import Spec
from dgjax.nets.unet import UNet

# Both were measured for ResNet-18 on a CPU. docs/results.md compares the forecast with real runs.
PASSES_PER_UPDATE = 2.5  # in forward passes, with the backward pass, the augmentation and the optimiser
START = 25  # building, compiling and saving a stage, in times that its networks take to trace


class Timing(NamedTuple):
    image: float  # seconds for one image's forward pass
    tracing: float


Speed = Callable[[str | UNet, int], Timing]  # of a backbone or a U-Net, at an image size


def images_drawn(plan: Plan | None) -> int:
    return plan.steps * plan.batch_size * len(plan.groups) if plan else 0


def cached_blocks(algorithm: Algorithm, task: Task) -> Mapping[str, int]:
    """The blocks that run once for each image, however many steps there are."""
    plan = algorithm.plan(task)
    return plan.cached if plan else {}


def whole_sources(task: Task) -> dict[str, int]:
    """Each source's images, of which a fifth are taken to validate."""
    return {name: round(1.25 * size) for name, size in zip(task.sources, task.sizes, strict=True)}


def stage_seconds(
    algorithm: Algorithm, task: Task, speed: Speed, uncached: Mapping[str, int] | None = None, scored: int = 0
) -> float:
    """Of one stage, without its parents, and then of predicting `scored` images.

    `uncached` says how many images each part in `plan.cached` has yet to meet. The default is all.
    """
    plan = algorithm.plan(task)
    spec = algorithm.spec(task)
    cached = cached_blocks(algorithm, task)
    training = sum(task.sizes)
    validation = sum(whole_sources(task).values()) - training
    trained = PASSES_PER_UPDATE * images_drawn(plan)
    passes = plan.passes if plan else 0
    predicted = scored + (len(plan.validate_at) if plan else 1) * validation
    if plan and plan.matched:
        predicted += training
    copies = spec.members * (len(spec.sources) if spec.branches == "norms" else 1)

    seconds = 0.0
    for part, depth in spec.depths.items():
        constant = cached.get(part, 0) / depth
        timing = speed(spec.towers[part], task.image_size)
        every_step = passes * trained + copies * predicted
        once = copies * (uncached or {}).get(part, training + validation)
        seconds += timing.image * (constant * once + (1 - constant) * every_step)
        seconds += START * timing.tracing * (1 + (passes if constant < 1 else 0)) / 2
    if spec.mapper and "encoder" not in cached:
        timing = speed(spec.mapper, task.image_size)
        seconds += timing.image * (trained + predicted) + START * timing.tracing
    return seconds


def feature_seconds(
    encoders: Mapping[Spec, int], task: Task, speed: Speed, targets: Mapping[str, int]
) -> dict[tuple[Any, ...], float]:
    """Of each frozen encoder's pass over each domain. Equal keys mean shared work.

    Each meets its sample of the sources. The slowest is taken to win, and so to meet every image.
    """
    per_image = {spec: speed(spec.backbone, spec.image_size).image for spec in encoders}
    slowest = max(encoders, key=per_image.__getitem__)
    seconds = {}
    for spec, sample in encoders.items():
        sampled = {name: min(images, sample) for name, images in whole_sources(task).items()}
        domains = {**whole_sources(task), **targets} if spec is slowest else sampled
        for domain, images in domains.items():
            seconds[spec.backbone, spec.grey, spec.image_size, spec.resize, domain] = per_image[spec] * images
    return seconds
