"""Chooses a student for a teacher and its images, and measures how much quicker it is."""

import math
import timeit

import jax
import numpy as np

from dgjax.algorithms.student import Student
from dgjax.config.presets import cpu_weights
from dgjax.inference import passes
from dgjax.model import Model, Spec
from dgjax.nets.backbones import get_backbone

SPEEDUP = 10
# Best first, each with its time at 224 px as a number of operations at a ResNet's speed, and its rate.
# The times were measured in onnxruntime, where depthwise convolutions are slow for their operations.
NETWORKS = {
    "resnet18": (3.6e9, 3e-4),
    "mobilenetv3_large_100": (0.8e9, 1e-3),
    "mobilenetv3_small_100": (0.3e9, 1e-3),
}
SIZES = (224, 160, 128, 112, 96, 64)
FEW_IMAGES = 200
FEW_STEPS = 200
MOST_STEPS = 3000


def network_for(teacher: Spec, image_side: float, backbone: str | None, size: int | None) -> tuple[str, int]:
    """The best backbone and size that are `SPEEDUP` times as quick as the teacher, or else the quickest.

    A backbone gives way to the next before it shrinks the images to under half of what the teacher sees.
    """
    largest = max(min(image_side, teacher.image_size), min(SIZES))
    sizes = [size] if size else [each for each in SIZES if largest / 2 <= each <= largest]
    options = [(name, each) for name in ([backbone] if backbone else NETWORKS) for each in sizes]
    options = [(name, each) for name, each in options if size or get_backbone(name).takes(each)] or options
    allowed = _operations(teacher) / SPEEDUP
    return next((option for option in options if _cost(*option) <= allowed), options[-1])


def student_for(backbone: str, images: int, has_no_up: bool, steps: int | None) -> Student:
    """The run grows with the square root of the images."""
    growing = min(round(FEW_STEPS * math.sqrt(max(images / FEW_IMAGES, 1))), MOST_STEPS)
    _, lr = NETWORKS.get(backbone, (0, Student.lr))
    return Student(
        backbone=backbone,
        weights=cpu_weights(backbone),
        steps=steps or growing,
        lr=lr,
        augmentation="rotation" if has_no_up else "crop",
    )


def speedup(student: Model, teacher: Model, context: np.ndarray | None) -> float:
    """On this machine, in JAX, for one image at a time. The two take turns, and each counts its best time."""

    def forward(model: Model, constants: dict[str, np.ndarray]) -> timeit.Timer:
        size = model.spec.image_size
        arguments = jax.device_put((model, {"image": np.zeros((1, size, size, 3), np.uint8)}, constants))
        return timeit.Timer(lambda: jax.block_until_ready(passes.compiled(Model.__call__)(*arguments)))

    timers = forward(student, {}), forward(teacher, passes.conditioning(teacher, None, context))
    quick, slow = np.min([[timer.timeit(1) for timer in timers] for _ in range(6)], 0)
    return float(slow / quick)


def _operations(spec: Spec) -> float:
    towers = sum(_cost(spec.towers[part], spec.image_size) for part in spec.depths)
    return spec.members * towers


def _cost(backbone: str, size: int) -> float:
    if backbone in NETWORKS:
        return NETWORKS[backbone][0] * (size / 224) ** 2
    return get_backbone(backbone).operations(size)
