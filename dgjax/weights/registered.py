"""The pretrained weights that a user's own backbone brings."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from dgjax.errors import WeightsError
from dgjax.nets.backbones import get_backbone


def weights(backbone: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """(params, stats), under the names of the block that holds the user's module."""
    load = get_backbone(backbone).variables
    try:
        variables = load() if load else {}
    except Exception as error:  # the user's own function
        raise WeightsError(f"Loading the weights of {backbone} failed with {error!r}.") from error
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise WeightsError(
            f'The weights of {backbone} must be Flax variables: {{"params": …}}, as init gives.'
        )

    def inside(collection: str) -> dict[str, Any]:
        flat = traverse_util.flatten_dict(variables.get(collection, {}))
        arrays = {("network", "module", *path): np.asarray(each, np.float32) for path, each in flat.items()}
        return traverse_util.unflatten_dict(arrays)

    return inside("params"), inside("batch_stats")


def check(backbone: str, image_size: int) -> None:
    def shapes(trees: tuple[Any, Any]) -> dict[str, Any]:
        flat = traverse_util.flatten_dict(dict(zip(("params", "batch_stats"), trees, strict=True)))
        return {"/".join((path[0], *path[3:])): leaf.shape for path, leaf in flat.items()}

    wanted = shapes(jax.eval_shape(lambda: get_backbone(backbone).init(jax.random.key(0), image_size)))
    found = shapes(weights(backbone))
    if wrong := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        raise WeightsError(
            f"The weights of {backbone} do not fit it at {image_size} px: for {wrong[0]} it needs "
            f"{wanted.get(wrong[0], 'nothing')}, and they hold {found.get(wrong[0], 'nothing')}."
        )
