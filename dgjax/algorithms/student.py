"""A student: "Distilling the Knowledge in a Neural Network" (Hinton et al., 2015).

    loss = cross-entropy(student(augmented x), teacher's probabilities for x)

The teacher has seen each image once, without augmentation, and its probabilities come with the batch.
The last weights are kept, so the validation images steer nothing and can measure the agreement.
"""

from typing import Literal

import optax

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.gradient import Augmentation, Loss, StepContext
from dgjax.algorithms.core.interface import Batch
from dgjax.algorithms.core.milestones import Milestone
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.supervised import Supervised
from dgjax.runtime.settings import Count, Positive, Whole


class Student(Supervised):
    name = "student"

    backbone: str = "resnet18"
    steps: Whole = 200
    lr: Positive = 3e-4
    head_rate: Positive = 10.0
    schedule: optimizers.Schedule = "cosine"
    warmup_steps: Milestone = 0.1
    augmentation: Augmentation = "crop"
    batch_norm: Literal["frozen", "train"] = "train"
    eval_every: Count = 1_000_000
    selection: Literal["validation", "last"] = "last"

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        logits, net = net.logits(batch)
        return Loss(optax.softmax_cross_entropy(logits, batch.inputs["soft_label"]).mean(), net)
