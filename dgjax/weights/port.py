"""Finds a network among a checkpoint's tensors, under any prefix, and lays it out as `dgjax.nets` does."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dgjax.errors import WeightsError
from dgjax.nets import families, layers
from dgjax.nets.backbones import get_backbone
from dgjax.nets.families import Network
from dgjax.nets.resnet import ResNet
from dgjax.nets.vit import ViT
from dgjax.runtime.words import listed
from dgjax.weights import layouts

Tensors = Mapping[str, np.ndarray]

LUMA = (0.299, 0.587, 0.114)  # as in Pillow's convert("L")

# What pretraining alone used, text towers and counters.
_IDLE = re.compile(r"(.*\.)?(mask_token|num_batches_tracked|position_ids|text_(model|projection)\..*)")
# Names that show why a network's usual tensors are not all there.
_CAUSES = {
    r"lora_|\.base_layer\.": "it holds LoRA adapters. Merge them first, as merge_and_unload() does",
    r"reg(ister)?_token|dist(illation)?_token": "it has register or distillation tokens, which dgjax lacks",
    r"fc_norm\.": "it takes the mean of its tokens, and dgjax takes the class token",
    r"zero_point|_packed_params": "it is quantised. Save the network in 16 or 32 bits",
    r"weight_(orig|g)$|parametrizations\.": "it is pruned or reparametrised. Make that permanent first",
}


class Place(NamedTuple):
    """Where a network may be: its tensors' names are `prefix` and then those that `layout` gives."""

    prefix: str
    layout: layouts.Layout
    shapes: dict[str, tuple[int, ...]]  # by full name, as upstream has them

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".") or "."


class Found(NamedTuple):
    weights: dict[str, Any]  # `params` and `stats`
    place: Place
    rest: dict[str, np.ndarray]  # the other tensors that go with it, such as its head
    others: list[str]  # the file's other networks, and its copies of this one
    grey: bool  # whether it takes one channel

    def left_out(self, used: Iterable[str] = ()) -> str:
        """For a card, so without the names that hold a path, as those of Lightning's callbacks do."""
        unused = [*self.others, *sorted(self.rest.keys() - set(used))]
        return listed(
            dict.fromkeys(re.sub(r"[\w -]*[^\w. -].*", "…", name, flags=re.DOTALL) for name in unused), 12
        )


def network_of(backbone: str) -> Network:
    design = get_backbone(backbone).design
    if design is None or design.neck:
        raise WeightsError(
            f"No file of weights fits the backbone {backbone!r}: leave its weights unset. A network of your "
            "own brings them through register_backbone(weights=…), and otherwise trains from scratch."
        )
    return design.network


def sized(network: Network, tensors: Tensors, source: str, chosen: str | None, option: str) -> Network:
    """The member of the network's family that the tensors hold. The arguments are those of `find`."""
    shapes = {name: tensor.shape for name, tensor in layouts.plain_names(tensors).items()}
    members = families.sized(network, shapes, source)
    if isinstance(network, families.Scalable) and not members:
        raise _misfit(source, f"a {type(network).__name__}", _cause(network, [], tensors))
    names = [prefix.removesuffix(".") or "." for prefix in members]
    picked = [members[prefix] for prefix in _picked(list(members), chosen)] or list(members.values())
    if len(set(picked)) > 1:
        raise WeightsError(
            f"{source} holds several networks: {listed(names)}. Choose one, as in {option}{names[-1]}"
        )
    return picked[0] if picked else network


