# mypy: ignore-errors
"""`inference.doubt.marks` as an ONNX graph. An image whose outputs are not finite gets both marks."""

import numpy as np
from onnx import ModelProto
from onnxscript import BOOL, FLOAT, script
from onnxscript import opset21 as op

from dgjax.model.gaussian import MOST_COMPONENTS, Gaussian
from dgjax.model.reference import Reference


def graph(reference: Reference, least_confidence: float) -> ModelProto:
    """From `features` and `probabilities` to `unfamiliar` and `abstain`."""
    regions = reference.regions
    means = np.array([region.gaussian.mean[None] for region in regions], np.float32)
    axes = np.array([_scaled_axes(region.gaussian) for region in regions], np.float32)
    radii = np.array([[region.radius] for region in regions], np.float32)
    least = np.array(least_confidence, np.float32)

    @script()
    def marks(features: FLOAT, probabilities: FLOAT) -> tuple[BOOL["batch"], BOOL["batch"]]:  # noqa: F821
        rows = features / op.Sqrt(op.ReduceSumSquare(features, [1]) + 1e-12)
        centred = rows - means  # [region, image, feature]
        explained = op.ReduceSumSquare(centred @ axes, [2], keepdims=0)
        distances = (op.ReduceSumSquare(centred, [2], keepdims=0) - explained) / radii
        inside = op.ReduceMax(op.CastLike(distances < 1, rows), [0], keepdims=0)
        unfamiliar = inside < 1
        abstain = op.Not(op.ReduceMax(probabilities, [1], keepdims=0) >= least)
        return unfamiliar, abstain

    return marks.to_model_proto()


def _scaled_axes(gaussian: Gaussian) -> np.ndarray:
    """`[feature, component]`, filled up with zeros so that all regions have one shape."""
    axes = gaussian.components.T * np.sqrt(1 - gaussian.noise / gaussian.variances)
    return np.pad(axes, [(0, 0), (0, MOST_COMPONENTS - axes.shape[1])])
