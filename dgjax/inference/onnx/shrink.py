"""A smaller file: weights are stored in fewer bits, and become float32 again when the graph is loaded."""

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from dgjax.inference.onnx.builder import Builder, Value, integers

BLOCK = 32  # weights that share a scale, at 8 bits
LEAST_WEIGHTS = 1024  # smaller arrays, and vectors such as batch norm's, stay as they are


def shrunk(full: ModelProto, bits: int) -> ModelProto:
    small = ModelProto()
    small.CopyFrom(full)
    op = Builder("weights")
    del small.graph.initializer[:]
    for tensor in full.graph.initializer:
        is_matrix = sum(length > 1 for length in tensor.dims) > 1
        if tensor.data_type == TensorProto.FLOAT and is_matrix and np.prod(tensor.dims) >= LEAST_WEIGHTS:
            weights = numpy_helper.to_array(tensor)
            stored = _halves(op, weights) if bits == 16 else _bytes(op, weights)
            op("Reshape", stored, integers(weights.shape), name=tensor.name)
        else:
            small.graph.initializer.append(tensor)
    del small.graph.node[:]
    small.graph.node.extend([*op.nodes, *full.graph.node])
    return small


def _halves(op: Builder, weights: np.ndarray) -> Value:
    """Scaled to a largest value of 1, since float16 has a narrow range."""
    scale = np.array(abs(weights).max() or 1, np.float32)
    return op("Cast", (weights / scale).astype(np.float16), to=TensorProto.FLOAT) * scale


def _bytes(op: Builder, weights: np.ndarray) -> Value:
    """Not DequantizeLinear, which onnxruntime takes as leave to round the activations too."""
    blocks = weights.reshape(-1, np.gcd(weights.size, BLOCK))
    scales = np.maximum(abs(blocks).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return op("Cast", np.rint(blocks / scales).astype(np.int8), to=TensorProto.FLOAT) * scales
