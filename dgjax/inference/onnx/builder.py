"""ONNX nodes written as arithmetic, for the steps around the network that no converter can trace."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper


class Builder:
    """Collects nodes, whose outputs are named `prefix/0`, `prefix/1` and so on."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[NodeProto] = []

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> Value:
        """Adds a node. An input that is no `Value` is a constant: an array, or else float64."""
        names = [self._value(each).name for each in inputs]
        name = name or f"{self.prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return Value(self, name)

    def _value(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        array = given if isinstance(given, np.ndarray) else np.array(given, np.float64)
        return self("Constant", value=numpy_helper.from_array(array))


def integers(values: Any) -> np.ndarray:
    """Axes, shapes and indices, as ONNX takes them."""
    return np.array(values, np.int64)


class Value:
    """A tensor in the graph."""

    def __init__(self, op: Builder, name: str) -> None:
        self.op = op
        self.name = name

    def __add__(self, other: Any) -> Value:
        return self.op("Add", self, other)

    def __sub__(self, other: Any) -> Value:
        return self.op("Sub", self, other)

    def __mul__(self, other: Any) -> Value:
        return self.op("Mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.op("Div", self, other)

    def __matmul__(self, other: Any) -> Value:
        return self.op("MatMul", self, other)

    def __lt__(self, other: Any) -> Value:
        return self.op("Less", self, other)

    def __gt__(self, other: Any) -> Value:
        return self.op("Greater", self, other)

    def __le__(self, other: Any) -> Value:
        return self.op("Not", self > other)

    def __and__(self, other: Value) -> Value:
        return self.op("And", self, other)

    def astype(self, dtype: type) -> Value:
        return self.op("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def floor(self) -> Value:
        return self.op("Floor", self)

    def sum(self) -> Value:
        """Over the last axis, which stays."""
        return self.op("ReduceSum", self, integers([-1]))
