"""DSON: "Learning to Optimize Domain Specific Normalization for Domain Generalization" (Seo et al., 2020).

Each source has its own copy of every batch norm (nets/source_norm.py), which blends the batch's statistics
with the image's own, by learned shares w and v:

    μ = w · μ_batch + (1 − w) · μ_image,    σ² = v · σ²_batch + (1 − v) · σ²_image

The loss is cross-entropy, with each source passing through its own layers. A prediction averages the logits
of all sources' layers, so it takes one pass for each. Variances are biased, so that a 1×1 map has one.

The layer follows a public copy whose origin we could not establish. The rest, with the defaults, rests on a
summary of the paper.
"""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks, optimizers
from dgjax.algorithms.core.interface import Parents, Task, Weights
from dgjax.algorithms.core.search import OneOf
from dgjax.algorithms.core.supervised import Supervised
from dgjax.algorithms.erm import ERM
from dgjax.model import Spec, Tree
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Fraction, Positive, Whole


class DSON(ERM):
    name = "dson"
    passes = 1.3
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"batch_share": OneOf((0.5, 0.7, 0.9))}

    batch_share: Fraction = 0.5  # where w and v start
    share_rate: Positive = 1.0  # their learning rate, as a multiple of lr
    steps: Whole = 10000
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 0.02
    schedule: optimizers.Schedule = "cosine"
    batch_norm: Literal["frozen", "train"] = "train"

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(super().spec(task), branches="norms")

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        params, stats = super().initial(key, task, parents)
        mix = jnp.full(2, math.log(self.batch_share / (1 - self.batch_share)), jnp.float32)

        def copied(tree: Tree) -> Tree:
            return jax.tree.map(lambda array: jnp.stack([array] * len(task.sources)), tree)

        def with_copies(layer: Tree, its_stats: Tree) -> Tree:
            if "mean" in its_stats:
                return copied(layer | {"mix": mix})
            return layer | {name: with_copies(layer[name], inner) for name, inner in its_stats.items()}

        return Weights(params | {"encoder": with_copies(params["encoder"], stats["encoder"])}, copied(stats))

    def rate(self, path: tuple[str, ...]) -> float:
        return self.share_rate if path[-1] == "mix" else super().rate(path)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.convolutional(self)
        _, stats = jax.eval_shape(
            lambda: get_backbone(self.backbone).init(jax.random.key(0), task.image_size)
        )
        self.require(bool(stats), f"needs batch norm, which {self.backbone} lacks")
        self.require(not self.frozen_blocks, "changes every block's batch norm. Set frozen_blocks to 0")
        self.require(self.batch_share > 0, "needs a batch_share above 0")
