"""`inference.doubt.marks` as ONNX nodes, in float64 as there."""

import numpy as np

from dgjax.inference.onnx.builder import Value, integers
from dgjax.model.reference import Reference, Region


def unfamiliar(features: Value, reference: Reference, name: str) -> Value:
    """Whether each row lies in no region, as one that is not a number does."""
    op = features.op
    rows = features.astype(np.float64)
    rows = rows / op("Sqrt", (rows * rows).sum() + 1e-12)
    inside = [(_distances(rows, region) < 1).astype(np.float32) for region in reference.regions]
    regions = op("Squeeze", op("Sum", *inside), integers([1]))
    return op("Less", regions, np.array(0.5, np.float32), name=name)


def _distances(rows: Value, region: Region) -> Value:
    mean, components, variances, noise = (each.astype(np.float64) for each in region.gaussian)
    centred = rows - mean
    squares = (centred * centred).sum()
    if len(variances):
        along = centred @ components.T
        squares = squares - (along * along * (1 - noise / variances)).sum()
    return squares / region.radius


def abstain(probabilities: Value, least: float, name: str) -> Value:
    """Whether each row's confidence is below `least`, or is not a number."""
    op = probabilities.op
    confidence = op("ReduceMax", probabilities, integers([1]), keepdims=0).astype(np.float64)
    return op("Not", op("GreaterOrEqual", confidence, least), name=name)
