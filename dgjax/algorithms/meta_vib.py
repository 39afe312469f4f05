"""MetaVIB: "Learning to Learn with Variational Information Bottleneck for Domain Generalization".

Du et al., 2020. One source is held out, and h̄_c is the mean feature of class c in the others. One small
network gives a Gaussian over that class's weights, ψ_c ~ q(h̄_c), and another over a latent, z ~ p(h):

    loss = E cross-entropy(ψ · z / √dim z, y) + β · KL[p(h) ‖ p(h̄_y)],   on the held-out source

This rests on the paper's abstract and two summaries of it. The rest is ours. Every source is held out in turn
within a step. Running class means stand in for a class that a batch lacks, and make the final ψ. Features are
centred on the mean of the class means, since what all classes share would swamp their differences. p is a
single layer and a prediction uses both Gaussians' means, so the model has a plain linear head.
"""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, State, Task, Weights
from dgjax.algorithms.core.losses import class_totals, cross_entropy, domain_labels
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Model, Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, Fraction, NonNegative, Positive

Gaussian = tuple[Array, Array]  # mean and standard deviation


class MetaVIB(Supervised):
    name = "meta_vib"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"beta": LogUniform(-4, -2)}

    beta: NonNegative = 1e-3
    latent: Count = 256
    samples: Count = 10
    ema: Fraction = 0.9  # of the running class means
    lr: Positive = 1e-4

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        h, net = net.embed(batch)
        labels = batch.labels
        running = ctx.memory
        sums, counts = class_totals(h, labels, len(running))
        others = (counts.sum(0) - counts)[..., None]  # [held-out source, class, 1]
        means = jnp.where(others > 0, (sums.sum(0) - sums) / jnp.maximum(others, 1), running)
        centre = means.mean(1)
        h = h - centre
        means = means - centre[:, None]

        p = gaussian(heads.dense(net.params["latent"], h))
        psi = class_weights(net.params, means)
        prior = gaussian(heads.dense(net.params["latent"], means[domain_labels(labels), labels]))
        z_key, psi_key = jax.random.split(ctx.key)
        logits = (
            jnp.einsum("edsk,dcsk->edsc", self.draw(z_key, p), self.draw(psi_key, psi)) / self.latent**0.5
        )
        risk = cross_entropy(logits, jnp.broadcast_to(labels[..., None], logits.shape[:-1]))
        bottleneck = kl(p, prior).mean()

        seen = counts.sum(0)[:, None]
        share = (seen > 0) * jnp.maximum(1 / (ctx.step + 1), 1 - self.ema)
        running += share * (sums.sum(0) / jnp.maximum(seen, 1) - running)
        return Loss(risk + self.beta * bottleneck, net, {"risk": risk, "kl": bottleneck}, running)

    def draw(self, key: Array, source: Gaussian) -> Array:
        """Samples, along a new last axis but one."""
        mean, deviation = (each[..., None, :] for each in source)
        return mean + deviation * jax.random.normal(key, (*mean.shape[:-2], self.samples, self.latent))

    def read_out(self, task: Task, state: State, parents: Parents) -> Model:
        centre = state.memory.mean(0)
        dot = functools.partial(jnp.matmul, precision="highest")
        psi = class_weights(state.params, state.memory - centre)[0].T / self.latent**0.5
        head = jax.tree.map(lambda array: dot(gaussian(array)[0], psi), state.params["latent"])
        head["bias"] -= dot(centre, head["kernel"])
        return super().read_out(task, state._replace(params=state.params | {"head": head}), parents)

    def extra_params(self, key: Array, task: Task) -> Tree:
        keys = jax.random.split(key)
        width = self.spec(task).width
        return {
            "latent": heads.init_dense(keys[0], width, 2 * self.latent),
            "classes": heads.init_mlp(keys[1], (width, self.latent, 2 * self.latent)),
        }

    def initial_memory(self, task: Task, start: Weights) -> Array:
        return jnp.zeros((len(task.classes), self.spec(task).width))

    def rate(self, path: tuple[str, ...]) -> float:
        return self.head_rate if path[0] in ("latent", "classes") else super().rate(path)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.no_probe(self)


def gaussian(outputs: Array) -> Gaussian:
    mean, spread = jnp.split(outputs, 2, -1)
    return mean, jax.nn.softplus(spread) + 1e-3


def class_weights(params: Tree, means: Array) -> Gaussian:
    """q, as a correction to p. The head then starts as a comparison with each class's mean."""
    return gaussian(heads.dense(params["latent"], means) + heads.mlp(params["classes"], means))


def kl(p: Gaussian, q: Gaussian) -> Array:
    return (jnp.log(q[1] / p[1]) + (p[1] ** 2 + (p[0] - q[0]) ** 2) / (2 * q[1] ** 2) - 0.5).sum(-1)
