"""A JAX function as an ONNX graph, by jax2onnx. Every graph is run in onnxruntime and compared with JAX."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnxruntime
from jax2onnx.plugins.plugin_system import import_all_plugins
from onnx import ModelProto, helper

from dgjax.errors import ConfigError
from dgjax.nets import ops

OPSET = 21
TOLERANCE = 1e-4


def convert(
    function: Callable[..., dict[str, jax.Array]], inputs: Mapping[str, np.ndarray], metadata: dict[str, str]
) -> ModelProto:
    """`inputs` are examples of the arguments. The first one's first axis may have any length.

    The graph has an output for each key that the function returns, in alphabetical order.
    """

    def traced(*arguments: jax.Array) -> list[jax.Array]:
        # The converter makes `jnp.shape` return an array, on which Flax's layers cannot branch.
        with mock.patch.object(jnp, "shape", np.shape):
            return jax.tree.leaves(function(*arguments))

    images, *others = inputs.values()
    shapes = [jax.ShapeDtypeStruct(("batch", *images.shape[1:]), images.dtype), *others]
    with ops.stock():
        expected = jax.jit(function)(*inputs.values())
        try:
            with _quiet():
                # Its plugins build example networks as they load, which takes 12 s unless they are traced.
                jax.eval_shape(import_all_plugins)
                graph = jax2onnx.to_onnx(
                    traced,
                    shapes,
                    model_name="dgjax",
                    opset=OPSET,
                    input_names=[*inputs],
                    output_names=sorted(expected),
                )
            _use_matmul(graph)
            for found, name in zip(session(graph).run(None, dict(inputs)), sorted(expected), strict=True):
                scale = max(1, float(abs(expected[name]).max()))
                np.testing.assert_allclose(found, expected[name], TOLERANCE, TOLERANCE * scale)
        except Exception as error:  # the converter and the runtime raise many types
            cause = "its outputs differ" if isinstance(error, AssertionError) else repr(error)[:300]
            raise ConfigError(
                f"This model does not convert to ONNX ({cause}), so nothing was written. Export it as .jax."
            ) from error
    helper.set_model_props(graph, metadata)
    return graph


def _use_matmul(model: ModelProto) -> None:
    """A dense layer on tokens converts to Einsum, which onnxruntime runs more slowly."""
    for node in model.graph.node:
        if node.op_type == "Einsum" and node.attribute[0].s == b"abc,cd->abd":
            node.CopyFrom(helper.make_node("MatMul", node.input, node.output))


def session(graph: ModelProto) -> Any:
    return onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])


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
