"""StableNet: "Deep Stable Learning for Out-Of-Distribution Generalization" (Zhang et al., 2021).

    loss = Σ w_i · cross-entropy_i,   where w = softmax(v), and a few steps for each batch lower
    ‖off-diagonal covariance of u(z), weighted by softmax(v)‖² / λ + Σ w_i²

u gives random Fourier features. The covariance also counts a running mean of earlier batches' features and
their v. This follows the authors' code, in which u first squeezes each row's phases into [0, π/2].
Needs no domain labels.
"""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task, Weights
from dgjax.algorithms.core.losses import example_losses
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.runtime.settings import Count, Fraction, NonNegative, Positive, Whole


class StableNet(Supervised):
    name = "stable_net"
    search: ClassVar[dict[str, Any]] = Supervised.search | {"uniformity": LogUniform(0, 2.5)}

    uniformity: Positive = 70.0  # λ
    balancing_steps: Count = 20
    balancing_lr: Positive = 1.0  # a tenth of it for the second half of those steps
    ema: Fraction = 0.9
    steps: Whole = 1600
    batch_size: Count = 40
    optimizer: optimizers.Optimizer = "sgd"
    lr: Positive = 0.01
    weight_decay: NonNegative = 1e-4
    schedule: optimizers.Schedule = "cosine"
    batch_norm: Literal["frozen", "train"] = "train"

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        rows = jax.lax.stop_gradient(merge(z))
        v = self.balance(ctx.key, rows, *ctx.memory)
        w = jax.nn.softmax(v)
        losses = merge(example_losses(net.classify(z), batch.labels))
        share = jnp.maximum(1 / (ctx.step + 1), 1 - self.ema)  # a plain mean at first
        memory = jax.tree.map(lambda old, new: old + share * (new - old), ctx.memory, (rows, v))
        return Loss(w @ losses, net, {"risk": losses.mean(), "largest_weight": len(w) * w.max()}, memory)

    def balance(self, key: Array, z: Array, old_z: Array, old_v: Array) -> Array:
        """v, by SGD with momentum. Each step draws its own Fourier features."""

        def objective(v: Array, key: Array) -> Array:
            frequency_key, phase_key = jax.random.split(key)
            phases = 2 * jnp.pi * jax.random.uniform(phase_key, z.shape[1:])
            u = fourier(jnp.concatenate([z, old_z]), jax.random.normal(frequency_key), phases)
            weights = jax.nn.softmax(jnp.concatenate([v, old_v]))
            return dependence(u, weights) / self.uniformity + jnp.sum(jax.nn.softmax(v) ** 2)

        def step(i: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            v, velocity = carried
            velocity = 0.9 * velocity + jax.grad(objective)(v, jax.random.fold_in(key, i))
            return v - self.balancing_lr * jnp.where(
                2 * i < self.balancing_steps, 1, 0.1
            ) * velocity, velocity

        return jax.lax.fori_loop(0, self.balancing_steps, step, (jnp.ones(len(z)), jnp.zeros(len(z))))[0]

    def initial_memory(self, task: Task, start: Weights) -> tuple[Array, Array]:
        rows = self.batch_size * len(task.sources)
        return jnp.zeros((rows, self.spec(task).width)), jnp.ones(rows)


def fourier(z: Array, frequency: Array, phases: Array) -> Array:
    angles = frequency * z + phases
    angles -= angles.min(1, keepdims=True)
    angles *= jnp.pi / 2 / angles.max(1, keepdims=True)
    return 2**0.5 * (jnp.cos(angles) + jnp.sin(angles))


def dependence(u: Array, weights: Array) -> Array:
    """The sum of the squared covariances between different columns."""
    centred = u - weights @ u
    squares = ((weights[:, None] * centred).T @ centred) ** 2
    return squares.sum() - jnp.trace(squares)
