"""The whole graph: resizing, the network, and the marks of doubt. And the check of a smaller file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from dgjax.errors import ConfigError
from dgjax.inference.onnx import convert, marks
from dgjax.inference.onnx.builder import Builder, Value
from dgjax.inference.onnx.resize import resize
from dgjax.model.reference import Reference
from dgjax.model.spec import Spec
from dgjax.runtime.console import progress

Graphs = Mapping[str, ModelProto]  # "function", and for DA-ERM "context"
RESIZED = "resized"  # the converted graph's first input
MOST_CHANGE = 0.1  # in any probability, for a smaller file
MOST_MEAN_CHANGE = 0.02


def add_resizing(model: ModelProto, spec: Spec) -> None:
    """Puts the input `images`, of any height and width, in place of `RESIZED`."""
    op = Builder("resize")
    resize(Value(op, "images"), spec.image_size, spec.resize, RESIZED)
    graph = model.graph
    for node in reversed(op.nodes):
        graph.node.insert(0, node)
    graph.value_info.append(graph.input[0])
    shape: list[Any] = ["batch", "height", "width", 3]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("images", TensorProto.UINT8, shape))


def add_doubt(model: ModelProto, reference: Reference, least: float) -> None:
    """Turns the outputs `features` and `probabilities` into `probabilities`, `unfamiliar` and `abstain`."""
    op = Builder("doubt")
    graph = model.graph
    added = [
        marks.unfamiliar(Value(op, "features"), reference, "unfamiliar"),
        marks.abstain(Value(op, "probabilities"), least, "abstain"),
    ]
    graph.node.extend(op.nodes)
    del graph.output[0]
    graph.output.extend(
        helper.make_tensor_value_info(mark.name, TensorProto.BOOL, ["batch"]) for mark in added
    )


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
        (others["context"],) = convert.session(graphs["context"]).run(None, {"images": images[:16]})
    session = convert.session(graphs["function"])
    shown = progress(images, desc="check", unit="image")
    rows = [session.run(None, {"images": image[None], **others}) for image in shown]
    return [np.concatenate(column) for column in zip(*rows, strict=True)]
