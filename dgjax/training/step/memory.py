"""Whether a compiled step fits its device, and what to tell someone whose step does not."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from dgjax.algorithms.core.gradient import Gradient
from dgjax.algorithms.core.interface import Algorithm
from dgjax.algorithms.core.wrapper import Wrapper
from dgjax.errors import TrainingError

MOST_RESIDENT = 8 * 2**30  # bytes, which the host holds too while it copies them
ADVICE = "lower its batch_size or the image_size, or use more devices. Finished stages are kept."


class TooLarge(TrainingError):
    """A step is larger than its device. Nothing has been trained."""


def needed(step: jax.stages.Compiled) -> int:
    """Bytes on each device: the step's arguments, its scratch space, and the outputs that reuse neither."""
    sizes = step.memory_analysis()
    if sizes is None:
        return 0
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + outputs


def available() -> int | None:
    """What JAX may use of each device. A CPU does not say."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def spare(name: str, step: jax.stages.Compiled) -> int:
    """The bytes of each device that could hold images, once the step is known to fit. On a CPU, none.

    Half of what the step leaves stays free, for validation and for batches that wait.
    """
    limit = available()
    if not limit:
        return 0
    if needed(step) > limit:
        raise TooLarge(
            f"A step of {name} needs {needed(step) / 1e9:.1f} GB on each device, "
            f"and JAX may use {limit / 1e9:.1f}."
        )
    return min((limit - needed(step)) // 2, MOST_RESIDENT)


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """A TPU's compiler refuses a step that is too large, so `spare` never sees it."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise TooLarge(f"A step of {name} is too large to compile for this device.") from error


def with_remat(algorithm: Algorithm) -> Algorithm:
    """The same method and result, in less memory and more time."""
    if isinstance(algorithm, Wrapper):
        return dataclasses.replace(algorithm, base=dataclasses.replace(algorithm.base, remat=True))
    return dataclasses.replace(algorithm, remat=True) if isinstance(algorithm, Gradient) else algorithm


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Adds the remedy. `spare` cannot foresee validation, waiting batches or other programs on the device."""
    try:
        yield
    except TooLarge as error:
        raise TrainingError(f"{error} Even remat is not enough, so {ADVICE}") from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise TrainingError(f"{name} ran out of memory. Set its remat=true, {ADVICE}") from error
