"""The `Model` that every method ends in: its spec, its heads, its graph, and its folder."""

from dgjax.model.graph import Inputs, Model, Outputs, Tree, cut_name, known_prefix, normalise
from dgjax.model.spec import Mask, Partner, Spec

__all__ = [
    "Inputs",
    "Mask",
    "Model",
    "Outputs",
    "Partner",
    "Spec",
    "Tree",
    "cut_name",
    "known_prefix",
    "normalise",
]
