"""A rough cost for a stage before it starts, from timing its networks on a few blank images."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dgjax.algorithms.core.interface import Plan, Task
from dgjax.algorithms.core.solver import Solver
from dgjax.model import Spec
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet
from dgjax.runtime import devices

PASSES_PER_UPDATE = 3  # the backward pass costs about two forward ones


def pixels_seen(plan: Plan, task: Task) -> int:
    return plan.steps * plan.batch_size * len(plan.groups) * task.image_size**2


def seconds(plan: Plan, spec: Spec, task: Task, uncached: Mapping[str, int] | None = None) -> float:
    """Good to a factor of about two. It leaves out compilation, and any extra passes that a method makes.

    `uncached` says how many training images each part in `plan.cached` has yet to meet. The default is all.
    """
    if plan.steps == 0:
        return 0.0
    drawn, images = plan.steps * plan.batch_size * len(plan.groups), sum(task.sizes)
    live = PASSES_PER_UPDATE * drawn + len(plan.validate_at) * images / 4
    total = 0.0
    for part, depth in spec.depths.items():
        constant = plan.cached.get(part, 0) / depth
        passes = constant * 1.25 * (uncached or {}).get(part, images) + (1 - constant) * live
        total += passes * _forward_seconds(spec.towers[part], task.image_size)
    if spec.mapper and "encoder" not in plan.cached:
        total += live * _forward_seconds(spec.mapper, task.image_size)
    return total / devices.mesh().size


def solver_passes(solver: Solver, task: Task, targets: Mapping[str, int]) -> dict[tuple[Any, ...], float]:
    """The seconds of each pass over a domain, if the dearest view wins. Equal keys mean shared work."""
    views, sample = solver.views(task), solver.sampled(task)
    each = [_forward_seconds(view.backbone, task.image_size) / devices.mesh().size for view in views]
    dearest = views[int(np.argmax(each))]
    whole = {name: round(1.25 * size) for name, size in zip(task.sources, task.sizes, strict=True)}
    return {
        (view.backbone, view.grey, view.image_size, view.resize, domain): per_image
        * (images if view is dearest else min(images, sample))
        for view, per_image in zip(views, each, strict=True)
        for domain, images in (whole | dict(targets) if view is dearest else whole).items()
    }


@functools.cache
def _forward_seconds(network: str | UNet, size: int) -> float:
    """For one image on one device."""
    net = network if isinstance(network, UNet) else get_backbone(network)
    init: Callable[..., Any] = (
        net.init if isinstance(net, UNet) else functools.partial(net.init, image_size=size)
    )
    weights = jax.tree.map(
        lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), jax.eval_shape(init, jax.random.key(0))
    )
    images = (
        jnp.zeros((4, size, size, 3)) if devices.on_cpu() else jnp.zeros((64, size, size, 3), jnp.bfloat16)
    )
    forward = jax.jit(lambda weights, images: net.apply(weights[0], weights[1], images)[0])
    forward(weights, images).block_until_ready()
    start = time.perf_counter()
    forward(weights, images).block_until_ready()
    return (time.perf_counter() - start) / len(images)
