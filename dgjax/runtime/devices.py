"""The device mesh, and where arrays live on it. Batches are split along their first axis."""

import functools
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "data"


@functools.cache
def mesh() -> Mesh:
    """Every device of every host along one Auto axis, on which XLA partitions ordinary code."""
    return Mesh(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)), (AXIS,))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def by_example() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec(AXIS))


def sliced(shape: tuple[int, ...]) -> NamedSharding:
    """Splits an array along its longest axis that the device count divides, if it has one."""
    axes = [axis for axis, length in enumerate(shape) if length % mesh().size == 0]
    if not axes:
        return replicated()
    return NamedSharding(mesh(), PartitionSpec(*[None] * max(axes, key=shape.__getitem__), AXIS))


def replicate(tree: Any) -> Any:
    return jax.device_put(tree, replicated())


def own_rows(rows: int) -> slice:
    """The rows of a global batch that this host reads."""
    per_device = rows // mesh().size
    own = [i for i, device in enumerate(mesh().devices) if device.process_index == jax.process_index()]
    return slice(own[0] * per_device, (own[-1] + 1) * per_device)


def assemble(local: Any) -> Any:
    """A global batch, from each host's `own_rows` of it."""
    return jax.make_array_from_process_local_data(by_example(), local)


def is_leader() -> bool:
    """Whether this is the one process that writes the files which all hosts share."""
    return jax.process_index() == 0


def on_any_host(flags: Any) -> np.ndarray:
    """The elementwise "or" over hosts, so that all take the same branch. It waits for them all."""
    if jax.process_count() == 1:
        return np.asarray(flags, bool)
    return np.asarray(multihost_utils.process_allgather(np.asarray(flags, bool)).any(0))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def has_bfloat16() -> bool:
    """Whether the devices are quicker in it. NVIDIA's GPUs before Ampere, such as the T4, are not."""
    generation = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return not on_cpu() and not (generation.isdecimal() and int(generation) < 8)


def describe() -> dict[str, Any]:
    hardware = {"device": jax.devices()[0].device_kind, "devices": mesh().size, "hosts": jax.process_count()}
    return hardware | {"cpu_cores": os.cpu_count()}
