"""The encoders by name, each behind pure functions so that nothing outside `nets` needs Flax."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import safetensors

from dgjax.errors import ConfigError, WeightsError, unknown
from dgjax.nets import configs, families, layers, ops, resnet
from dgjax.nets.alexnet import AlexNet
from dgjax.nets.families import HALF, IMAGENET_MEAN, IMAGENET_STD, Colour, Design, Scalable
from dgjax.nets.layers import BatchNorm, Chain, Mode, Tree
from dgjax.nets.vit import ViT
from dgjax.runtime import hub

REGISTERED = "registered"  # the source of weights that came with `register_backbone`


@dataclass(frozen=True)
class Backbone:
    """An encoder made of named blocks. The last block gives `[N, d]` features.

    The top-level keys of its params and stats are block names. A block with neither has no key.
    """

    module: Callable[[], nn.Module]
    blocks: tuple[str, ...]
    weights: str | None = None
    """The default source of pretrained weights. None for a network that trains from scratch."""
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    min_size: int = 32
    maps: bool = True
    """Whether the blocks before the last give NHWC convolutional maps."""
    patch: int = 1
    """The side of a transformer's patches."""
    design: Design | None = None
    """None for a network outside the families that other libraries share."""
    variables: Callable[[], Mapping[str, Any]] | None = None
    """The pretrained Flax variables of a user's module."""

    @property
    def reads_text(self) -> bool:
        """Whether its features share a space with those of a text tower."""
        vit = self.module
        return isinstance(vit, ViT) and bool(vit.clip or vit.siglip) and not vit.mean_pool

    @property
    def resize(self) -> str | None:
        """How its publishers make an image square, where that is known."""
        return _RESIZING.get(self.weights or "") or (self.design.resize if self.design else None)

    def takes(self, image_size: int) -> bool:
        """Whole patches, or its own size: one SigLIP was trained at 384 px in patches of 14."""
        own_size = self.design.image_size if self.design else None
        return image_size % self.patch == 0 or image_size == own_size

    def init(self, key: jax.Array, image_size: int) -> tuple[Tree, Tree]:
        """Random (params, stats)."""
        return layers.init(self.module(), key, image_size)

    def apply(
        self,
        params: Tree,
        stats: Tree,
        x: jax.Array,
        *,
        train_bn: bool = False,
        domains: int = 1,
        norm_layer: type[BatchNorm] = BatchNorm,
        dropout_key: jax.Array | None = None,
        start: int = 0,
        stop: int | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, Tree]:
        """Runs `blocks[start:stop]` in the dtype of `x`, and returns their output and all the statistics.

        `x` is normalised NHWC images, or what enters block `start`. Features come back as float32.
        Batch norm uses the stored statistics unless `train_bn`; see `Mode`. Dropout is off without a key.
        """
        args = (x, Mode(train_bn, domains, norm_layer), start, stop, remat)
        y, stats = layers.apply(self.module(), params, stats, *args, dropout_key=dropout_key)
        return (y.astype(jnp.float32) if self.blocks[-1] in self.blocks[start:stop] else y), stats

    def infer(
        self, params: Tree, stats: Tree, x: jax.Array, start: int = 0, stop: int | None = None
    ) -> jax.Array:
        """The output of `apply` outside training. The first blocks have large maps and few weights."""
        if start == 0 and self.maps:
            start = min(3, stop or len(self.blocks))
            x = ops.in_cache(lambda x: self.apply(params, stats, x, stop=start)[0], x)
        return self.apply(params, stats, x, start=start, stop=stop)[0]

    def width(self, image_size: int) -> int:
        """The number of features, d."""
        return layers.output(self.module, image_size).shape[-1]

    def operations(self, image_size: int) -> float:
        """Roughly those of one image's forward pass. A ResNet uses a weight about as often as a ViT/16."""
        weights = sum(
            array.size for array in jax.tree.leaves(layers.shapes(self.module, image_size)["params"])
        )
        return 2 * weights * (image_size / max(self.patch, 16 * self.maps)) ** 2

    def map_shapes(self, image_size: int) -> list[tuple[int, int, int]]:
        """The height, width and channels after each block but the last, for a backbone with `maps`."""
        return [layers.output(self.module, image_size, stop).shape[1:] for stop in range(1, len(self.blocks))]


def _blocks(module: Callable[[], Chain]) -> tuple[str, ...]:
    return tuple(name for name, _ in module().blocks)


def _backbone(design: Design, weights: str | None) -> Backbone:
    network = design.network
    limits: Any = dict(min_size=63) if isinstance(network, AlexNet) else {}
    if isinstance(network, ViT):
        limits = dict(min_size=network.patch, patch=network.patch, maps=False)
    module = design if design.neck else network
    return Backbone(module, _blocks(module), weights, design.mean, design.std, design=design, **limits)


