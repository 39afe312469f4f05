"""D-SAMs: "Domain Generalization with Domain-Specific Aggregation Modules" (D'Innocente and Caputo, 2018).

Each source has a side chain of 1×1 convolutions (nets/chains.py), which takes in the backbone's maps one
after another, and a head at its end:

    loss = cross-entropy of each chain on its own source

A prediction averages all chains' logits. The authors' chains take in every residual unit, and they validate a
source by the other sources' chains. Here a chain takes in each block, the heads share their bias, and the
whole model is validated. AlexNet's dense layers go unused.
"""

import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks, optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, Task, Weights
from dgjax.algorithms.core.losses import cross_entropy
from dgjax.algorithms.core.network import Network, merge, unmerge
from dgjax.algorithms.core.search import OneOf
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Spec, normalise
from dgjax.nets import chains
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Fraction, NonNegative, Positive, Whole


class DSAM(Supervised):
    name = "d_sam"
    title = "D-SAMs"
    passes = 1.5
    needs_domains = True
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"chain_dropout": OneOf((0.0, 0.1, 0.5))}

    chain_dropout: Fraction = 0.5
    dropout: Fraction = 0.5
    steps: Whole = 3300
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 5e-4
    schedule: optimizers.Schedule = "steps"
    batch_norm: Literal["frozen", "train"] = "train"

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        *blocks, last = get_backbone(self.backbone).blocks
        x = normalise(self.backbone, merge(batch.images))
        maps = []
        for level in range(len(blocks)):
            x, net = net.blocks(x, level, level + 1)
            maps.append(unmerge(x, batch))
        sources = batch.labels.shape[1]
        each = (net.params["encoder"][last][f"chain{s}"] for s in range(sources))
        links = jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)
        run_each = jax.vmap(chains.run, in_axes=(0, 1, 0, None), out_axes=1)
        z, net = net.drop(run_each(links, maps, jax.random.split(ctx.key, sources), self.chain_dropout))
        # The heads lie one under another in one kernel, so an image's other chains are given as zeros.
        alone = (z[:, :, None] * jnp.eye(sources)[:, :, None]).reshape(len(z), sources, -1)
        return Loss(cross_entropy(net.classify(alone), batch.labels), net)

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(super().spec(task), branches="chains")

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        params, stats = super().initial(key, task, parents)
        backbone = get_backbone(self.backbone)
        keys = jax.random.split(jax.random.fold_in(key, 9), len(task.sources))
        new = {f"chain{s}": chains.init(own, backbone, task.image_size) for s, own in enumerate(keys)}
        return Weights(params | {"encoder": params["encoder"] | {backbone.blocks[-1]: new}}, stats)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.convolutional(self)
        checks.no_probe(self)
        most = len(get_backbone(self.backbone).blocks) - 1
        self.require(self.frozen_blocks <= most, f"can freeze at most {most} blocks, and not its chains")
