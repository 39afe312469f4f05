"""The cost of a stage before it starts, from timing its networks on a few blank images."""

import functools
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dgjax.algorithms.core import cost
from dgjax.algorithms.core.cost import Timing
from dgjax.algorithms.core.interface import Algorithm, Task
from dgjax.algorithms.core.solver import workload_of
from dgjax.model import linear
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet
from dgjax.runtime import devices
from dgjax.training.folder.references import SAMPLE


def seconds(
    algorithm: Algorithm, task: Task, uncached: Mapping[str, int] | None = None, scored: int = 0
) -> float:
    """`cost.stage_seconds` on this machine, with the images of the model's reference."""
    training = sum(task.sizes)
    reference = min(training, SAMPLE) + min(training // 4, SAMPLE) if algorithm.stands_alone else 0
    return cost.stage_seconds(algorithm, task, _timing, uncached, scored + reference)


def feature_seconds(algorithm: Algorithm, task: Task, targets: Mapping[str, int]) -> dict[Any, float]:
    return cost.feature_seconds(workload_of(algorithm, task).encoders, task, _timing, targets)


def workload_seconds(algorithm: Algorithm, task: Task) -> float:
    """Of all the stages that a solver may start, and of the heads that it fits."""
    workload, classes = workload_of(algorithm, task), len(task.classes)
    per_product, per_weight = _fit_timing() if workload.fits else (0, 0)
    fitting = sum(
        width * classes * (examples * per_product + per_weight) for examples, width in workload.fits
    )
    return fitting + sum(seconds(*run) for run in workload.runs)


@functools.cache
def _fit_timing() -> tuple[float, float]:
    """The seconds that fitting a head takes for each weight and example, and for each weight alone."""
    width, classes, few, many = 384, 50, 100, 2000

    def timed(count: int) -> float:
        z = np.random.default_rng(0).normal(size=(count, width)).astype(np.float32)
        z *= np.arange(1, width + 1) ** -0.5  # real features have a few strong directions
        examples = linear.Examples(z, z[:, :classes].argmax(1))
        start = {"kernel": np.zeros((width, classes), np.float32), "bias": np.zeros(classes, np.float32)}
        return timeit.timeit(lambda: linear.fit(examples, np.full(count, 1 / count), 1.0, start), number=1)

    per_weight = timed(few) / (width * classes)
    return timed(many) / (many * width * classes), per_weight


@functools.cache
def _timing(network: str | UNet, size: int) -> Timing:
    net = network if isinstance(network, UNet) else get_backbone(network)
    init: Callable[..., Any] = (
        net.init if isinstance(net, UNet) else functools.partial(net.init, image_size=size)
    )
    weights = jax.tree.map(
        lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), jax.eval_shape(init, jax.random.key(0))
    )
    # A CPU transforms the kernels for each batch, which would outweigh a few small images.
    count = int(np.clip(48 * (64 / size) ** 2, 4, 48)) if devices.on_cpu() else 64
    images = jnp.zeros((count, size, size, 3), jnp.float32 if devices.on_cpu() else jnp.bfloat16)
    forward = jax.jit(lambda weights, images: net.apply(weights[0], weights[1], images)[0])
    tracing = timeit.timeit(lambda: forward.lower(weights, images), number=1)
    times = timeit.repeat(lambda: forward(weights, images).block_until_ready(), repeat=4, number=1)
    return Timing(min(times) / count / devices.mesh().size, tracing)
