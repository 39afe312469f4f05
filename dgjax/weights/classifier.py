"""A checkpoint's head: the layers from its network's features to the classes.

A state dict does not say in which order its layers run. So layers are taken for the head only if, by their
shapes, no other could come between them and the images, or after them.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np

from dgjax.errors import ConfigError, WeightsError
from dgjax.runtime.words import listed
from dgjax.weights import layouts
from dgjax.weights.port import Found, Tensors
from dgjax.weights.stack import linear_layers, stacks

_OWN_HEADS = re.compile(r"fc|head(\.fc)?|heads\.head|classifier(\.\d)?")  # of timm and torchvision
_FOR_TRAINING = re.compile(r"criterion|loss|aux|discriminator|domain|class_embeddings|queue", re.IGNORECASE)
_ACTS_ALONE = re.compile(r"(temperature|scale|gem[^.]*\.p|pool[^.]*\.p)$", re.IGNORECASE)
_RETRAIN = "To train a new head on the network, give the file as algorithm.weights."


def find_head(
    found: Found, source: str, widths: Collection[int], classes: int, chosen: str | None
) -> list[str]:
    """Its layers, in order. It takes one of `widths` features. `classes` is 0 if their number is unknown."""
    weights = linear_layers(found.rest)
    if not weights:
        raise WeightsError(f"{source} has no classifier. To train one on it, give it as algorithm.weights.")
    layers = {}  # of each possible head, by the name of its last linear one
    inputs = {}
    for stack in stacks(found.rest, widths):
        linear = [name for name in stack if name in weights]
        layers[linear[-1]] = stack
        inputs[linear[-1]] = weights[linear[0]].shape[1]
    readers = [name for name in layers if inputs[name] in widths]
    if chosen:
        candidates = _named(chosen, readers, source)
    else:
        candidates = [name for name in layers if not _is_for_training(found, name)] or list(layers)
    outputs = (1, 2) if classes == 2 else (classes,)
    candidates = [name for name in candidates if len(weights[name]) in outputs] or candidates
    heads = _distinct([name for name in candidates if name in readers], found.rest)
    if not heads:
        raise WeightsError(
            f"In {source}, the head {candidates[-1]} takes {inputs[candidates[-1]]} features, and the "
            f"network gives {min(widths)}. So it pools in another way, or a layer comes first. {_RETRAIN}"
        )
    if len(heads) > 1:
        raise WeightsError(
            f"Several layers in {source} could be its classifier: {listed(heads)}. If one of them reads the "
            f"network's features and gives the classes by itself, name it, as in --head={heads[-1]}"
        )
    head = heads[0]
    copies = [layer for name in layers if _is_copy(name, head, found.rest) for layer in layers[name]]
    in_the_way = [] if chosen else _in_the_way(found, layers[head], copies)
    if in_the_way:
        raise WeightsError(
            f"In {source}, {listed(in_the_way)} may run before or after the linear layer {head}. If "
            f"prediction never uses them, give --head={head}. {_RETRAIN}"
        )
    return layers[head]


def _is_for_training(found: Found, name: str) -> bool:
    """By the part of its name that is inside the module which holds the network."""
    holder = found.place.name.rpartition(".")[0]
    return bool(_FOR_TRAINING.search(name.removeprefix(holder)))


def _named(chosen: str, readers: Sequence[str], source: str) -> list[str]:
    wanted = layouts.unwrapped(chosen).removesuffix(".weight")
    exact = [name for name in readers if name == wanted]
    named = exact or [name for name in readers if name.endswith(f".{wanted}")]
    if not named:
        raise ConfigError(
            f"{source} has no linear layer {chosen!r} on the network's features. "
            f"It has: {listed(readers) or 'none'}."
        )
    return named


def _distinct(layers: Sequence[str], tensors: Tensors) -> list[str]:
    """A module that has two names is saved under both."""
    return [
        name for i, name in enumerate(layers) if not any(_is_copy(name, each, tensors) for each in layers[:i])
    ]


def _is_copy(layer: str, other: str, tensors: Tensors) -> bool:
    pairs = (
        (tensors.get(f"{layer}.{leaf}", 0), tensors.get(f"{other}.{leaf}", 0)) for leaf in ("weight", "bias")
    )
    return all(np.array_equal(*pair) for pair in pairs)


def _in_the_way(found: Found, head: Sequence[str], copies: Collection[str]) -> list[str]:
    """The tensors that, by their shapes, could change what the head's linear layers read or give."""
    linear = {name: weight for name, weight in linear_layers(found.rest).items() if name in head}
    widths = [weight.shape[1] for weight in linear.values()]
    outputs = len(linear[max(linear, key=head.index)])
    prefix = found.place.prefix.removesuffix("features.")
    # No layer outside the network comes before its own head.
    is_own = head[0].startswith(prefix) and _OWN_HEADS.fullmatch(head[0].removeprefix(prefix))
    names = []
    for name, tensor in found.rest.items():
        layer, _, leaf = name.rpartition(".")
        if layer in copies or tensor.dtype.kind in "iub" or _is_for_training(found, name):
            continue
        is_convolution = tensor.ndim == 4 and leaf == "weight"
        before_the_images = is_convolution and len(tensor) in (1, 3)
        gives_features = any(tensor.shape[:1] == (width,) or tensor.size == width for width in widths)
        before = (is_convolution or gives_features) and (not is_own or name.startswith(prefix))
        takes_outputs = leaf == "weight" and tensor.shape[1:] == (outputs,)
        after = takes_outputs or (leaf == "running_mean" and tensor.size == outputs)
        acts_alone = _ACTS_ALONE.search(name) and tensor.size == 1
        if before_the_images or before or after or acts_alone:
            names.append(name)
    return names
