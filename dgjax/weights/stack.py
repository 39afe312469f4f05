"""A head of several layers, such as fastai's or `nn.Sequential(Linear, ReLU, Dropout, Linear)`.

A state dict has no entry for an activation or for dropout. It only skips their numbers.
"""

import collections
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dgjax.errors import ConfigError, WeightsError, unknown
from dgjax.nets.layers import ACTIVATIONS, EPSILON
from dgjax.runtime.console import log
from dgjax.runtime.words import listed
from dgjax.weights.port import Tensors

Dense = dict[str, np.ndarray]


def linear_layers(tensors: Tensors) -> dict[str, np.ndarray]:
    """The weight, `[outputs, inputs]`, of each."""
    matrices = {name: each for name, each in tensors.items() if name.endswith(".weight") and each.ndim == 2}
    return {name.removesuffix(".weight"): each for name, each in matrices.items()}


def _number(layer: str) -> tuple[str, int]:
    stem = layer.rstrip("0123456789")
    return stem, int(layer.removeprefix(stem) or -1)


def _in_a_sequence(layer: str) -> bool:
    return layer.rpartition(".")[2].isdecimal()


def stacks(tensors: Tensors, widths: Collection[int]) -> Iterator[list[str]]:
    """The layers whose names differ only by a number, where each linear one takes the outputs of the last."""
    weights = linear_layers(tensors)
    groups = collections.defaultdict(list)
    for layer in sorted({name.rpartition(".")[0] for name in tensors}, key=_number):
        groups[_number(layer)[0]].append(layer)
    for layers in groups.values():
        linear = [weights[layer] for layer in layers if layer in weights]
        in_turn = all(len(first) == second.shape[1] for first, second in pairwise(linear))
        # fc1 and fc2 may both read the features, unlike the members of a Sequential.
        side_by_side = not _in_a_sequence(layers[0]) and any(each.shape[1] in widths for each in linear[1:])
        if linear and in_turn and not side_by_side:
            yield layers
        else:
            yield from ([layer] for layer in layers if layer in weights)


def activation(layers: Sequence[str], tensors: Tensors, notes: Mapping[str, Any], given: str | None) -> str:
    """The user's, or that in a module that was saved whole, or else ReLU. It may be "none"."""
    linear = [layer for layer in layers if layer in linear_layers(tensors)]
    if len(linear) == 1:
        if given:
            raise ConfigError(f"The head {linear[0]} has no hidden layer. Remove --activation.")
        return "none"
    stem, first = _number(linear[0])
    between = [f"{stem}{number}" for number in range(first, _number(linear[-1])[1])]
    skipped = [layer for layer in between if layer not in layers]
    kinds = [notes.get(f"{layer}.__class__", "") for layer in skipped]
    if not given and kinds and all(kinds):
        given = " and ".join({kind.lower() for kind in kinds if "Dropout" not in kind}) or "none"
    if given and given not in ("none", *ACTIVATIONS):
        raise ConfigError(unknown("activation", given, [*ACTIVATIONS, "none"]))
    if not given and not skipped and _in_a_sequence(linear[0]):
        raise ConfigError(f"Say what runs between {listed(linear)}: --activation=relu or --activation=none.")
    if not given:
        log.warning("Assuming a ReLU between the layers %s. Otherwise, give --activation.", listed(linear))
    return given or "relu"


def dense_layers(layers: Sequence[str], tensors: Tensors, source: str, *, activated: bool) -> list[Dense]:
    """The linear maps between the activations. Each batch norm is folded into one of them.

    A linear layer's activation is taken to be the first number that is skipped after it.
    """
    linear = [layer for layer in layers if layer in linear_layers(tensors)]
    dense = [_affine(layers[0], tensors, source)]
    awaited = False  # whether the last linear layer's activation has yet to come
    for before, layer in pairwise(layers):
        awaited |= activated and before in linear[:-1]
        after = _affine(layer, tensors, source)
        if awaited and (layer in linear or _number(layer)[1] > _number(before)[1] + 1):
            dense.append(after)
            awaited = False
        elif len(dense[-1]["kernel"].T) == len(after["kernel"]):
            kernel, bias = dense[-1].values()
            dense[-1] = {"kernel": kernel @ after["kernel"], "bias": bias @ after["kernel"] + after["bias"]}
        else:
            raise WeightsError(f"In {source}, {layer} does not take the outputs of {before}.")
    return [{name: np.array(each, np.float32, order="C") for name, each in layer.items()} for layer in dense]


def _affine(layer: str, tensors: Tensors, source: str) -> Dense:
    """A linear layer or a batch norm, in 64 bits."""
    own = {
        name.rpartition(".")[2]: each
        for name, each in tensors.items()
        if re.fullmatch(rf"{re.escape(layer)}\.\w+", name)
    }
    own = {leaf: each.astype(float) for leaf, each in own.items()}
    if not all(np.isfinite(each).all() for each in own.values()):
        raise WeightsError(f"In {source}, {layer} is not finite. Take a checkpoint from before it diverged.")
    weight = own.get("weight", np.ones(1))
    if len({each.shape[0] for each in own.values() if each.ndim}) > 1:
        raise WeightsError(f"In {source}, the bias of {layer} does not fit its weight.")
    if weight.ndim == 2:
        return {"kernel": weight.T, "bias": own.get("bias", np.zeros(len(weight)))}
    if not own.keys() >= {"running_mean", "running_var"}:
        raise WeightsError(
            f"In {source}, the head's layer {layer} is neither linear nor a batch norm, and dgjax implements "
            "no other. To train a new head on the network, give the file as algorithm.weights."
        )
    gain = weight / np.sqrt(own["running_var"] + EPSILON)
    return {"kernel": np.diag(gain), "bias": own.get("bias", 0) - gain * own["running_mean"]}
