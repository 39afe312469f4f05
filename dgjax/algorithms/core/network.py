"""A model in training mode, on `[example, domain, …]` batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from dgjax.algorithms.core.interface import Batch
from dgjax.model import Model, Tree, cut_name, known_prefix, normalise
from dgjax.nets import heads
from dgjax.nets.backbones import get_backbone
from dgjax.nets.layers import BatchNorm
from dgjax.nets.source_norm import SourceNorm

STATIC = {"static": True}
Forward = Callable[["Network", Batch], tuple[Array, "Network"]]


def merge(tree: Any) -> Any:
    """`[example, domain, …]` as rows. With examples first, each device keeps the rows that it has."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def unmerge(tree: Any, batch: Batch) -> Any:
    return jax.tree.map(lambda x: x.reshape(*batch.labels.shape, *x.shape[1:]), tree)


def copy_name(index: int) -> str:
    """The part that holds a further encoder."""
    return f"encoder_copy{index}"


def is_encoder(part: str) -> bool:
    return part == "encoder" or part.startswith("encoder_copy")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """Each pass returns its output and the network after it: new batch-norm statistics, a new key."""

    model: Model
    key: Array
    train_bn: bool = field(default=False, metadata=STATIC)
    domains: int = field(default=1, metadata=STATIC)  # how many have batch statistics of their own
    dropout: float = field(default=0.0, metadata=STATIC)
    frozen_blocks: tuple[tuple[str, int], ...] = field(default=(), metadata=STATIC)  # how many of each part
    remat: bool = field(default=False, metadata=STATIC)

    @property
    def params(self) -> Tree:
        return self.model.params

    def embed(self, batch: Batch, part: str = "encoder") -> tuple[Array, Network]:
        """Features after dropout, `[example, domain, feature]`, from one pass over all domains."""
        inputs = merge(batch.inputs)
        start = known_prefix(part, inputs)
        x = inputs[cut_name(part, start)] if start else normalise(self._backbone(part), inputs["image"])
        z, net = self.blocks(x, start, part=part)
        z, net = net.drop(z)
        return unmerge(z, batch), net

    def embed_each(self, batch: Batch, domain_statistics: bool = True) -> tuple[Array, Network]:
        """As `embed`, but where batch norm trains, each domain has statistics of its own.

        Several methods' reference code runs one source at a time, with this effect. Predictions use one set
        of statistics for all, and a short run loses much by the mismatch. So the presets turn
        `domain_statistics` off, which makes this `embed`.
        """
        return self.apart(Network.embed, batch) if domain_statistics else self.embed(batch)

    def apart(self, forward: Forward, batch: Batch) -> tuple[Array, Network]:
        """Runs `forward` once, with batch norm as if it ran on one domain after another."""
        output, net = forward(dataclasses.replace(self, domains=batch.labels.shape[1]), batch)
        return output, dataclasses.replace(net, domains=self.domains)

    def map(self, x: Array, domain_statistics: bool = True) -> tuple[Array, Network]:
        """The mapper's output for normalised images. Its batch norm always trains."""
        unet = self.model.spec.mapper
        assert unet is not None
        weights = self.params["mapper"], self.model.stats["mapper"]
        domains = x.shape[1] if domain_statistics else 1
        mapped, stats = unet.apply(*weights, merge(x), train_bn=True, domains=domains, remat=self.remat)
        return mapped.reshape(x.shape), self.with_stats("mapper", stats)

    def classify(self, z: Array) -> Array:
        return self.model.classify(z)

    def head(self, name: str, z: Array) -> Array:
        """The output of a head of one's own: a `new_head` that `extra_params` gave under this name."""
        return heads.mlp(self.params[name], z)

    def logits(self, batch: Batch) -> tuple[Array, Network]:
        z, net = self.embed(batch)
        return net.classify(z), net

    def blocks(
        self, x: Array, start: int = 0, stop: int | None = None, part: str = "encoder"
    ) -> tuple[Array, Network]:
        """Runs some blocks of a backbone on rows of normalised images or of activations."""
        backbone = get_backbone(self._backbone(part))
        stop = len(backbone.blocks) if stop is None else stop
        frozen = dict(self.frozen_blocks).get("encoder" if is_encoder(part) else part, 0)
        first_trained = min(max(start, frozen), stop)
        params = self.params[part]
        stats = self.model.stats.get(part, {})
        key, dropout_key = jax.random.split(self.key)
        if start < first_trained:
            x, _ = backbone.apply(params, stats, x, start=start, stop=first_trained, remat=self.remat)
        if first_trained < stop:
            x, stats = backbone.apply(
                params,
                stats,
                x,
                train_bn=self.train_bn,
                domains=self.domains,
                norm_layer=SourceNorm if self.model.spec.branches == "norms" else BatchNorm,
                dropout_key=dropout_key,
                start=first_trained,
                stop=stop,
                remat=self.remat,
            )
        return x, self.with_stats(part, stats)._with_key(key)

    def drop(self, z: Array) -> tuple[Array, Network]:
        key, dropout_key = jax.random.split(self.key)
        return heads.dropout(dropout_key, z, self.dropout), self._with_key(key)

    def with_part(self, part: str, params: Tree, stats: Tree) -> Network:
        model = Model(self.model.spec, self.params | {part: params}, self.model.stats | {part: stats})
        return dataclasses.replace(self, model=model)

    def with_stats(self, part: str, stats: Tree) -> Network:
        return self._with(self.model.stats | {part: stats}, self.key) if stats else self

    def _backbone(self, part: str) -> str:
        return self.model.spec.towers["encoder" if is_encoder(part) else part]

    def _with_key(self, key: Array) -> Network:
        return dataclasses.replace(self, key=key)

    def _with(self, stats: Tree, key: Array) -> Network:
        return dataclasses.replace(self, model=Model(self.model.spec, self.params, stats), key=key)
