"""Pretrained weights: fetched and ported once, then read from the cache with Orbax and no network."""

from typing import Any

from dgjax.runtime.console import log
from dgjax.weights import sources
from dgjax.weights.sources import identity as weights_identity

IMAGENET_CLASSES = (1000, 11221, 21841, 21843)


def load_weights(backbone: str, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backbone's (params, stats) as NumPy trees, from a hub id, a file, a folder or an https address."""
    # Imported here because a finished run needs only `weights_identity`, and should return at once.
    from dgjax.nets import layers
    from dgjax.weights import cache, fetch, port, stack

    network = port.network_of(backbone)
    identity = weights_identity(source)
    folder = sources.ported(backbone.replace("/", "--"), identity)
    if folder.exists():
        classes = cache.about(folder).get("classes")
        weights = cache.load(folder, layers.shapes(network))
    else:
        place, name = sources.split(source)
        tensors = fetch.read(place).tensors
        found = port.find(network, tensors, place, backbone, name, f"{place}#")
        heads = [each for name, each in stack.linear_layers(found.rest).items() if "pooler" not in name]
        classes = len(heads[-1]) if heads else None
        weights = port.for_epsilon(
            found.weights, port.sized(network, tensors, place, name, f"{place}#"), network
        )
        if found.left_out():
            log.info("Left out of %s: %s", source, found.left_out())
        cache.save(folder, weights, {"source": source, "identity": identity, "classes": classes})
    if classes and classes not in IMAGENET_CLASSES:
        log.warning(
            "%s holds a classifier of %d classes, which is left out: training starts a new one. "
            "To keep it, make a model with `dgjax import`.",
            source,
            classes,
        )
    return weights["params"], weights["stats"]
