"""Whether a finished stage still has its model. A file that cannot be reached is an error, not damage."""

import hashlib
import json

from etils import epath

from dgjax.model import saving
from dgjax.runtime import storage


def model_checksum(folder: epath.Path, *, thorough: bool = False) -> str | None:
    """The checksum of the model in `folder`, or None if a file of it is missing or cut short.

    `thorough` also reads the weights and compares them with it, which a sweep cannot afford for every stage.
    """
    spec = storage.sound_record(folder / saving.SPEC, "model", saving.MODEL_VERSION)
    card = storage.sound_record(folder / saving.CARD, "card", saving.CARD_VERSION)
    if not (spec and card):
        return None
    files = {saving.WEIGHTS: spec} | ({saving.REFERENCE: spec["reference"]} if "reference" in spec else {})
    intact = all(_is_intact(folder / name, about.get("sha256"), thorough) for name, about in files.items())
    return spec.get("sha256") if intact else None


def _is_intact(file: epath.Path, checksum: str | None, thorough: bool) -> bool:
    if not storage.exists(file):
        return False
    with storage.reading(file):
        return _sha256(file) == checksum if thorough else _has_its_length(file)


def _sha256(file: epath.Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _has_its_length(weights: epath.Path) -> bool:
    """A safetensors file holds the length of its header, the header, and the arrays that this lists."""
    size = weights.stat().length
    with weights.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), size))
    try:
        return size == 8 + len(header) + max(each["data_offsets"][1] for each in json.loads(header).values())
    except (ValueError, KeyError):
        return False
