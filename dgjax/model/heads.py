"""The kinds of predictor. Each takes a model's whole `params`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from dgjax.nets import heads

Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class LinearHead:
    adapts: ClassVar[bool] = False  # whether it needs a context for the image's domain

    def reads(self, features: Any) -> Any:
        """What the head is linear in."""
        return features

    def classify(self, params: Arrays, features: Array, inputs: Arrays) -> Array:
        return heads.dense(params["head"], self.reads(features))

    def moved(self, params: Arrays, features: Array, inputs: Arrays, k: Array, change: Array) -> Array:
        """The logits once `change` is added to feature k. They move along one row of the kernel."""
        row = jnp.asarray(params["head"]["kernel"])[k]
        return self.classify(params, features, inputs) + jnp.outer(change, row)

    def prototypes(self, params: Arrays) -> Array | None:
        return None


@dataclass(frozen=True)
class CosineHead(LinearHead):
    """Linear in features of length 1, as a zero-shot head is."""

    def reads(self, features: Any) -> Any:
        return unit(features)

    def moved(self, params: Arrays, features: Array, inputs: Arrays, k: Array, change: Array) -> Array:
        return self.classify(params, features.at[:, k].add(change), inputs)


def unit(rows: Any) -> Any:
    """Each row at length 1, in NumPy or JAX."""
    return rows / ((rows * rows).sum(-1, keepdims=True) + 1e-12) ** 0.5


@dataclass(frozen=True)
class ContextHead:
    """DA-ERM's. It reads the input "context", or else the prototype of the source whose index is "domain"."""

    adapts: ClassVar[bool] = True

    def reads(self, features: Any) -> Any:
        return features

    def classify(self, params: Arrays, features: Array, inputs: Arrays) -> Array:
        context = inputs["context"] if "context" in inputs else self.prototypes(params)[inputs["domain"]]
        neck = heads.project(params["head"]["neck"], features)
        return heads.mlp(params["head"]["mlp"], jnp.concatenate([neck, context], -1))

    def moved(self, params: Arrays, features: Array, inputs: Arrays, k: Array, change: Array) -> Array:
        return self.classify(params, features.at[:, k].add(change), inputs)

    def prototypes(self, params: Arrays) -> Array:
        """The context of each source."""
        return jnp.asarray(params["context_head"]["prototypes"])
