"""The hidden layers of an imported classifier's head. They join the backbone's last block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.nets.layers import ACTIVATIONS, Chain, Dense, Mode


@dataclass(frozen=True)
class Neck:
    widths: tuple[int, ...] = ()
    activation: str = "none"
    pooling: Literal["own", "mean", "max_and_mean"] = "own"  # fastai replaces the network's own

    def on(self, network: Chain) -> Chain:
        *blocks, (name, last) = network.blocks
        return Chain((*blocks, (name, partial(Block, self, last))))


class Block(nn.Module):
    neck: Neck
    own: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        if self.neck.pooling == "own":
            x = self.own(name="own")(x, mode)
        elif self.neck.pooling == "mean":
            x = x.mean((1, 2))
        else:
            x = jnp.concatenate([x.max((1, 2)), x.mean((1, 2))], -1)
        for i, width in enumerate(self.neck.widths):
            x = ACTIVATIONS[self.neck.activation](Dense(width, name=f"dense{i}")(x))
        return x
