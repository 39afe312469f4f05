"""Which images of a site a model was adapted to or distilled on, so that no score counts them.

A record would show a stranger who was in the data. So it stays in the user's own data folder, where it
outlasts the cache, and the model's card has only its name.
"""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import Images
from dgjax.data.images import join, with_range
from dgjax.data.splitting import copies
from dgjax.errors import DataError, StorageError
from dgjax.model import Model
from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.runtime.words import count

VERSION = 2
NO_RECORD = (
    "{} was fitted on images of a site, and this account has no record of which. If these are from that "
    "site, its scores cannot be trusted: they may include the very images or patients."
)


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
        log.warning("Cannot note these images in %s, so `evaluate` cannot leave them out.", file.parent)
    return name


def records(model: Model) -> list[str]:
    """Their names. An earlier release wrote none for its labels, which counts as one that is absent."""
    about = model.card.get("adapted", {})
    own = [about.get("record", "absent")] if about.get("method") == "labels" else []
    return [*model.card.get("seen", []), *own]


def is_known(model: Model) -> bool:
    return "labelled" in model.card.get("adapted", {}) or all(map(_read, records(model)))


def among(model: Model, images: Images) -> np.ndarray:
    """Whether the model is known to have seen each image, a copy of it, or another of its group."""
    in_the_card = model.card.get("adapted", {}).get("labelled", [])  # as the first release stored them
    seen = _any_of(images.digests, [int(text, 16) for text in in_the_card])
    for record in filter(None, map(_read, records(model))):
        seen |= _any_of(with_range(images, None).digests, record["digests"])
        seen |= _any_of(images.groups, record["groups"])
        signatures = np.frombuffer(bytes.fromhex(record["signatures"]), np.uint8)
        seen[~seen] = copies.recognised(images.take(~seen), signatures.reshape(len(record["digests"]), -1))
    return np.isin(images.groups, images.groups[seen])


def leave_out(models: Sequence[Model], sets: Sequence[Images]) -> tuple[list[Images], list[int]]:
    """The sets without what any of the models has seen, and the number of images that each has seen."""
    images = join(sets)
    seen = np.array([among(model, images) for model in models])
    left_out = seen.any(0)
    if len(images) and left_out.all():
        raise DataError(
            "The model was fitted on all of these images or on their patients, so none is left to measure "
            "it on. Give other images. If these are other patients with the same ids, give them other ids."
        )
    if left_out.any():
        log.warning(
            "Left out %s whose picture or patient a model was fitted on.", count(left_out.sum(), "image")
        )
    if not all(map(is_known, models)):
        log.warning("%s", NO_RECORD.format("A model"))
    masks = np.split(left_out, np.cumsum([*map(len, sets)])[:-1])
    return [each.take(~mask) for each, mask in zip(sets, masks, strict=True)], seen.sum(1).tolist()


def _read(name: str) -> dict[str, Any] | None:
    return storage.sound_record(storage.resolve(_file(name)), "labels_seen", VERSION)


def _any_of(hashes: np.ndarray, known: Sequence[int]) -> np.ndarray:
    return np.isin(hashes, np.array(known, np.uint64))


def _file(name: str) -> pathlib.Path:
    home = pathlib.Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return home / "dgjax" / "labels_seen" / f"{os.path.basename(name)}.json"
