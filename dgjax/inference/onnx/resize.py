"""`data.pixels.decode.resize` as ONNX nodes, for images of any size.

ONNX's own Resize has other filters and edges than Pillow, and rounds once. So this follows Pillow 13: one
axis at a time, with weights of 22 bits, rounding to whole levels after each. In float64 the pixels are the
same. Earlier Pillows went across first on tall images too, which rounds some pixels the other way.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, helper

from dgjax.data.pixels.decode import LONGEST
from dgjax.inference.onnx.builder import Builder, Value, integers
from dgjax.runtime import resizing

SUPPORT = {"box": 0.5, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}
WEIGHT_STEPS = 2**22


class Axis(NamedTuple):
    """Output pixel i is centred on `start + (skipped + i + 0.5) * scale`, in an input of `length` pixels."""

    length: Value
    start: Value
    scale: Value
    skipped: Value
    removed: Value  # how many fewer pixels Pillow's result has


def resize(images: Value, size: int, mode: str, name: str) -> Value:
    """uint8 `[batch, height, width, 3]` to `[batch, size, size, 3]`. An image of that size stays as it is."""
    op = images.op
    how = resizing.parse(mode)
    down, across = _axes(images, size, how)
    method = how.filter or "bilinear"
    if method == "nearest":
        rows = op("Gather", images, _nearest(down, size), axis=1)
        return op("Gather", rows, _nearest(across, size), axis=2, name=name)
    passes = [(_weights(across, size, method), 2), (_weights(down, size, method), 1)]
    return op(
        "If",
        down.removed > op("Max", across.removed * 2, 0),
        then_branch=_branch("down_first", images, passes[::-1]),
        else_branch=_branch("across_first", images, passes),
        name=name,
    )


def _branch(name: str, images: Value, passes: list[tuple[Value, int]]) -> GraphProto:
    """Applies each matrix of weights along its axis."""
    op = Builder(f"{images.op.prefix}/{name}")
    for weights, axis in passes:
        order = [*(other for other in range(4) if other != axis), axis]
        rows = op("Transpose", images, perm=order).astype(np.float64)
        levels = op("Clip", (rows @ op("Transpose", weights) + 0.5).floor(), 0, 255)
        images = op("Transpose", levels.astype(np.uint8), perm=np.argsort(order).tolist())
    return helper.make_graph(
        op.nodes, name, [], [helper.make_tensor_value_info(images.name, TensorProto.UINT8, None)]
    )


def _axes(images: Value, size: int, how: resizing.Resizing) -> list[Axis]:
    op = images.op
    shape = op("Shape", images).astype(np.float64)
    lengths = op("Gather", shape, integers([1, 2]))
    shorter = int(size / how.share)
    scaled = (lengths * shorter / (op("ReduceMin", lengths) if how.crop else lengths)).floor()
    margin = op("Floor" if how.floor else "Round", (scaled - size) / 2)
    fits = op("ReduceMax", op("Abs", lengths - size)) < 1
    scaled = _where(fits, size, scaled)
    margin = _where(fits, 0, margin)

    # Pillow either resizes a box, whose corners it holds in float32, or the whole image, which is then cut.
    start = (margin * lengths / scaled).astype(np.float32)
    end = ((margin + size) * lengths / scaled).astype(np.float32)
    whole = op("ReduceMax", scaled) <= (LONGEST * size if how.whole else 0)
    fields = (
        lengths,
        _where(whole, 0, start.astype(np.float64)),
        _where(whole, lengths / scaled, (end - start).astype(np.float64) / size),
        _where(whole, margin, 0),
        lengths - _where(whole, scaled, size),
    )
    return [Axis(*(op("Gather", field, integers(axis)) for field in fields)) for axis in (0, 1)]


def _where(condition: Value, chosen: Value | float, other: Value | float) -> Value:
    """ONNX's Where for finite numbers, which onnxruntime has not always had in float64."""
    share = condition.astype(np.float64)
    return share * chosen + (share * -1 + 1) * other


def _nearest(axis: Axis, size: int) -> Value:
    """The index of each output pixel. Pillow adds up its steps, and a tie depends on how they round."""
    op = axis.length.op
    is_first = op("Range", 0, axis.skipped + size, 1) < 1
    centres = op("CumSum", _where(is_first, axis.start + axis.scale / 2, axis.scale), integers(0))
    kept = (axis.skipped + np.arange(size, dtype=np.float64)).astype(np.int64)
    return op("Gather", centres, kept).astype(np.int64)


def _weights(axis: Axis, size: int, name: str) -> Value:
    """`[size, length]`. When an image shrinks, the filter widens to take in every pixel."""
    op = axis.length.op
    centres = (axis.skipped + (np.arange(size)[:, None] + 0.5)) * axis.scale + axis.start
    width = op("Max", axis.scale, 1)
    reach = width * SUPPORT[name]
    places = op("Range", 0, axis.length, 1)
    inside = ((centres - reach + 0.5).floor() <= places) & (places < (centres + reach + 0.5).floor())
    weights = _filter(op, name, (places - centres + 0.5) * op("Div", 1, width)) * inside.astype(np.float64)
    return (weights / weights.sum() * WEIGHT_STEPS + 0.5).floor() / WEIGHT_STEPS


def _filter(op: Builder, name: str, offset: Value) -> Value:
    """Its value within its support."""
    x = op("Abs", offset)
    if name == "box":
        return ((offset > -0.5) & (offset <= 0.5)).astype(np.float64)
    if name == "bilinear":
        return op("Sub", 1, x)
    if name == "bicubic":
        return _where(x < 1, (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    if name == "lanczos":
        return _sinc(x) * _sinc(x / 3)
    cosine = op("Sin", (x + 0.5) * math.pi)
    return _sinc(x) * (cosine * float(np.float32(0.46)) + float(np.float32(0.54)))


def _sinc(x: Value) -> Value:
    angle = x.op("Max", x * math.pi, 1e-20)
    return x.op("Sin", angle) / angle
