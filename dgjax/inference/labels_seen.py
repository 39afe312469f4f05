"""Which labelled images a model was adapted to, so that `evaluate` can tell when it scores one of them.

Their hashes would show a stranger who was in the data. So they stay in the cache, and out of the model.
"""

import contextlib
import pathlib

import numpy as np

from dgjax.errors import StorageError
from dgjax.model import Model, saving
from dgjax.runtime import storage

VERSION = 1


def remember(model: Model, digests: np.ndarray) -> None:
    with contextlib.suppress(StorageError):  # without a cache, `count` does not know
        storage.write_record(_file(model), "labels_seen", VERSION, {"digests": _texts(digests)})


def count(model: Model, digests: np.ndarray) -> int | None:
    """How many of these images' labels an adapted model saw, or None if this machine does not know."""
    about = model.card["adapted"]
    if about["method"] != "labels":
        return 0
    try:
        seen = about.get("labelled") or storage.read_record(_file(model), "labels_seen", VERSION)["digests"]
    except StorageError:
        return None
    return int(np.isin(_texts(digests), seen).sum())


def _file(model: Model) -> pathlib.Path:
    """Named by the head, which is what the labels made."""
    return storage.cache_dir("labels_seen") / f"{saving.fingerprint(model.params['head'])}.json"


def _texts(digests: np.ndarray) -> list[str]:
    return [f"{digest:016x}" for digest in digests.tolist()]
