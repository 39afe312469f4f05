"""A model in training mode, on `[example, domain, …]` batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dgjax import devices
from dgjax.algorithms.interface import Batch
from dgjax.model import Model, Tree, cut_name, known_prefix, normalise
from dgjax.nets import heads
from dgjax.nets.backbones import get_backbone

STATIC = {"static": True}


def merge(tree: Any) -> Any:
    """`[example, domain, …]` as rows. With examples first, each device keeps the rows that it has."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def unmerge(tree: Any, batch: Batch) -> Any:
    return jax.tree.map(lambda x: x.reshape(*batch.labels.shape, *x.shape[1:]), tree)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """Each pass returns its output and the network after it: new batch-norm statistics, a new key."""

    model: Model
    key: Array
    train_bn: bool = field(default=False, metadata=STATIC)
    dropout: float = field(default=0.0, metadata=STATIC)
    frozen_blocks: int = field(default=0, metadata=STATIC)  # these run as at inference
    remat: bool = field(default=False, metadata=STATIC)

    @property
    def params(self) -> Tree:
        return self.model.params

    def embed(self, batch: Batch, part: str = "encoder") -> tuple[Array, Network]:
        """Features after dropout, `[example, domain, feature]`, from one pass over all domains."""
        inputs = merge(batch.inputs)
        start = known_prefix(part, inputs)
        x = (
            inputs[cut_name(part, start)]
            if start
            else normalise(self.model.spec.towers[part], inputs["image"])
        )
        z, net = self.blocks(x, start, part=part)
        z, net = net.drop(z)
        return unmerge(z, batch), net

    def embed_each(self, batch: Batch) -> tuple[Array, Network]:
        """As `embed`, with a pass for each domain in turn, which matters only if batch norm trains."""
        return self.each_domain(Network.embed, batch) if self.train_bn else self.embed(batch)

    def classify(self, z: Array) -> Array:
        return self.model.classify(z)

    def logits(self, batch: Batch) -> tuple[Array, Network]:
        z, net = self.embed(batch)
        return net.classify(z), net

    def each_domain(
        self, forward: Callable[[Network, Batch], tuple[Array, Network]], batch: Batch
    ) -> tuple[Array, Network]:
        """Runs `forward` on one domain after another, and joins its outputs along the domain axis."""

        def one(carried: tuple[Tree, Array], domain: Array) -> tuple[tuple[Tree, Array], Array]:
            output, net = forward(self._with(*carried), batch.domains(domain[None]))
            return (net.model.stats, net.key), output[:, 0]

        # Inside a loop, XLA's CPU backend runs the gradients of convolutions several times slower.
        domains = jnp.arange(batch.labels.shape[1])
        carried, outputs = jax.lax.scan(one, (self.model.stats, self.key), domains, unroll=devices.on_cpu())
        return jnp.moveaxis(outputs, 0, 1), self._with(*carried)

    def blocks(
        self, x: Array, start: int = 0, stop: int | None = None, part: str = "encoder"
    ) -> tuple[Array, Network]:
        """Runs some blocks of a backbone on rows of normalised images or of activations."""
        backbone = get_backbone(self.model.spec.towers[part])
        stop = len(backbone.blocks) if stop is None else stop
        thawed = min(max(start, self.frozen_blocks), stop)
        params, stats = self.params[part], self.model.stats.get(part, {})
        key, dropout_key = jax.random.split(self.key)
        if start < thawed:
            x, _ = backbone.apply(params, stats, x, start=start, stop=thawed, remat=self.remat)
        if thawed < stop:
            mode: dict[str, Any] = dict(train_bn=self.train_bn, dropout_key=dropout_key, remat=self.remat)
            x, stats = backbone.apply(params, stats, x, start=thawed, stop=stop, **mode)
        return x, self.with_stats(part, stats)._with_key(key)

    def drop(self, z: Array) -> tuple[Array, Network]:
        key, dropout_key = jax.random.split(self.key)
        return heads.dropout(dropout_key, z, self.dropout), self._with_key(key)

    def with_stats(self, part: str, stats: Tree) -> Network:
        return self._with(self.model.stats | {part: stats}, self.key) if stats else self

    def _with_key(self, key: Array) -> Network:
        return dataclasses.replace(self, key=key)

    def _with(self, stats: Tree, key: Array) -> Network:
        return dataclasses.replace(self, model=Model(self.model.spec, self.params, stats), key=key)
