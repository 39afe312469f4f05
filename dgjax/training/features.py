"""A disk cache of what frozen blocks make of each image, shared by all targets, seeds and methods.

A folder stands for some weights and a preprocessing. Each file in it holds rows of (image digest,
output) and never changes once it appears, so any number of processes can share it without locks.
"""

import dataclasses
import functools
import io
import pathlib
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from dgjax import devices, inference, storage
from dgjax.console import log
from dgjax.data import Images
from dgjax.data.batches import Reader
from dgjax.model import Model, cut_name
from dgjax.nets.backbones import get_backbone
from dgjax.saving import fingerprint

VERSION = 1
IMAGES_PER_FILE = 512  # an interruption loses at most this much work, and memory holds this many outputs


def cached_reader(model: Model, cached: Mapping[str, int], sets: Sequence[Images]) -> Reader:
    """Reads `sets` as the outputs of each part's `cached` blocks, with pixels if another part needs them."""
    spec = model.spec
    rows = {cut_name(part, blocks): features(model, part, blocks, sets) for part, blocks in cached.items()}
    return Reader(spec.image_size, spec.resize, pixels=spec.depths.keys() != cached.keys(), cached=rows)


def features(model: Model, part: str, blocks: int, sets: Sequence[Images]) -> dict[int, np.ndarray]:
    """The output of the first `blocks` blocks of `part` for every image of `sets`, by its digest."""
    model = _only(model, part, blocks)
    folder = storage.cache_dir("features") / _key(model, part, blocks)
    rows: dict[int, np.ndarray] = {}
    for file in sorted(folder.glob("*.npy")):
        rows |= _read(file)
    for images in sets:
        missing = np.flatnonzero(devices.on_any_host([int(digest) not in rows for digest in images.digests]))
        for start in range(0, len(missing), IMAGES_PER_FILE):
            chunk = images.take(missing[start : start + IMAGES_PER_FILE])
            outputs = inference.gather(_tower(part, blocks), model, chunk)
            rows = _read(_write(folder, chunk.digests, outputs)) | rows
    return rows


@functools.cache
def _tower(part: str, blocks: int) -> inference.Forward:
    return lambda model, inputs: model.tower(part, inputs, stop=blocks)


def _only(model: Model, part: str, blocks: int) -> Model:
    """The model without the arrays that those blocks do not read."""
    names = get_backbone(model.spec.towers[part]).blocks[:blocks]

    def needed(tree: dict) -> dict:
        mapper = {"mapper": tree["mapper"]} if part == "encoder" and "mapper" in tree else {}
        return mapper | {part: {name: block for name, block in tree.get(part, {}).items() if name in names}}

    return Model(model.spec, needed(model.params), needed(model.stats))


def _key(model: Model, part: str, blocks: int) -> str:
    spec, name = model.spec, model.spec.towers[part]
    mapper = dataclasses.asdict(spec.mapper) if part == "encoder" and spec.mapper else None
    preprocessing = [spec.image_size, spec.resize, get_backbone(name).mean, get_backbone(name).std, mapper]
    weights = fingerprint([list(tree.values()) for tree in (model.params, model.stats)])
    return storage.digest([VERSION, name, blocks, preprocessing, weights, jax.default_backend()])


def _write(folder: pathlib.Path, digests: np.ndarray, outputs: np.ndarray) -> pathlib.Path:
    table = np.empty(len(digests), [("digest", np.uint64), ("output", np.float32, outputs.shape[1:])])
    table["digest"], table["output"] = digests, outputs
    content, file = io.BytesIO(), folder / f"{storage.digest(digests.tolist())}.npy"
    np.save(content, table)
    for own_turn in (devices.is_leader(), True):  # hosts that share the leader's disk keep no second copy
        if own_turn and not storage.exists(storage.resolve(file)):
            storage.write_bytes(file, content.getvalue())
        devices.on_any_host(False)
    return file


def _read(file: pathlib.Path) -> dict[int, np.ndarray]:
    try:
        table = np.asarray(np.load(file, mmap_mode="r"))
        return dict(zip(table["digest"].tolist(), table["output"], strict=True))
    except (OSError, ValueError, EOFError, IndexError):
        log.warning("Cached features in %s are damaged, and will be computed again.", file)
        file.unlink(missing_ok=True)
        return {}
