"""A checkpoint's classifier: the linear layer on its network's features, and the names of its classes.

A state dict does not say in which order its layers run. So a layer is taken for the head only if, by their
shapes, no other could come between it and the images, or after it.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dgjax.errors import ConfigError, WeightsError
from dgjax.runtime.console import log
from dgjax.runtime.words import count, listed
from dgjax.weights import layouts
from dgjax.weights.port import Found, Tensors

_OWN_HEADS = ("fc", "head", "heads.head", "classifier.6")  # where timm and torchvision put theirs
_FOR_TRAINING = re.compile(r"criterion|loss|aux|discriminator|domain|class_embeddings|queue", re.IGNORECASE)
_ACTS_ALONE = re.compile(r"(temperature|scale|gem[^.]*\.p|pool[^.]*\.p)$", re.IGNORECASE)
_ABOUT_CLASSES = re.compile(r"^(?!.*(domain|col))(.*(class|label|categor|vocab)|names$)", re.IGNORECASE)
_RETRAIN = "To train a new head on the network, give the file as algorithm.weights."
_NO_NAME = re.compile(r"(LABEL_)?\d+")


def linear_layers(tensors: Tensors) -> dict[str, np.ndarray]:
    """The weight, `[outputs, inputs]`, of each."""
    matrices = {name: each for name, each in tensors.items() if name.endswith(".weight") and each.ndim == 2}
    return {name.removesuffix(".weight"): each for name, each in matrices.items()}


def find_head(found: Found, source: str, widths: Collection[int], classes: int, chosen: str | None) -> str:
    """The layer's name. It takes one of `widths` features. `classes` is 0 if their number is unknown."""
    layers = linear_layers(found.rest)
    if not layers:
        raise WeightsError(f"{source} has no classifier. To train one on it, give it as algorithm.weights.")
    readers = [name for name, weight in layers.items() if weight.shape[1] in widths]
    if chosen:
        candidates = _named(chosen, readers, source)
    else:
        candidates = [name for name in layers if not _is_for_training(found, name)] or list(layers)
    outputs = (1, 2) if classes == 2 else (classes,)
    candidates = [name for name in candidates if len(layers[name]) in outputs] or candidates
    heads = _distinct([name for name in candidates if name in readers], found.rest)
    for head in heads or candidates:
        _refuse_a_stack(found, head, source)
    if not heads:
        raise WeightsError(
            f"In {source}, the layer {candidates[-1]} takes {layers[candidates[-1]].shape[1]} features, and "
            f"the network gives {min(widths)}. So the head has several linear layers, or pools in another "
            f"way, and dgjax imports a head of one. {_RETRAIN}"
        )
    if len(heads) > 1:
        raise WeightsError(
            f"Several layers in {source} could be its classifier: {listed(heads)}. If one of them reads the "
            f"network's features and gives the classes by itself, name it, as in --head={heads[-1]}"
        )
    in_the_way = [] if chosen else _in_the_way(found, heads[0])
    if in_the_way:
        raise WeightsError(
            f"In {source}, {listed(in_the_way)} may run before or after the linear layer {heads[0]}, and "
            f"dgjax imports a head of one layer. If prediction never uses them, give --head={heads[0]}. "
            f"{_RETRAIN}"
        )
    return heads[0]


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


def _refuse_a_stack(found: Found, head: str, source: str) -> None:
    """Numbered layers of one module, of which each takes the outputs of the last, surely run in turn."""
    module, _, number = head.rpartition(".")
    layers = linear_layers(found.rest)
    stack = [name for name in layers if re.fullmatch(rf"{re.escape(module)}\.\d+", name)]
    stack.sort(key=lambda name: int(name.rpartition(".")[2]))
    if not number.isdecimal() or len(stack) < 2 or len(layers[stack[0]]) != layers[stack[1]].shape[1]:
        return
    cause = f"The head of {source} has {'two' if len(stack) == 2 else len(stack)} linear layers"
    if found.place.layout is layouts.NUMBERED_RESNET:
        cause = f"The layers are numbered, as fastai saves them. {cause}"
    raise WeightsError(f"{cause} ({listed(stack)}), and dgjax imports a head of one. {_RETRAIN}")


def _in_the_way(found: Found, head: str) -> list[str]:
    """The tensors that, by their shapes, could change what the head reads or gives."""
    outputs, width = found.rest[f"{head}.weight"].shape
    prefix = found.place.prefix
    is_own = head in [prefix + name for name in _OWN_HEADS]  # so no layer outside the network comes before it
    copies = [name for name in linear_layers(found.rest) if _is_copy(name, head, found.rest)]
    names = []
    for name, tensor in found.rest.items():
        layer, _, leaf = name.rpartition(".")
        if layer in copies or tensor.dtype.kind in "iub" or _is_for_training(found, name):
            continue
        is_convolution = tensor.ndim == 4 and leaf == "weight"
        before_the_images = is_convolution and len(tensor) == 3
        gives_features = tensor.shape[:1] == (width,) or tensor.size == width
        before = (is_convolution or gives_features) and (not is_own or name.startswith(prefix))
        takes_outputs = leaf == "weight" and tensor.shape[1:] == (outputs,)
        after = takes_outputs or (leaf == "running_mean" and tensor.size == outputs)
        acts_alone = _ACTS_ALONE.search(name) and tensor.size == 1
        if before_the_images or before or after or acts_alone:
            names.append(name)
    return names


