"""Pretrained weights: fetched and ported once, then read from the cache with Orbax and no network."""

import hashlib
import os
from typing import Any

from dgjax.errors import WeightsError
from dgjax.runtime import hub, storage
from dgjax.runtime.console import log

IMAGENET_CLASSES = (1000, 11221, 21841, 21843)


def _kind(source: str) -> str:
    if "://" in source:
        return "url"
    if os.path.isfile(os.path.expanduser(source)):
        return "file"
    if hub.is_id(source):
        return "hub"
    raise WeightsError(
        f"There is no weights file {source!r}. Give the path of a .safetensors or .pth file, "
        "a hub id such as timm/resnet18.a1_in1k, or an https address."
    )


def weights_identity(source: str) -> str:
    """What names these weights in a cache key: the hub id or address itself, or the hash of a file."""
    if _kind(source) != "file":
        return source
    try:
        with open(os.path.expanduser(source), "rb") as file:
            return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise WeightsError(f"Cannot read the weights file {source}: {error.strerror}.") from error


def load_weights(backbone: str, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The backbone's (params, stats) as NumPy trees, from a hub id, a local file or an https address."""
    # Imported here because a finished run needs only `weights_identity`, and should return at once.
    from dgjax.weights import cache, port

    shapes = port.shapes(backbone)
    key = storage.digest([cache.VERSION, weights_identity(source)])
    folder = storage.cache_dir("weights") / f"{backbone.replace('/', '--')}-{key}"
    if not folder.exists():
        weights = port.port(backbone, read_tensors(source), source)
        classes = weights.pop("head")["kernel"].shape[1] if "head" in weights else None
        cache.save(folder, weights, {"source": source, "classes": classes})
    else:
        classes, weights = cache.about(folder).get("classes"), cache.load(folder, shapes)
    if classes and classes not in IMAGENET_CLASSES:
        log.warning(
            "%s holds a classifier of %d classes, which is left out: training starts a new one. "
            "To keep it, make a model with `dgjax import`.",
            *(source, classes),
        )
    return weights["params"], weights["stats"]


def read_tensors(source: str) -> dict[str, Any]:
    """The arrays of a hub id, a local file or an https address, under their own names."""
    from dgjax.weights import fetch

    with fetch.fetched(_kind(source), source) as path:
        return fetch.read_tensors(path, source)
