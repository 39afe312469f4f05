"""Joins the network's graph to the resizing before it and the marks of doubt after it."""

from onnx import GraphProto, ModelProto, compose, inliner

from dgjax.inference.onnx import marks, resize
from dgjax.model import Spec
from dgjax.model.reference import Reference


def add_resizing(network: GraphProto, spec: Spec) -> None:
    """Replaces the input `resized` by `images`, of any height and width."""
    before = _part(resize.graph(spec.image_size, spec.resize), "resize/")
    for position, node in enumerate(before.node):
        network.node.insert(position, node)
    network.value_info.append(network.input[0])
    network.input[0].CopyFrom(before.input[0])


def add_doubt(network: GraphProto, reference: Reference, least_confidence: float) -> None:
    """Turns the outputs `features` and `probabilities` into `probabilities`, `unfamiliar` and `abstain`."""
    after = _part(marks.graph(reference, least_confidence), "doubt/")
    network.node.extend(after.node)
    del network.output[0]
    network.output.extend(after.output)


def _part(model: ModelProto, prefix: str) -> GraphProto:
    """Plain nodes, with inner names that no other part has."""
    graph = inliner.inline_local_functions(model).graph
    return compose.add_prefix_graph(graph, prefix, rename_inputs=False, rename_outputs=False)
