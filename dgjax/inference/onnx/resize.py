# mypy: ignore-errors
"""`data.pixels.decode.resize` as an ONNX graph, for images of any size.

ONNX's own Resize has other filters and edges than Pillow, and rounds once. So this follows Pillow 13: one
axis at a time, with weights of 22 bits, rounding to whole levels after each. In float64 the pixels are the
same. Earlier Pillows went across first on tall images too, which rounds some pixels the other way.
"""

from typing import Any

import numpy as np
from onnx import ModelProto
from onnxscript import DOUBLE, FLOAT, INT64, UINT8, script
from onnxscript import opset21 as op

from dgjax.data.pixels.decode import LONGEST
from dgjax.runtime import resizing

PI = np.array(np.pi)  # onnxscript would round a Python float to float32
WEIGHT_STEPS = 2**22


@script()
def sinc(x: DOUBLE) -> DOUBLE:
    angle = op.Max(x * PI, 1e-20)
    return op.Sin(angle) / angle


def _weights(name: str) -> Any:
    """A function that gives Pillow's weight of each input pixel, in a row for each output pixel."""
    support = {"box": 0.5, "bicubic": 2, "lanczos": 3}.get(name, 1)
    nearest, box, bicubic = name == "nearest", name == "box", name == "bicubic"
    lanczos, hamming = name == "lanczos", name == "hamming"

    @script()
    def weights(outputs: DOUBLE, length: DOUBLE, start: DOUBLE, scale: DOUBLE) -> DOUBLE:
        inputs = op.Range(0, length, 1)
        centres = (outputs + 0.5) * scale + start
        width = op.Max(scale, 1)  # when an image shrinks, the filter widens to take in every pixel
        offsets = (inputs - centres + 0.5) * op.Reciprocal(width)
        x = op.Abs(offsets)
        if nearest:  # Pillow adds up its steps, and a tie depends on how they round
            is_first = op.Range(0, op.ReduceMax(outputs, keepdims=0) + 1, 1) < 1
            steps = op.Where(is_first, start + scale / 2, scale)
            chosen = op.Floor(op.Gather(op.CumSum(steps, 0), op.Cast(outputs, to=INT64.dtype)))
            values = op.CastLike(inputs == chosen, x)
        elif box:
            values = op.CastLike((offsets > -0.5) & (offsets <= 0.5), x)
        elif bicubic:
            values = op.Where(x < 1, (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
        elif lanczos:
            values = sinc(x) * sinc(x / 3)
        elif hamming:
            values = sinc(x) * (op.Sin((x + 0.5) * PI) * 0.46 + 0.54)
        else:
            values = 1 - x
        first = op.Floor(centres - width * support + 0.5)
        last = op.Floor(centres + width * support + 0.5)
        values = values * op.CastLike((first <= inputs) & (inputs < last), x)
        return op.Floor(values / op.ReduceSum(values, [1]) * WEIGHT_STEPS + 0.5) / WEIGHT_STEPS

    return weights


@script()
def across(planes: UINT8, weights: DOUBLE) -> UINT8:
    """Resamples the rows of `[batch, channel, height, width]`."""
    levels = op.Cast(planes, to=DOUBLE.dtype) @ weights
    return op.CastLike(op.Clip(op.Floor(levels + 0.5), 0, 255), planes)


@script()
def down(planes: UINT8, weights: DOUBLE) -> UINT8:
    levels = weights @ op.Cast(planes, to=DOUBLE.dtype)
    return op.CastLike(op.Clip(op.Floor(levels + 0.5), 0, 255), planes)


def _layout(size: int, how: resizing.Resizing) -> Any:
    """A function that gives the image's height and width before it is cropped or padded, and the margins."""
    crop, pad, floor = how.crop, how.pad, how.floor
    shorter = int(size / how.share)

    @script()
    def layout(lengths: DOUBLE) -> tuple[DOUBLE, DOUBLE]:
        if pad:
            scaled = op.Max(op.Round(lengths / op.ReduceMax(lengths) * size), 1)
        elif crop:
            scaled = op.Floor(lengths * shorter / op.ReduceMin(lengths))
        else:
            scaled = lengths * 0 + shorter
        if floor:
            margin = op.CastLike(op.Cast((scaled - size) / 2, to=INT64.dtype), scaled)
        else:
            margin = op.Round((scaled - size) / 2)
        return scaled, margin

    return layout


def graph(size: int, mode: str) -> ModelProto:
    """From `images` to `resized`. An image that has that size already stays as it is."""
    how = resizing.parse(mode)
    layout = _layout(size, how)
    weights = _weights(how.filter)
    longest = LONGEST * size if how.whole else size
    places = np.arange(size, dtype=np.float64)[:, None]

    @script()
    def resample(images: UINT8, lengths: DOUBLE) -> UINT8:
        scaled, margin = layout(lengths)
        # Pillow either resizes the whole image, which is then cut, or a box with corners in float32.
        if op.ReduceMax(scaled) <= longest:
            start = lengths * 0
            scale = lengths / scaled
        else:
            low = op.Cast(margin * lengths / scaled, to=FLOAT.dtype)
            high = op.Cast((margin + size) * lengths / scaled, to=FLOAT.dtype)
            start = op.CastLike(low, lengths)
            scale = op.CastLike(high - low, lengths) / size
            scaled = lengths * 0 + size
            margin = lengths * 0

        wanted = margin + places  # [size, axis]. Those outside the resized image are black
        outputs = op.Min(op.Max(wanted, 0), scaled - 1)
        shown = op.CastLike(outputs == wanted, wanted)
        rows = weights(outputs[:, :1], lengths[0], start[0], scale[0]) * shown[:, :1]
        columns = weights(outputs[:, 1:], lengths[1], start[1], scale[1]) * shown[:, 1:]
        columns = op.Transpose(columns)  # next to a float64 MatMul, onnxruntime 1.24 fails on it

        planes = op.Transpose(images, perm=[0, 3, 1, 2])
        removed = lengths - scaled
        if removed[0] > op.Max(removed[1] * 2, 0):
            planes = across(down(planes, rows), columns)
        else:
            planes = down(across(planes, columns), rows)
        return op.Transpose(planes, perm=[0, 2, 3, 1])

    @script()
    def resize(images: UINT8["batch", "height", "width", 3]) -> UINT8[...]:  # noqa: F821
        lengths = op.Cast(op.Shape(images, start=1, end=3), to=DOUBLE.dtype)
        if op.ReduceMax(op.Abs(lengths - size)) < 1:
            square = op.Identity(images)
        else:
            square = resample(images, lengths)
        resized = op.Identity(square)  # which names the output
        return resized

    return resize.to_model_proto()
