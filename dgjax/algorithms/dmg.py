"""DMG: "Learning to Balance Specificity and Invariance for In and Out of Domain Generalization".

Chattopadhyay et al., 2020. Source s keeps each feature with a learned probability p_s:

    loss = cross-entropy(head(m ⊙ z), y) + λ · mean over pairs of  Σ p_s p_t / Σ (p_s + p_t − p_s p_t)

m ~ Bernoulli(p_s), for the image's own source, with straight-through gradients. A prediction scales the
features by the mean p, which is the mean of the sources' logits and folds into the head. Only the head's
input is masked; the authors also mask AlexNet's two hidden layers, and lower the rate by 1% an epoch.
"""

from typing import Any, ClassVar

import jax
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Parents, State, Task
from dgjax.algorithms.core.losses import cross_entropy, mean_over_pairs
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Model, Tree
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole


class DMG(Supervised):
    name = "dmg"
    needs_domains = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"penalty_weight": LogUniform(-3, 0)}

    penalty_weight: NonNegative = 0.1  # λ
    mask_rate: Positive = 1.0  # the masks' learning rate, as a multiple of lr
    steps: Whole = 15000
    batch_size: Count = 24
    lr: Positive = 1e-4
    weight_decay: NonNegative = 1e-5

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        z, net = net.embed(batch)
        p = jax.nn.sigmoid(net.params["keep"])
        mask = p + jax.lax.stop_gradient(jax.random.bernoulli(ctx.key, p, z.shape) - p)
        risk = cross_entropy(net.classify(mask * z), batch.labels)
        overlap = mean_over_pairs(soft_iou(p))
        return Loss(risk + self.penalty_weight * overlap, net, {"risk": risk, "overlap": overlap})

    def read_out(self, task: Task, state: State, parents: Parents) -> Model:
        head = state.params["head"]
        p = jax.nn.sigmoid(state.params["keep"]).mean(0)
        folded = state.params | {"head": head | {"kernel": p[:, None] * head["kernel"]}}
        return super().read_out(task, state._replace(params=folded), parents)

    def extra_params(self, key: Array, task: Task) -> Tree:
        return {"keep": jax.random.uniform(key, (len(task.sources), self.spec(task).width))}

    def rate(self, path: tuple[str, ...]) -> float:
        return self.mask_rate if path[0] == "keep" else super().rate(path)


def soft_iou(p: Array) -> Array:
    """Between every two rows of `[source, feature]`."""
    intersection = p @ p.T
    union = p.sum(1)[:, None] + p.sum(1) - intersection
    return (intersection + 1e-6) / (union + 1e-6)