def head_weights(tensors: Tensors, head: str, source: str) -> dict[str, np.ndarray]:
    """One output z becomes the logits 0 and z, whose softmax gives the second class sigmoid(z)."""
    weights = {"kernel": tensors[f"{head}.weight"].T}
    if f"{head}.bias" in tensors:
        weights["bias"] = tensors[f"{head}.bias"]
    outputs = weights["kernel"].shape[1:]
    if weights.get("bias", weights["kernel"][0]).shape != outputs:
        raise WeightsError(f"In {source}, the bias of {head} does not fit its weight.")
    weights = {name: np.array(each, np.float32, order="C") for name, each in weights.items()}
    if not all(np.isfinite(each).all() for each in weights.values()):
        raise WeightsError(f"In {source}, {head} is not finite. Take a checkpoint from before it diverged.")
    if outputs == (1,):
        return {name: np.concatenate([np.zeros_like(each), each], -1) for name, each in weights.items()}
    return weights


def stored_classes(notes: Mapping[str, Any]) -> dict[str, list[str]]:
    """The lists of classes in a checkpoint or config, by their keys, each in the order of the outputs."""
    about = {key: value for key, value in notes.items() if _ABOUT_CLASSES.search(key.rpartition(".")[2])}
    if "id2label" in about:  # transformers predicts by this one, and label2id is often left as it was
        about = {"id2label": about["id2label"]}
    ordered = {key: _in_order(value) for key, value in about.items()}
    return {key: [name.strip() for name in names] for key, names in ordered.items() if names}


def _in_order(value: Any) -> list[str]:
    """From a list of names, or a dict from names to numbers or from numbers to names."""
    if isinstance(value, list):
        return value if all(isinstance(name, str) for name in value) else []
    if not isinstance(value, dict):
        return []
    numbers = [str(i) for i in range(len(value))]
    forwards = {str(key): str(each) for key, each in value.items()}
    backwards = {each: key for key, each in forwards.items()}
    # Where both sides count from 0, as with the folders 0, 1, 10, 2, the side of texts has the names.
    texts_first = all(isinstance(each, str) for each in value.values())
    for by_number in (forwards, backwards) if texts_first else (backwards, forwards):
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    return []


def class_names(given: Sequence[str], stored: Mapping[str, list[str]], outputs: int) -> tuple[str, ...]:
    """The user's names, which must agree with any that were stored, or else those."""
    needed = max(outputs, 2)
    lists = {key: names for key, names in stored.items() if len(names) == needed}
    # A dict gives each class's number, while a list beside it may be in any order.
    numbered = {key: names for key, names in lists.items() if re.search("(2|_to_)(id|ind|class|label)", key)}
    lists = numbered or lists
    if not given and len({tuple(names) for names in lists.values()}) > 1:
        each = "; ".join(f"{key} has {listed(names)}" for key, names in lists.items())
        raise ConfigError(
            f"The model lists its classes in several ways: {each}. Give the right one as --classes."
        )
    names = list(given or next(iter(lists.values()), []))
    if len(names) != needed or not all(names):
        raise _miscounted(outputs, sum(map(bool, names)))
    if given:
        _check_given(names, lists)
    if outputs == 1 and [names[0]] in stored.values():
        raise ConfigError(f"The model's one output stands for {names[0]!r}, so name that class second.")
    repeated = sorted({name for name in names if names.count(name) > 1})
    if repeated:
        log.warning("These names stand for several outputs, and get their numbers: %s", ", ".join(repeated))
    return tuple(f"{name} ({i})" if name in repeated else name for i, name in enumerate(names))


def _miscounted(outputs: int, named: int) -> ConfigError:
    if outputs == 1:
        return ConfigError(
            "The classifier has one output, a logit that decides between two classes. Name both, and second "
            "the one that a high logit stands for: --classes=NEGATIVE,POSITIVE"
        )
    return ConfigError(
        f"The classifier has {outputs} outputs, and {count(named, 'class')} {'is' if named == 1 else 'are'} "
        "named. Name each, in the order of the outputs: --classes=A,B,…"
    )


def _check_given(given: Sequence[str], lists: Mapping[str, list[str]]) -> None:
    for name in given:
        if given.count(name) > 1:
            raise ConfigError(f"{name!r} names two classes. Give each a name of its own.")
    if not lists or any(_agree(given, names) for names in lists.values()):
        return
    key, names = next(iter(lists.items()))
    reordered = sorted(map(_letters, given)) == sorted(map(_letters, names))
    raise ConfigError(
        f"The model's own {key} has {'these classes in another order' if reordered else 'other classes'}: "
        f"{listed(names, 20)}. Leave --classes out. To rename them, edit spec.json in the imported model."
    )


def _agree(given: Sequence[str], stored: Sequence[str]) -> bool:
    """A stored number may be given a name, but not another place."""
    return all(
        _letters(ours) == _letters(theirs) or (_NO_NAME.fullmatch(theirs) and ours not in stored)
        for ours, theirs in zip(given, stored, strict=True)
    )


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
