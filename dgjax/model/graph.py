"""The one inference graph that every method ends in.

    image -> [mapper] -> encoder -> features -> [* mask(image)] -> head -> logits
              LRDG                                DISPEL

A model reads a dict of inputs, each with one row per example:

- `"image"`: RGB `[N, size, size, 3]`, as uint8 or in [0, 1]. The networks compute in its float dtype.
- `"PART@K"`: what the first K blocks of a backbone made of the image, when that is already known.
- `"context"`, or else `"domain"` (the index of a source): read by DA-ERM's head alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dgjax.errors import DataError
from dgjax.model.heads import unit
from dgjax.model.reference import Reference
from dgjax.model.spec import Spec
from dgjax.nets import chains, gumbel, heads
from dgjax.nets.backbones import get_backbone
from dgjax.nets.source_norm import SourceNorm

Tree = dict[str, Any]
Inputs = Mapping[str, Array]
LUMA = (0.299, 0.587, 0.114)


class Outputs(NamedTuple):
    logits: Array
    features: Array  # before any mask
    mask: Array  # ones, for a model without one


def normalise(backbone: str, image: Array) -> Array:
    """An image in [0, 1] or of uint8, on the scale that the backbone was pretrained with."""
    image = _as_floats(image)
    mean, std = jnp.array(get_backbone(backbone).mean), jnp.array(get_backbone(backbone).std)
    return ((image - mean) / std).astype(image.dtype)


def _as_floats(image: Array) -> Array:
    return jnp.asarray(image) / 255 if image.dtype == jnp.uint8 else image


def _grey(image: Array) -> Array:
    image = _as_floats(image)
    return jnp.broadcast_to((image * jnp.array(LUMA, image.dtype)).sum(-1, keepdims=True), image.shape)


def _resized(image: Array, size: int) -> Array:
    """Antialiased and bilinear, as two matrix products, which every export format has."""
    image = _as_floats(image)
    side = image.shape[1]
    scale = side / size
    centres = (np.arange(size)[:, None] + 0.5) * scale
    weights = np.maximum(0, 1 - abs(np.arange(side) + 0.5 - centres) / max(scale, 1))
    weights = (weights / weights.sum(1, keepdims=True)).astype(image.dtype)
    rows = jnp.einsum("yh,nhwc->nywc", weights, image, precision="highest")
    return jnp.einsum("xw,nywc->nyxc", weights, rows, precision="highest")


def _check(inputs: Inputs) -> None:
    """Pixels on another scale would get a confident, wrong answer. Under `jit`, values cannot be seen."""
    if not isinstance(inputs, Mapping):
        raise DataError('A model takes {"image": batch}. For files, PIL images or arrays, use dgjax.embed.')
    if (image := inputs.get("image")) is None:
        return
    fits = len(getattr(image, "shape", ())) == 4 and image.shape[-1] == 3
    if fits and image.dtype != jnp.uint8:
        fits = jnp.issubdtype(image.dtype, jnp.floating)
        if fits and not isinstance(image, jax.core.Tracer):
            fits = bool(np.all(abs(np.asarray(image, np.float32) - 0.5) < 1))  # resampling overshoots
    if not fits:
        raise DataError(
            "A model takes RGB images [batch, height, width, 3], as uint8 or as floats from 0 to 1 that are "
            "not normalised. dgjax.embed and dgjax.predict take other forms."
        )


def cut_name(part: str, blocks: int) -> str:
    """The input that stands for the first `blocks` blocks of `part`."""
    return f"{part}@{blocks}"


def known_prefix(part: str, inputs: Inputs) -> int:
    """How many blocks of `part` the inputs have been through already."""
    return max((int(name.split("@")[1]) for name in inputs if name.startswith(f"{part}@")), default=0)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Model:
    """A spec and its arrays, as a pytree. Calling it is pure, with batch norm's stored statistics.

    `card` says how the model was made and what it scored, `path` is its folder, and `reference` is what it
    remembers of its sources. None passes through a JAX transformation, whose result they would not describe.
    """

    spec: Spec
    params: Tree = field(repr=False)
    stats: Tree = field(repr=False)
    card: Mapping[str, Any] = field(default_factory=dict, repr=False)
    path: str | None = None
    reference: Reference | None = field(default=None, repr=False)

    def __call__(self, inputs: Inputs) -> Outputs:
        _check(inputs)
        features = self.tower("encoder", inputs)
        if partner := self.spec.partner:
            features = jnp.concatenate([unit(features), self.tower("partner", inputs) / partner.scale], -1)
        mask = jnp.broadcast_to(self.mask(inputs), features.shape)
        return Outputs(self.classify(features * mask, inputs), features, mask)

    def mapped(self, image: Array) -> Array:
        """What the encoder sees: the normalised image, after the mapper if there is one."""
        x = normalise(self.spec.backbone, _grey(image) if self.spec.grey else image)
        if self.spec.mapper is None:
            return x
        return self.spec.mapper.apply(self.params["mapper"], self.stats.get("mapper", {}), x)[0]

    def mapped_pixels(self, image: Array) -> Array:
        """`mapped`, back on the scale of pixels. It may leave [0, 1]."""
        backbone = get_backbone(self.spec.backbone)
        return self.mapped(image) * jnp.array(backbone.std) + jnp.array(backbone.mean)

    def tower(self, part: str, inputs: Inputs, stop: int | None = None) -> Array:
        """The features of one of `spec.towers`, or its activations after `stop` blocks."""
        name, start = self.spec.towers[part], known_prefix(part, inputs)
        backbone = get_backbone(name)
        if start == (stop or len(backbone.blocks)):
            return inputs[cut_name(part, start)]
        if start:
            x = inputs[cut_name(part, start)]
        elif part == "partner":
            alone = self.partner()
            return alone.tower("encoder", {"image": _resized(inputs["image"], alone.spec.image_size)}, stop)
        elif part != "encoder":
            x = normalise(name, inputs["image"])
        elif len(self.members) > 1:
            return jnp.concatenate([member.tower(part, inputs) for member in self.members], -1)
        elif self.spec.branches:
            return self.encode(inputs["image"])[0]
        else:
            x = self.mapped(inputs["image"])
        return backbone.infer(self.params[part], self.stats.get(part, {}), x, start, stop)

    def encode(self, image: Array, train_bn: bool = False) -> tuple[Array, Tree]:
        """The features and the statistics from one whole pass of an encoder that is no ensemble."""
        backbone, x = get_backbone(self.spec.backbone), self.mapped(image)
        params, stats = self.params["encoder"], self.stats.get("encoder", {})
        if self.spec.branches == "chains":
            return chains.encode(backbone, params, stats, x, train_bn)
        if self.spec.branches == "norms":  # an image passes through every source's layers
            count = len(self.spec.sources)
            copies = jnp.stack([x] * count, 1).reshape(-1, *x.shape[1:])
            z, stats = backbone.apply(params, stats, copies, train_bn=train_bn, norm_layer=SourceNorm)
            return z.reshape(-1, count, z.shape[-1]).mean(1), stats
        return backbone.apply(params, stats, x, train_bn=train_bn)

    @property
    def members(self) -> list[Model]:
        """The models in an ensemble, or else this one."""
        return [self] if self.spec.members == 1 else [self.member(i) for i in range(self.spec.members)]

    def member(self, index: int) -> Model:
        """The mapper and encoder of one member of an ensemble."""

        def pick(tree: Tree) -> Tree:
            stacked = {part: tree[part] for part in ("mapper", "encoder") if part in tree}
            return jax.tree.map(lambda leaf: leaf[index], stacked)

        return Model(dataclasses.replace(self.spec, members=1), pick(self.params), pick(self.stats))

    def partner(self) -> Model:
        """The second encoder, as a model without a head."""
        assert self.spec.partner
        fields = dataclasses.asdict(self.spec.partner)
        spec = dataclasses.replace(self.spec, **fields, partner=None, grey=False, masks=())
        return Model(spec, {"encoder": self.params["partner"]}, {"encoder": self.stats.get("partner", {})})

    def mask(self, inputs: Inputs) -> Array:
        """The product of the model's masks, in a shape that broadcasts against the features."""
        product = jnp.ones(())
        for i, mask in enumerate(self.spec.masks):
            if mask.generator is None:
                product *= self.params[f"mask{i}"]["keep"]
            else:
                layer = self.params[f"mask{i}"]
                a = heads.dense(layer, self.tower(f"generator{i}", inputs))
                kept = gumbel.infer(a, mask.inference, mask.tau, mask.samples)
                product *= 1 - layer["strength"] * (1 - kept) if "strength" in layer else kept
        return product

    def classify(self, features: Array, inputs: Inputs | None = None) -> Array:
        """The predictor. Only a head with a context reads `inputs`."""
        return self.spec.head.classify(self.params, features, inputs or {})

    def context(self, inputs: Inputs) -> Array:
        """Each image's domain embedding. Their mean over a domain is that domain's context."""
        return heads.project(self.params["context_head"]["projection"], self.tower("context", inputs))

    def tree_flatten(self) -> tuple[tuple[Tree, Tree], Spec]:
        return (self.params, self.stats), self.spec

    @classmethod
    def tree_unflatten(cls, spec: Spec, arrays: tuple[Tree, Tree]) -> Model:
        return cls(spec, *arrays)
