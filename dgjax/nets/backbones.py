"""The encoders by name, each behind pure functions so that nothing outside `nets` needs Flax."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.errors import ConfigError, unknown
from dgjax.nets import alexnet, layers, ops, resnet
from dgjax.nets.layers import Chain, Tree
from dgjax.nets.vit import ViT

Colour = tuple[float, float, float]

IMAGENET_MEAN: Colour = (0.485, 0.456, 0.406)
IMAGENET_STD: Colour = (0.229, 0.224, 0.225)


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
    """An image's side must be a multiple of it."""

    def init(self, key: jax.Array, image_size: int) -> tuple[Tree, Tree]:
        """Random (params, stats)."""
        return layers.init(self.module(), key, image_size)

    def apply(
        self,
        params: Tree,
        stats: Tree,
        x: jax.Array,
        *,
        train_bn: int = False,
        dropout_key: jax.Array | None = None,
        start: int = 0,
        stop: int | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, Tree]:
        """Runs `blocks[start:stop]` in the dtype of `x`, and returns their output and all the statistics.

        `x` is normalised NHWC images, or what enters block `start`. Features come back as float32.
        Batch norm uses the stored statistics unless `train_bn` (see `layers`). Dropout is off without a key.
        """
        args = (x, train_bn, start, stop, remat)
        y, stats = layers.apply(self.module(), params, stats, *args, dropout_key=dropout_key)
        return (y.astype(jnp.float32) if self.blocks[-1] in self.blocks[start:stop] else y), stats

    def width(self, image_size: int) -> int:
        """The number of features, d."""
        return _output(self.module, image_size).shape[-1]


@functools.cache
def _output(module: Callable[[], nn.Module], image_size: int) -> Any:
    """The shape of a network's output for one image."""
    image = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    with ops.stock():
        return jax.eval_shape(lambda x: module().init_with_output(jax.random.key(0), x)[0], image)


def _built_in(module: Callable[[], Chain], **fields: Any) -> Backbone:
    return Backbone(module, tuple(name for name, _ in module().blocks), **fields)


def _transformer(vit: ViT, weights: str, **fields: Any) -> Backbone:
    return _built_in(vit, weights=weights, min_size=vit.patch, patch=vit.patch, maps=False, **fields)


_BUILT_IN = {
    "resnet18": _built_in(resnet.resnet18, weights="timm/resnet18.tv_in1k"),
    "resnet50": _built_in(resnet.resnet50, weights="timm/resnet50.tv_in1k"),
    "alexnet": _built_in(
        alexnet.alexnet,
        weights="https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
        min_size=63,
    ),
    "dinov2_small": _transformer(ViT(384, 12, 6), "facebook/dinov2-small"),
    "dinov2_base": _transformer(ViT(768, 12, 12), "facebook/dinov2-base"),
    "dinov2_large": _transformer(ViT(1024, 24, 16), "facebook/dinov2-large"),
    "dinov2_small_concat": _transformer(ViT(384, 12, 6, concat=True), "facebook/dinov2-small"),
    "dinov2_base_concat": _transformer(ViT(768, 12, 12, concat=True), "facebook/dinov2-base"),
    "dinov2_large_concat": _transformer(ViT(1024, 24, 16, concat=True), "facebook/dinov2-large"),
    "vit_b16": _transformer(
        ViT(768, 12, 12, patch=16, grid=14, layer_scale=False, epsilon=1e-12),
        "google/vit-base-patch16-224",
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
    ),
    "siglip_b16": _transformer(
        ViT(768, 12, 12, patch=16, grid=14, layer_scale=False, siglip=True),
        "google/siglip-base-patch16-224",
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
    ),
    "small": _built_in(resnet.small, min_size=8),
}
_registered: dict[str, Backbone] = {}


def get_backbone(name: str) -> Backbone:
    backbones = _BUILT_IN | _registered
    if name not in backbones:
        raise ConfigError(
            f"{unknown('backbone', name, backbones)} For a network of your own, call "
            "dgjax.register_backbone first, in every process that trains or loads the model."
        )
    return backbones[name]


class _UserBlock(nn.Module):
    """Maps the two switches of a block, batch norm and dropout, to the one `train` of a user's module."""

    factory: Callable[[], nn.Module]

    @nn.compact
    def __call__(self, x: jax.Array, train_bn: int) -> jax.Array:
        # Frozen statistics must stay frozen, even though that switches off the module's dropout too.
        dropout_only = self.has_rng("dropout") and not self.variables.get("batch_stats")
        module = self.factory().clone(parent=self, name="module")
        if train_bn <= 1:
            return module(x, bool(train_bn) or dropout_only)
        domains = jnp.unstack(x.reshape(-1, train_bn, *x.shape[1:]), axis=1)
        return jnp.stack([module(rows, True) for rows in domains], 1).reshape(len(x), -1)


def register_backbone(
    name: str,
    module_factory: Callable[[], nn.Module],
    *,
    mean: Colour = IMAGENET_MEAN,
    std: Colour = IMAGENET_STD,
    min_size: int = 8,
) -> None:
    """Makes a Linen module available as `backbone=name`, to be trained from scratch as a single block.

    `module_factory()` returns a module whose `__call__(x, train)` maps normalised NHWC images to `[N, d]`
    features. It may use `batch_stats` and a `"dropout"` generator. Registering a name again replaces it.
    """
    if name in _BUILT_IN:
        raise ConfigError(f"{name!r} is a built-in backbone. Register yours under another name.")
    if isinstance(module_factory, nn.Module) or not callable(module_factory):
        raise ConfigError("register_backbone takes a function that returns a module: `lambda: MyNet(...)`.")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ConfigError(f"mean and std need three numbers each, and std must be positive: {mean}, {std}.")
    module = functools.partial(Chain, (("network", functools.partial(_UserBlock, module_factory)),))
    features = _output(module, max(min_size, 224))
    if len(getattr(features, "shape", ())) != 2:
        found = getattr(features, "shape", type(features).__name__)
        raise ConfigError(f"Backbone {name!r} must return [N, d] features, and for one image gives {found}.")
    colours: Any = dict(mean=tuple(map(float, mean)), std=tuple(map(float, std)))
    _registered[name] = Backbone(
        module,
        ("network",),
        min_size=min_size,
        maps=False,
        **colours,
    )
