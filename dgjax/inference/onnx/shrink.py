"""A smaller file: weights are stored in fewer bits, and become float32 again when the graph is loaded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from dgjax.errors import ConfigError
from dgjax.inference.onnx.convert import session
from dgjax.runtime.console import progress

Graphs = Mapping[str, ModelProto]  # "function", and for DA-ERM "context"
BLOCK = 32  # weights that share a scale, at 8 bits
LEAST_WEIGHTS = 1024  # smaller arrays, and vectors such as batch norm's, stay as they are
MOST_CHANGE = 0.1  # in any probability
MOST_MEAN_CHANGE = 0.02


def shrunk(full: ModelProto, bits: int) -> ModelProto:
    """Not by DequantizeLinear, which lets onnxruntime round the activations too."""
    small = ModelProto()
    small.CopyFrom(full)
    for tensor in filter(_is_large_matrix, list(small.graph.initializer)):
        name = tensor.name
        stored, scale = _quantized(numpy_helper.to_array(tensor), bits)
        shape = numpy_helper.from_array(np.array(tensor.dims, np.int64), f"{name}/shape")
        tensor.CopyFrom(numpy_helper.from_array(stored, f"{name}/stored"))
        small.graph.initializer.extend([shape, numpy_helper.from_array(scale, f"{name}/scale")])
        nodes = [
            helper.make_node("Cast", [f"{name}/stored"], [f"{name}/floats"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}/floats", f"{name}/scale"], [f"{name}/scaled"]),
            helper.make_node("Reshape", [f"{name}/scaled", f"{name}/shape"], [name]),
        ]
        for position, node in enumerate(nodes):
            small.graph.node.insert(position, node)
    return small


def _is_large_matrix(tensor: TensorProto) -> bool:
    is_matrix = sum(length > 1 for length in tensor.dims) > 1
    return tensor.data_type == TensorProto.FLOAT and is_matrix and np.prod(tensor.dims) >= LEAST_WEIGHTS


def _quantized(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Values and their scale. At 16 bits the largest value is 1, since float16 has a narrow range."""
    if bits == 16:
        scale = np.array(abs(weights).max() or 1, np.float32)
        return (weights / scale).astype(np.float16), scale
    blocks = weights.reshape(-1, np.gcd(weights.size, BLOCK))
    scale = np.maximum(abs(blocks).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.rint(blocks / scale).astype(np.int8), scale


def compare(small: Graphs, full: Graphs, images: np.ndarray) -> dict[str, Any]:
    """How far the smaller graphs' answers are from the full ones'. Raises if that is too far."""
    found = _answers(small, images)
    expected = _answers(full, images)
    changes = abs(found[0] - expected[0]).max(1)
    if not (changes.max() <= MOST_CHANGE and changes.mean() <= MOST_MEAN_CHANGE):
        raise ConfigError(
            f"In so few bits, this model's probabilities move by up to {changes.max():.3f}, and by "
            f"{changes.mean():.3f} on average, so nothing was written. Export it with more bits."
        )
    return {
        "images": len(images),
        "labels_changed": int((found[0].argmax(1) != expected[0].argmax(1)).sum()),
        "marks_changed": int(np.not_equal(found[1:], expected[1:]).sum()),
        "largest_change": float(changes.max()),
    }


def _answers(graphs: Graphs, images: np.ndarray) -> list[np.ndarray]:
    others = {}
    if "context" in graphs:
        (others["context"],) = session(graphs["context"]).run(None, {"images": images[:16]})
    function = session(graphs["function"])
    shown = progress(images, desc="check", unit="image")
    rows = [function.run(None, {"images": image[None], **others}) for image in shown]
    return [np.concatenate(column) for column in zip(*rows, strict=True)]