_VIT_B16: Any = dict(width=768, depth=12, heads=12, patch=16, grid=14, layer_scale=False)
_PRETRAINED = {
    "resnet18": (Design(resnet.resnet18), "timm/resnet18.tv_in1k"),
    "resnet50": (Design(resnet.resnet50), "timm/resnet50.tv_in1k"),
    "alexnet": (Design(AlexNet()), "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"),
    "dinov2_small": (Design(ViT(384, 12, 6)), "facebook/dinov2-small"),
    "dinov2_base": (Design(ViT(768, 12, 12)), "facebook/dinov2-base"),
    "dinov2_large": (Design(ViT(1024, 24, 16)), "facebook/dinov2-large"),
    "dinov2_small_concat": (Design(ViT(384, 12, 6, concat=True)), "facebook/dinov2-small"),
    "dinov2_base_concat": (Design(ViT(768, 12, 12, concat=True)), "facebook/dinov2-base"),
    "dinov2_large_concat": (Design(ViT(1024, 24, 16, concat=True)), "facebook/dinov2-large"),
    "vit_b16": (Design(ViT(**_VIT_B16, epsilon=1e-12), HALF, HALF), "google/vit-base-patch16-224"),
    "siglip_b16": (Design(ViT(**_VIT_B16, siglip=True), HALF, HALF), "google/siglip-base-patch16-224"),
}
_RESIZING = {f"facebook/dinov2-{size}": "crop:0.875:bicubic" for size in ("small", "base", "large")}
_RESIZING["google/siglip-base-patch16-224"] = "squash:bicubic"
BUILT_IN = {name: _backbone(*each) for name, each in _PRETRAINED.items()}
BUILT_IN["small"] = Backbone(resnet.small, _blocks(resnet.small), min_size=8)
ON_THE_HUB = {  # short names for hub ids
    "densenet121": "timm/densenet121.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "convnext_atto": "timm/convnext_atto.d2_in1k",
    "convnext_tiny": "timm/convnext_tiny.fb_in1k",
    "mobilenetv3_small_100": "timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100": "timm/mobilenetv3_large_100.ra_in1k",
}
_defined: dict[str, Backbone] = {}  # by a hub's config, an import or a saved model
_registered: dict[str, Backbone] = {}


def get_backbone(name: str) -> Backbone:
    backbones = BUILT_IN | _defined | _registered
    if name in backbones:
        return backbones[name]
    model = ON_THE_HUB.get(name, name)
    if not hub.is_id(model):
        raise ConfigError(
            f"{unknown('backbone', name, [*BUILT_IN, *ON_THE_HUB, *_registered])} Or give a hub id, such as "
            "timm/resnet34.a1_in1k. For a network of your own, call dgjax.register_backbone first, in "
            "every process that trains or loads the model: --plugin=FILE.py runs a file that does."
        )
    hub.refresh_once(model)
    design = configs.design(model, functools.partial(hub.find, model))
    define(name, _sized_from_the_hub(design, model) if isinstance(design.network, Scalable) else design)
    return _defined[name]


def _sized_from_the_hub(design: Design, model: str) -> Design:
    """timm's config names a member and does not describe it."""
    file = hub.find(model, "model.safetensors")
    if file is None:
        raise WeightsError(
            f"{model} has no model.safetensors, so its widths are unknown. Use `dgjax import`."
        )
    with safetensors.safe_open(file, "numpy") as tensors:
        shapes = {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    members = families.sized(design.network, shapes, model)
    if "" not in members:
        raise WeightsError(f"The weights of {model} are not those of the network in its config.")
    return dataclasses.replace(design, network=members[""])


def define(name: str, design: Design) -> None:
    """Makes `name` stand for `design`, for good: compiled functions know a backbone only by its name."""
    known = BUILT_IN | _defined | _registered
    if name in known and known[name].design != design:
        raise ConfigError(f"The backbone {name} is another network in this process. Use a new process.")
    _defined.setdefault(name, _backbone(design, name if hub.is_id(name) else ON_THE_HUB.get(name)))


class _UserBlock(nn.Module):
    """Maps the two switches of a block, batch norm and dropout, to the one `train` of a user's module."""

    factory: Callable[[], nn.Module]

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        # Frozen statistics must stay frozen, even though that switches off the module's dropout too.
        dropout_only = self.has_rng("dropout") and not self.variables.get("batch_stats")
        module = self.factory().clone(parent=self, name="module")
        if not mode.train or mode.domains == 1:
            return module(x, mode.train or dropout_only)
        domains = jnp.unstack(x.reshape(-1, mode.domains, *x.shape[1:]), axis=1)
        return jnp.stack([module(rows, True) for rows in domains], 1).reshape(len(x), -1)


def register_backbone(
    name: str,
    module_factory: Callable[[], nn.Module],
    *,
    mean: Colour = IMAGENET_MEAN,
    std: Colour = IMAGENET_STD,
    min_size: int = 8,
    weights: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
) -> None:
    """Makes a Linen module available as `backbone=name`, in one block.

    `module_factory()` returns a module whose `__call__(x, train)` maps normalised NHWC images to `[N, d]`
    features. It may use `batch_stats` and a `"dropout"` generator. Registering a name again replaces it.
    `weights` are its pretrained variables, as `module.init` lays them out, or a function that loads them
    when training needs them. Without any, it trains from scratch.
    """
    if name in BUILT_IN:
        raise ConfigError(f"{name!r} is a built-in backbone. Register yours under another name.")
    if isinstance(module_factory, nn.Module) or not callable(module_factory):
        raise ConfigError("register_backbone takes a function that returns a module: `lambda: MyNet(...)`.")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ConfigError(f"mean and std need three numbers each, and std must be positive: {mean}, {std}.")
    if not (weights is None or callable(weights) or isinstance(weights, Mapping)):
        raise ConfigError(
            "weights takes Flax variables, or a function that loads them: `lambda: load(path)`."
        )
    module = functools.partial(Chain, (("network", functools.partial(_UserBlock, module_factory)),))
    features = layers.output(module, max(min_size, 224))
    if len(getattr(features, "shape", ())) != 2:
        found = getattr(features, "shape", type(features).__name__)
        raise ConfigError(f"Backbone {name!r} must return [N, d] features, and for one image gives {found}.")
    _registered[name] = Backbone(
        module,
        ("network",),
        None if weights is None else REGISTERED,
        families.colour(mean),
        families.colour(std),
        min_size=min_size,
        maps=False,
        variables=functools.cache(weights) if callable(weights) else lambda: weights or {},
    )
