"""A JAX function as an ONNX graph, by jax2onnx. Nothing is returned that onnxruntime has not confirmed."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from dgjax.errors import ConfigError
from dgjax.nets import ops

OPSET = 21
TOLERANCE = 1e-4
MOST_BYTES = 2**31 - 2**24  # of weights. A protocol buffer holds 2 GiB


def serialize(
    function: Callable[..., jax.Array],
    inputs: Mapping[str, np.ndarray],
    output: str,
    metadata: Mapping[str, str],
) -> bytes:
    """`inputs` are examples of the arguments. The first one's first axis may have any length."""
    try:
        import jax2onnx
        import onnxruntime
    except ImportError as error:
        raise ConfigError(
            'ONNX needs its extra. In the clone of dgjax, run: pip install ".[onnx]"'
        ) from error

    def traced(*arguments: jax.Array) -> jax.Array:
        # The converter makes `jnp.shape` return an array, on which Flax's layers cannot branch.
        with mock.patch.object(jnp, "shape", np.shape):
            return function(*arguments)

    images, *others = inputs.values()
    shapes = [jax.ShapeDtypeStruct(("batch", *images.shape[1:]), images.dtype), *others]
    with ops.stock():
        expected = jax.jit(function)(*inputs.values())
        try:
            with _quiet():
                graph = jax2onnx.to_onnx(
                    traced,
                    shapes,
                    model_name="dgjax",
                    opset=OPSET,
                    input_names=[*inputs],
                    output_names=[output],
                )
            for key, value in metadata.items():
                graph.metadata_props.add(key=key, value=value)
            content = graph.SerializeToString()
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            np.testing.assert_allclose(session.run(None, dict(inputs))[0], expected, TOLERANCE, TOLERANCE)
        except Exception as error:  # the converter and the runtime raise many types
            cause = "its outputs differ" if isinstance(error, AssertionError) else repr(error)[:300]
            raise ConfigError(
                f"This model does not convert to ONNX ({cause}), so nothing was written. Export it as .jax."
            ) from error
    return content


@contextlib.contextmanager
def _quiet() -> Iterator[Any]:
    """The converter prints as it goes, and logs a traceback for each of its plugins that it cannot load."""
    levels = {log: log.level for log in map(logging.getLogger, ("jax2onnx", "onnx_ir"))}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
