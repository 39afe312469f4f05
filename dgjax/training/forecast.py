"""The cost of a stage before it starts, from timing its networks on a few blank images."""

import functools
import timeit
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dgjax.algorithms.core.interface import Algorithm, Plan, Task
from dgjax.algorithms.core.solver import workload_of
from dgjax.model import linear
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet
from dgjax.runtime import devices
from dgjax.training.folder.references import SAMPLE

# Both were measured for ResNet-18 on a CPU. docs/results.md compares the forecast with real runs.
PASSES_PER_UPDATE = 2.5  # in forward passes, with the backward pass, the augmentation and the optimiser
START = 25  # building, compiling and saving a stage, in times that its networks take to trace


class Timing(NamedTuple):
    image: float  # seconds for one image's forward pass on one device
    tracing: float


def pixels_seen(plan: Plan | None, task: Task) -> int:
    return _images_drawn(plan) * task.image_size**2


def _images_drawn(plan: Plan | None) -> int:
    return plan.steps * plan.batch_size * len(plan.groups) if plan else 0


def constant_blocks(algorithm: Algorithm, task: Task) -> Mapping[str, int]:
    """The blocks that run once for each image, however many steps there are."""
    plan = algorithm.plan(task)
    return plan.cached if plan else {}


def whole_sources(task: Task) -> dict[str, int]:
    """Each source's images, of which a fifth are taken to validate."""
    return {name: round(1.25 * size) for name, size in zip(task.sources, task.sizes, strict=True)}


def seconds(
    algorithm: Algorithm, task: Task, uncached: Mapping[str, int] | None = None, scored: int = 0
) -> float:
    """Of one stage, without its parents, and then of predicting `scored` images.

    `uncached` says how many images each part in `plan.cached` has yet to meet. The default is all.
    """
    plan, spec = algorithm.plan(task), algorithm.spec(task)
    cached = constant_blocks(algorithm, task)
    images = sum(task.sizes)
    held = sum(whole_sources(task).values()) - images
    trained = PASSES_PER_UPDATE * _images_drawn(plan)
    passes = plan.passes if plan else 0
    predicted = scored + (len(plan.validate_at) * held + images * plan.matched if plan else held)
    predicted += (min(images, SAMPLE) + min(held, SAMPLE)) * algorithm.stands_alone
    copies = spec.members * (len(spec.sources) if spec.branches == "norms" else 1)

    work, start = 0.0, 0.0
    for part, depth in spec.depths.items():
        constant = cached.get(part, 0) / depth
        timing = _timing(spec.towers[part], task.image_size)
        live = passes * trained + copies * predicted
        once = copies * (uncached or {}).get(part, images + held + scored)
        work += timing.image * (constant * once + (1 - constant) * live)
        start += timing.tracing * (1 + (passes if constant < 1 else 0)) / 2
    if spec.mapper and "encoder" not in cached:
        timing = _timing(spec.mapper, task.image_size)
        work += timing.image * (trained + predicted)
        start += timing.tracing
    return work / devices.mesh().size + START * start


def view_passes(algorithm: Algorithm, task: Task, targets: Mapping[str, int]) -> dict[tuple[Any, ...], float]:
    """The seconds of each pass over a domain, if the dearest view wins. Equal keys mean shared work."""
    views = workload_of(algorithm, task).encoders
    each = [_timing(view.backbone, task.image_size).image / devices.mesh().size for view in views]
    dearest = list(views)[int(np.argmax(each))]
    whole = whole_sources(task)
    return {
        (view.backbone, view.grey, view.image_size, view.resize, domain): per_image
        * (images if view is dearest else min(images, views[view]))
        for view, per_image in zip(views, each, strict=True)
        for domain, images in (whole | dict(targets) if view is dearest else whole).items()
    }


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
    return Timing(min(times) / count, tracing)