def find(
    network: Network,
    tensors: Tensors,
    source: str,
    what: str,
    chosen: str | None = None,
    option: str = "--network=",
) -> Found:
    """`what` names the network in messages. Of several, `chosen` picks one: users give it after `option`."""
    tensors = layouts.plain_names(tensors)
    places = _places(network, tensors)
    fitting = [place for place in places if not _fault(network, place, tensors)]
    if not fitting:
        raise _misfit(source, what, _cause(network, places, tensors))
    prefixes = _picked([place.prefix for place in fitting], chosen)
    picked = [place for place in fitting if place.prefix in prefixes]
    if not picked or not all(_same(picked[0], other, tensors) for other in picked[1:]):
        names = [place.name for place in picked or fitting]
        problem = "holds several networks" if picked else f"has no {what} under {chosen!r}, but under"
        raise WeightsError(f"{source} {problem}: {listed(names, 10)}. Choose one, as in {option}{names[-1]}")
    place = picked[0]
    whole = [each for each in places if each.shapes.keys() <= tensors.keys()]
    others = [each for each in whole if each not in picked]
    in_networks = {name for each in whole for name in each.shapes}
    rest = {
        name: tensor
        for name, tensor in tensors.items()
        if name not in in_networks
        and not _is_idle(network, picked, name)
        and _closeness(name, picked) >= _closeness(name, others)
    }
    names = [f"the network {each.name}" for each in others] + [f"its copy {each.name}" for each in picked[1:]]
    weights = fill(layers.shapes(network), tensors, place.layout, source, what, place.prefix)
    grey = any(_is_grey(tensors[name].shape, shape) for name, shape in place.shapes.items())
    return Found(weights, place, rest, names, grey)


def for_epsilon(weights: dict[str, Any], trained: Network, network: Network) -> dict[str, Any]:
    """timm and torchvision give one MobileNetV3 different epsilons. The variances make up for that."""
    shift = getattr(trained, "epsilon", 0) - getattr(network, "epsilon", 0)
    return jax.tree.map_with_path(
        lambda path, array: array + shift if path[-1].key == "var" else array, weights
    )


