"""Epi-FCR: "Episodic Training for Domain Generalization" (Li et al., 2019), as in the authors' code.

Each source s has an encoder f_s and a head c_s that learn from it alone. The shared f and c must also work
with those partners, on images that the partners never see, and with a head r that stays random:

    loss = Σ_s R_s(c ∘ f) + λ_f · R_i(c_j ∘ f) + λ_c · R_i(c ∘ f_j) + λ_r · Σ_s R_s(r ∘ f)

R_s is the cross-entropy on source s, and i ≠ j are drawn at each step. The authors train the partners just
before the shared pair, on batches of their own; here all share one batch and one update.
"""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task, Weights
from dgjax.algorithms.core.losses import cross_entropy, risks
from dgjax.algorithms.core.milestones import Milestone
from dgjax.algorithms.core.network import Network, copy_name
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole


class EpiFCR(Supervised):
    name = "epi_fcr"
    title = "Epi-FCR"
    needs_domains = True
    passes = 2.1
    reads_pixels = True
    milestones: ClassVar[Mapping[str, int]] = {**Supervised.milestones, "episodes_from": 1}
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "encoder_weight": LogUniform(-1, 0.7),
        "head_weight": LogUniform(-2, 0),
        "random_weight": LogUniform(-2, 0),
    }

    encoder_weight: NonNegative = 2.0  # λ_f
    head_weight: NonNegative = 0.05  # λ_c
    random_weight: NonNegative = 0.1  # λ_r
    episodes_from: Milestone = 501 / 3001  # before this step, all three are 0
    steps: Whole = 3001
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 1e-3
    weight_decay: NonNegative = 1e-4
    eval_every: Count = 100
    domain_statistics: bool = True  # see `Network.embed_each`

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        labels = batch.labels
        z, net = net.embed_each(batch, self.domain_statistics)
        own, encoders, net = partners(net, batch)
        own_logits = jax.vmap(heads.mlp, out_axes=1)(net.params["heads"], own)

        i, j = jax.random.permutation(ctx.key, len(own))[:2]
        f_j, c_j = jax.tree.map(lambda each: jax.lax.stop_gradient(each[j]), (encoders, net.params["heads"]))
        foreign, _ = net.with_part("encoder", *f_j).embed(batch.domains(i[None]))
        terms = {
            "risk": risks(net.classify(z), labels).sum(),
            "partners": risks(own_logits, labels).sum(),
            "encoder": cross_entropy(heads.mlp(c_j, z[:, i]), labels[:, i]),
            "head": cross_entropy(net.classify(foreign[:, 0]), labels[:, i]),
            "random": risks(heads.dense(net.params["random_head"], z), labels).sum(),
        }
        episodes = self.encoder_weight * terms["encoder"] + self.head_weight * terms["head"]
        episodes += self.random_weight * terms["random"]
        return Loss(
            terms["risk"] + terms["partners"] + (ctx.step >= self.episodes_from) * episodes, net, terms
        )

    def encoder_copies(self, task: Task) -> int:
        return len(task.sources)

    def extra_params(self, key: Array, task: Task) -> Tree:
        keys = jax.random.split(key)
        widths = self.spec(task).width, len(task.classes)
        return {
            "heads": heads.init_mlps(keys[0], len(task.sources), widths),
            "random_head": heads.init_dense(keys[1], *widths),
        }

    def frozen(self, path: tuple[str, ...]) -> bool:
        return path[0] == "random_head" or super().frozen(path)

    def rate(self, path: tuple[str, ...]) -> float:
        return self.head_rate if path[0] == "heads" else super().rate(path)


def partners(net: Network, batch: Batch) -> tuple[Array, Weights, Network]:
    """Each source's features under its own encoder, and those encoders, both stacked by source."""
    names = [copy_name(s) for s in range(batch.labels.shape[1])]
    copies = (Weights(net.params[name], net.model.stats[name]) for name in names)
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *copies)

    def one(key: Array, source: Any) -> tuple[Array, Any]:
        weights, s = source
        partner = dataclasses.replace(net.with_part("encoder", *weights), key=key)
        features, after = partner.embed(batch.domains(s[None]))
        return after.key, (features[:, 0], after.model.stats["encoder"])

    key, (features, stats) = jax.lax.scan(one, net.key, (stacked, jnp.arange(len(names))))
    for s, name in enumerate(names):
        net = net.with_stats(name, jax.tree.map(operator.itemgetter(s), stats))
    return features, stacked._replace(stats=stats), dataclasses.replace(net, key=key)
