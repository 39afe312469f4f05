"""DA-ERM: "Adaptive Methods for Real-World Domain Generalization" (Dubey et al., 2021).

Stage 1 learns a prototype μ_e for each domain (domain_embedder.py). The classifier reads it beside the
features f(x):

    loss = cross-entropy(MLP([f(x), μ_e]), y) + γ · MMD between the domains' f(x)

γ = 0 is plain DA-ERM; the authors' code defaults to 0.1. On a new domain μ is the mean embedding of some
of its unlabelled images, so **this method uses target images at test time**, and its results say so.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, Task, Weights
from dgjax.algorithms.core.losses import cross_entropy, is_zero
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised, handed_down
from dgjax.algorithms.domain_embedder import DomainEmbedder
from dgjax.algorithms.mmd import mmd
from dgjax.model import Model, Spec, Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole


class DAERM(Supervised):
    name = "da_erm"
    title = "DA-ERM"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = {"lr": LogUniform(-5.5, -3.5), "gamma": LogUniform(-1, 1)}

    embedder: DomainEmbedder | None = None  # None is the authors' stage 1 on this backbone
    gamma: NonNegative = 0.0
    hidden: Count = 1024
    steps: Whole = 4000
    batch_size: Count = 12
    lr: Positive = 1e-4
    weight_decay: NonNegative = 1e-4
    schedule: optimizers.Schedule = "cosine"
    eval_every: Count = 100

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        risk = cross_entropy(net.model.classify(z, batch.inputs), batch.labels)
        if is_zero(self.gamma):
            return Loss(risk, net)
        penalty = mmd(heads.project(net.params["head"]["neck"], z))
        return Loss(risk + self.gamma * penalty, net, {"risk": risk, "penalty": penalty})

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        params, stats = super().initial(key, task, parents)
        neck_key, mlp_key = jax.random.split(jax.random.fold_in(key, 9))
        width = self.spec(task).width
        context = parents["embedder"].params["prototypes"].shape[1]
        mlp = heads.init_mlp(mlp_key, [width + context, self.hidden, len(task.classes)])
        return Weights(
            params | {"head": {"neck": heads.init_dense(neck_key, width, width), "mlp": mlp}}, stats
        )

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        phi = parents["embedder"]
        head = {"projection": phi.params["head"], "prototypes": phi.params["prototypes"]}
        params = params | {"context": phi.params["encoder"], "context_head": head}
        return Model(self.spec(task), params, stats | {"context": phi.stats.get("encoder", {})})

    def parents(self, task: Task) -> Mapping[str, Any]:
        return {**super().parents(task), "embedder": self._stage1()}

    def spec(self, task: Task) -> Spec:
        return dataclasses.replace(super().spec(task), context=self._stage1().backbone)

    def _stage1(self) -> DomainEmbedder:
        return handed_down(self, self.embedder or DomainEmbedder())