def fill(
    wanted: Mapping[str, Any],
    tensors: Tensors,
    layout: layouts.Layout,
    source: str,
    what: str,
    prefix: str = "",
) -> dict[str, Any]:
    """An array for each of the `wanted` shapes."""

    def take(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        name = prefix + layouts.upstream_name(layout, path)
        if problem := _tensor_fault(name, _upstream_shape(wanted.shape), tensors):
            raise _misfit(source, what, problem)
        tensor = tensors[name]
        if _is_grey(tensor.shape, _upstream_shape(wanted.shape)):
            tensor = tensor * np.array(LUMA, np.float32)[:, None, None]
        tensor = tensor.reshape(_upstream_shape(wanted.shape))
        # [out, in, height, width] becomes [height, width, in, out], and [out, in] becomes [in, out].
        axes = {4: (2, 3, 1, 0), 2: (1, 0)}.get(tensor.ndim, range(tensor.ndim))
        ported = np.ascontiguousarray(tensor.transpose(axes), np.float32)
        if not np.isfinite(ported).all():
            raise WeightsError(
                f"In {source}, {name} is not finite. Take a checkpoint from before it diverged."
            )
        return ported

    return jax.tree.map_with_path(take, wanted)


def _upstream_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = {4: (3, 2, 0, 1), 2: (1, 0)}.get(len(shape), range(len(shape)))
    return tuple(shape[axis] for axis in axes)


def _places(network: Network, tensors: Tensors) -> list[Place]:
    """Each prefix under which a good part of a layout's names is found, the fullest first."""
    places = []
    for layout in layouts.of(network):
        leaves = jax.tree.leaves_with_path(layers.shapes(network))
        wanted = {layouts.upstream_name(layout, path): _upstream_shape(leaf.shape) for path, leaf in leaves}
        prefixes = collections.Counter(
            name[:start] for name in tensors for start in range(len(name)) if name[start:] in wanted
        )
        for prefix, found in prefixes.items():
            if found > len(wanted) / 4:
                places.append(Place(prefix, layout, {prefix + name: each for name, each in wanted.items()}))
    return sorted(places, key=lambda place: len(place.shapes.keys() - tensors.keys()))


def _picked(prefixes: Sequence[str], chosen: str | None) -> list[str]:
    """The prefixes that are `chosen`, or else start with it, or else have it inside."""
    if not chosen:
        return list(prefixes)
    part = layouts.unwrapped(chosen.removesuffix(".") + ".")
    exact = [prefix for prefix in prefixes if part == (prefix or ".")]
    starting = [prefix for prefix in prefixes if prefix.startswith(part)]
    return exact or starting or [prefix for prefix in prefixes if f".{part}" in prefix]


def _same(first: Place, second: Place, tensors: Tensors) -> bool:
    pairs = zip(first.shapes, second.shapes, strict=True)
    return all(np.array_equal(tensors[one], tensors[other], equal_nan=True) for one, other in pairs)


def _closeness(name: str, places: Sequence[Place]) -> int:
    """The most parts that a name shares with the prefix of one of `places`."""
    starts = [name[: dot.end()] for dot in re.finditer(r"\.", name)]
    return sum(any(place.prefix.startswith(start) for place in places) for start in starts)


def _is_idle(network: Network, places: Sequence[Place], name: str) -> bool:
    pools_by_mean = isinstance(network, ViT) and network.mean_pool  # so SigLIP's own pooling never runs
    in_pooling = name.startswith(tuple(f"{place.prefix}head." for place in places))
    return bool(_IDLE.fullmatch(name)) or (pools_by_mean and in_pooling)


def _is_grey(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether this is a first convolution for one channel. It will read each colour by its share of grey."""
    return shape[1:2] == (3,) and len(shape) == 4 and found == (shape[0], 1, *shape[2:])


def _tensor_fault(name: str, shape: tuple[int, ...], tensors: Tensors) -> str:
    if name not in tensors:
        return f"{name} is missing"
    found = tensors[name].shape
    # A dense layer may be stored as a 1×1 convolution.
    if found in (shape, (*shape, 1, 1)) or _is_grey(found, shape):
        return ""
    if len(found) == 4 and shape[1:2] == (3,) and found[1] != 3:
        return f"{name} takes images of {found[1]} channels, and dgjax gives it one or three"
    if tensors[name].dtype.kind in "iu":
        return f"{name} is quantised. Save the network in 16 or 32 bits"
    return f"{name} has the shape {found}, where {shape} is needed"


def _fault(network: Network, place: Place, tensors: Tensors) -> str:
    """Why the network is not at this place. Its layers must have no more: ResNet-34's include ResNet-18's."""
    for name, shape in place.shapes.items():
        if problem := _tensor_fault(name, shape, tensors):
            return problem
    own = {name.removeprefix(place.prefix).partition(".")[0] for name in place.shapes} - {"classifier"}
    for name, tensor in tensors.items():
        if not name.startswith(place.prefix) or name in place.shapes or _is_idle(network, [place], name):
            continue
        part, _, below = name.removeprefix(place.prefix).partition(".")
        # Variants of timm's have more tokens, or a norm before the layers or the pooling.
        is_token = not below and tensor.ndim == 3 and tensor.size > 3
        if (part in own and not name.startswith(f"{place.prefix}head.fc.")) or is_token or part == "norm_pre":
            return f"it has no place for {name}, so the network was changed or is a variant"
    return ""


def _cause(network: Network, places: Sequence[Place], tensors: Tensors) -> str:
    """Why no place fits."""
    if not tensors:
        return "it holds no named tensors. Save the network's state_dict()"
    for pattern, cause in _CAUSES.items():
        if any(re.search(pattern, name) for name in tensors):
            return cause
    held = _resnet_held(tensors)
    if held and families.RESNETS[held] != network:
        return f"its layers are those of the backbone {held}"
    if places:
        return _fault(network, places[0], tensors)
    return (
        f"it holds another kind of network, with tensors such as {listed(tensors, 3)}. {families.SUPPORTED}"
    )


def _resnet_held(tensors: Tensors) -> str | None:
    lengths: dict[int, int] = {}
    for name in tensors:
        if found := re.search(r"layer(\d)\.(\d+)\.bn1\.weight$", name):
            stage = int(found[1])
            lengths[stage] = max(lengths.get(stage, 0), int(found[2]) + 1)
    bottleneck = any(name.endswith("layer1.0.conv3.weight") for name in tensors)
    held = ResNet(tuple(lengths[stage] for stage in sorted(lengths)), bottleneck)
    return next((name for name, each in families.RESNETS.items() if each == held), None)


def _misfit(source: str, what: str, problem: str) -> WeightsError:
    if re.search(r"-\d+-of-\d+\.\w+$", source):
        problem = "it is one shard of several. Give the folder"
    return WeightsError(f"The weights {source} do not fit {what}: {problem.removesuffix('.')}.")
