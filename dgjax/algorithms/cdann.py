"""C-DANN: "Deep Domain Generalization via Conditional Invariant Adversarial Networks" (Li et al., 2018).

DANN, with a discriminator that reads z + e_y for a learned table e, and whose loss weighs every class
alike. This is DomainBed's simplified version; the paper has a discriminator for each class.
"""

import jax
from jax import Array

from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.dann import DANN
from dgjax.model import Tree


class CDANN(DANN):
    name = "cdann"
    title = "C-DANN"

    def conditioned(self, adversary: Tree, z: Array, labels: Array) -> tuple[Array, Array]:
        counts = jax.nn.one_hot(labels, len(adversary["classes"])).sum((0, 1))
        # The reference counts classes up to the largest label in the batch.
        return z + adversary["classes"][labels], 1 / (counts[labels] * (labels.max() + 1))

    def extra_params(self, key: Array, task: Task) -> Tree:
        mlp_key, table_key = jax.random.split(key)
        table = jax.random.normal(table_key, (len(task.classes), self.spec(task).width))
        return {"adversary": super().extra_params(mlp_key, task)["adversary"] | {"classes": table}}
