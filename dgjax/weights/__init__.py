"""Pretrained weights: fetched and ported once, then read from the cache with Orbax and no network."""

from typing import Any

from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.weights import sources
from dgjax.weights.sources import identity as weights_identity

IMAGENET_CLASSES = (1000, 11221, 21841, 21843)


def load_weights(backbone: str, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backbone's (params, stats) as NumPy trees, from a hub id, a file, a folder or an https address."""
    # Imported here because a finished run needs only `weights_identity`, and should return at once.
    from dgjax.weights import cache, classifier, fetch, port

    shapes = port.shapes(port.network_of(backbone))
    key = storage.digest([cache.VERSION, weights_identity(source)])
    folder = storage.cache_dir("weights") / f"{backbone.replace('/', '--')}-{key}"
    if folder.exists():
        classes = cache.about(folder).get("classes")
        weights = cache.load(folder, shapes)
    else:
        place, name = sources.split(source)
        tensors = fetch.read(place).tensors
        found = port.find(port.network_of(backbone), tensors, place, backbone, name, f"{place}#")
        layers = [each for name, each in classifier.linear_layers(found.rest).items() if "pooler" not in name]
        classes = len(layers[-1]) if layers else None
        weights = found.weights
        if found.left_out():
            log.info("Left out of %s: %s", source, found.left_out())
        cache.save(folder, weights, {"source": source, "classes": classes})
    if classes and classes not in IMAGENET_CLASSES:
        log.warning(
            "%s holds a classifier of %d classes, which is left out: training starts a new one. "
            "To keep it, make a model with `dgjax import`.",
            source,
            classes,
        )
    return weights["params"], weights["stats"]
