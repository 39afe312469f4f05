"""PAR: "Learning Robust Global Representations by Penalizing Local Predictive Power" (Wang et al., 2019).

A 1×1 convolution guesses the class at each position of the first map, with mean cross-entropy J:

    the convolution minimises J;   the network minimises cross-entropy − λ · J

Defaults are those of the authors' TensorFlow script. It updates the two sides one after the other, and reads
the first map before its pooling; here they share a pass, and it is the map after the whole first block.
Needs no domain labels.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core import checks
from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import cross_entropy, scale_gradient
from dgjax.algorithms.core.network import Network, merge
from dgjax.algorithms.core.search import LogUniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree, normalise
from dgjax.nets import heads
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, NonNegative, Positive, Whole


class PAR(Supervised):
    name = "par"
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {"adversary_weight": LogUniform(-2, 1)}

    adversary_weight: NonNegative = 1.0  # λ
    adversary_rate: Positive = 100.0  # the convolution's learning rate, as a multiple of lr
    steps: Whole = 10000
    batch_size: Count = 24
    lr: Positive = 1e-5

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        labels = merge(batch.labels)
        maps, net = net.blocks(normalise(self.backbone, merge(batch.images)), 0, 1)
        z, net = net.blocks(maps, 1)
        z, net = net.drop(z)
        risk = cross_entropy(net.classify(z), labels)
        guesses = heads.dense(net.params["adversary"], scale_gradient(maps, -self.adversary_weight))
        local = cross_entropy(guesses, jnp.broadcast_to(labels[:, None, None], guesses.shape[:-1]))
        return Loss(risk + local, net, {"risk": risk, "local": local})

    def extra_params(self, key: Array, task: Task) -> Tree:
        channels = get_backbone(self.backbone).map_shapes(task.image_size)[0][-1]
        return {"adversary": heads.init_dense(key, channels, len(task.classes))}

    def rate(self, path: tuple[str, ...]) -> float:
        return self.adversary_rate if path[0] == "adversary" else super().rate(path)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.convolutional(self)
        self.require(not self.frozen_blocks, "acts on the first block alone. Set frozen_blocks to 0")
