"""Which labelled images a model was adapted to, so that `evaluate` can leave them and their patients out.

The record would show a stranger who was in the data. So it stays in the user's own data folder, where it
outlasts the cache, and out of the model.
"""

import os
import pathlib
from collections.abc import Sequence

import numpy as np

from dgjax.data import Images
from dgjax.data.images import with_range
from dgjax.data.splitting import copies
from dgjax.errors import StorageError
from dgjax.model import Model
from dgjax.runtime import storage
from dgjax.runtime.console import log

VERSION = 2


def remember(images: Images) -> str:
    """Returns the record's name, for the card. It is a hash of the whole set, which shows no one image."""
    images = with_range(images, None).take(np.argsort(images.digests))
    record = {"digests": images.digests.tolist(), "groups": images.groups.tolist()}
    name = storage.digest(record)
    file = _file(name)
    signatures = copies.signatures(images).tobytes().hex()
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.write_record(file, "labels_seen", VERSION, record | {"signatures": signatures})
    except (OSError, StorageError):
        log.warning(
            "Cannot note the labelled images in %s, so `evaluate` cannot leave them out.", file.parent
        )
    return name


def among(model: Model, images: Images) -> np.ndarray | None:
    """Whether the model saw the label of each image, of a copy or of its group. None without a record."""
    about = model.card.get("adapted", {})
    if about.get("method") != "labels":
        return np.zeros(len(images), bool)
    if "labelled" in about:  # a stored card with the hashes in it
        seen = _any_of(images.digests, [int(text, 16) for text in about["labelled"]])
    elif record := storage.sound_record(storage.resolve(_file(about.get("record"))), "labels_seen", VERSION):
        signatures = np.frombuffer(bytes.fromhex(record["signatures"]), np.uint8)
        seen = copies.recognised(images, signatures.reshape(len(record["digests"]), -1))
        seen |= _any_of(with_range(images, None).digests, record["digests"])
        seen |= _any_of(images.groups, record["groups"])
    else:
        return None
    return np.isin(images.groups, images.groups[seen])


def _any_of(hashes: np.ndarray, known: Sequence[int]) -> np.ndarray:
    return np.isin(hashes, np.array(known, np.uint64))


def _file(name: str | None) -> pathlib.Path:
    home = pathlib.Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return home / "dgjax" / "labels_seen" / f"{os.path.basename(name or 'none')}.json"
