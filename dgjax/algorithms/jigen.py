"""JiGen: "Domain Generalization by Solving Jigsaw Puzzles" (Carlucci et al., 2019).

    loss = class cross-entropy + α · puzzle cross-entropy

Some images have their 3x3 tiles shuffled, and a second head says by which permutation. As in the
authors' published commands, shuffled images are classified too unless `ordered_only`. The permutations
are chosen here as the authors describe, far apart, and are not their list. Needs no domain labels.
"""

import functools
import itertools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dgjax.algorithms.core.gradient import Loss, StepContext
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.algorithms.core.losses import cross_entropy, example_losses
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.core.search import Uniform
from dgjax.algorithms.core.supervised import Supervised
from dgjax.model import Tree
from dgjax.nets import heads
from dgjax.runtime.settings import Count, NonNegative, Probability

TILES = 9


class JiGen(Supervised):
    name = "jigen"
    reads_pixels = True
    search: ClassVar[dict[str, Any]] = Supervised.search | {
        "alpha": Uniform(0.1, 0.9),
        "beta": Uniform(0.5, 0.9),
    }

    alpha: NonNegative = 0.7
    beta: Probability = 0.9  # of leaving an image in order without drawing a puzzle
    puzzles: Count = 30
    grey_tiles: Probability = 0.1
    ordered_only: bool = False

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        keep_key, puzzle_key, grey_key = jax.random.split(ctx.key, 3)
        shape = batch.labels.shape
        drawn = jax.random.randint(puzzle_key, shape, 0, self.puzzles + 1)
        puzzle = jnp.where(jax.random.bernoulli(keep_key, self.beta, shape), 0, drawn)
        grey = jax.random.bernoulli(grey_key, self.grey_tiles, (*shape, TILES))
        orders = jnp.asarray(permutations(self.puzzles))[puzzle]
        z, net = net.embed(
            batch.replace(images=jax.vmap(jax.vmap(shuffle_tiles))(batch.images, orders, grey))
        )

        counted = (puzzle == 0) | (not self.ordered_only)
        risk = (counted * example_losses(net.classify(z), batch.labels)).sum() / jnp.maximum(counted.sum(), 1)
        solving = cross_entropy(heads.dense(net.params["puzzle_head"], z), puzzle)
        return Loss(risk + self.alpha * solving, net, {"risk": risk, "puzzle": solving})

    def extra_params(self, key: Array, task: Task) -> Tree:
        return {"puzzle_head": heads.init_dense(key, self.spec(task).width, self.puzzles + 1)}

    def check(self, task: Task) -> None:
        super().check(task)
        self.require(self.puzzles <= 1000, "takes at most 1,000 puzzles")


def shuffle_tiles(image: Array, order: Array, grey: Array) -> Array:
    """Puts tile `order[i]` at place i. The rows and columns that 3 does not divide stay where they are."""
    side = len(image) // 3
    tiles = (
        image[: 3 * side, : 3 * side]
        .reshape(3, side, 3, side, 3)
        .swapaxes(1, 2)
        .reshape(TILES, side, side, 3)
    )
    luma = (tiles * jnp.array([0.299, 0.587, 0.114], image.dtype)).sum(-1, keepdims=True)
    tiles = jnp.where(grey[:, None, None, None], luma, tiles)[order]
    puzzle = tiles.reshape(3, 3, side, side, 3).swapaxes(1, 2).reshape(3 * side, 3 * side, 3)
    return jax.lax.dynamic_update_slice(image, puzzle, (0, 0, 0))


@functools.cache
def permutations(count: int) -> np.ndarray:
    """The identity, then `count` orders, each as far in Hamming distance from those before as can be."""
    every = np.array(list(itertools.permutations(range(TILES))), np.int8)
    chosen = [every[0]]
    nearest = np.full(len(every), TILES)
    for _ in range(count):
        nearest = np.minimum(nearest, (every != chosen[-1]).sum(1))
        chosen.append(every[nearest.argmax()])
    return np.array(chosen, np.int32)
