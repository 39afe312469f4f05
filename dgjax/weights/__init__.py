"""Pretrained weights: fetched and ported once, then read from the cache with Orbax and no network."""

import hashlib
import os
import re
from typing import Any

from dgjax.errors import WeightsError
from dgjax.runtime import storage

_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def _kind(source: str) -> str:
    if "://" in source:
        return "url"
    if os.path.isfile(os.path.expanduser(source)):
        return "file"
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(_SUFFIXES):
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
    from dgjax.weights import cache, fetch, port

    shapes = port.shapes(backbone)
    key = storage.digest([cache.VERSION, weights_identity(source)])
    folder = storage.cache_dir("weights") / f"{backbone}-{key}"
    if not folder.exists():
        with fetch.fetched(_kind(source), source) as path:
            weights = port.port(backbone, fetch.read_tensors(path, source), source)
        cache.save(folder, weights, source)
    else:
        weights = cache.load(folder, shapes)
    return weights["params"], weights["stats"]
