"""A disk cache of what frozen blocks make of each image, shared by all targets, seeds and methods.

A folder stands for some weights and a preprocessing. Each file in it holds rows of (image digest,
output) and never changes once it appears, so any number of processes can share it without locks.
A file is named by the hash of its bytes, and checked against it before any of its rows is used.
"""

import dataclasses
import functools
import hashlib
import io
import itertools
import math
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from tokenize import TokenError

import jax
import numpy as np

from dgjax.data import Images
from dgjax.data.batches import Reader
from dgjax.data.images import join
from dgjax.inference import passes
from dgjax.model import Model, cut_name
from dgjax.model.saving import fingerprint
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log
from dgjax.training import user_code

VERSION = 2
IMAGES_PER_FILE = (
    512  # rounded up to whole batches; an interruption loses this much work, and memory holds it
)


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
    if sets:
        images = dataclasses.replace(join(sets), name="features")
        wanted = set(images.digests.tolist())
        for file in sorted(folder.glob("*.npy")):
            rows |= _sound_rows(file, wanted)
        missing = devices.on_any_host([int(digest) not in rows for digest in images.digests])
        for digests, outputs in _computed(_tower(part, blocks), model, images.take(missing)):
            rows = _rows(_write(folder, digests, outputs)) | rows
    return rows


def _computed(
    forward: passes.Forward, model: Model, images: Images
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Digests and outputs, a file's worth at a time. One stream keeps every host, thread and device busy."""
    stream, size = passes.stream(forward, model, images), passes.batch_size(model)
    batches = math.ceil(IMAGES_PER_FILE / size)
    for start in range(0, len(images), batches * size):
        outputs = np.concatenate(list(itertools.islice(stream, batches)))
        yield images.digests[start : start + len(outputs)], outputs


@functools.cache
def _tower(part: str, blocks: int) -> passes.Forward:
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
    preprocessing += ["grey"] if part == "encoder" and spec.grey else []
    weights = fingerprint([list(tree.values()) for tree in (model.params, model.stats)])
    # An accelerator's features under its bare name are TF32 or bfloat16, and must not be reused.
    platform = "cpu" if devices.on_cpu() else f"{jax.default_backend()} float32"
    return storage.digest(
        [VERSION, name, user_code.of_backbone(name), blocks, preprocessing, weights, platform]
    )


def _write(folder: pathlib.Path, digests: np.ndarray, outputs: np.ndarray) -> pathlib.Path:
    table = np.empty(len(digests), [("digest", np.uint64), ("output", np.float32, outputs.shape[1:])])
    table["digest"], table["output"] = digests, outputs
    content = io.BytesIO()
    np.save(content, table)
    file = folder / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:32]}.npy"
    for own_turn in (devices.is_leader(), True):  # hosts that share the leader's disk keep no second copy
        if own_turn and not (storage.exists(storage.resolve(file)) and _is_sound(file)):
            storage.write_bytes(file, content.getvalue())
        devices.on_any_host(False)
    return file


def _rows(file: pathlib.Path) -> dict[int, np.ndarray]:
    table = np.asarray(np.load(file, mmap_mode="r"))
    return dict(zip(table["digest"].tolist(), table["output"], strict=True))


def _is_sound(file: pathlib.Path) -> bool:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32] == file.stem


def _sound_rows(file: pathlib.Path, wanted: set[int]) -> dict[int, np.ndarray]:
    """A file's rows if any is wanted. Those of other data sets are not worth reading through."""
    try:
        rows = _rows(file)
        if wanted.isdisjoint(rows):
            return {}
        if _is_sound(file):
            return rows
    except FileNotFoundError:  # another process has just found it damaged
        return {}
    except OSError as error:
        raise storage.cannot_read(file, error) from error
    except (ValueError, EOFError, IndexError, TokenError):  # in its header
        pass
    log.warning("Cached features in %s are damaged, and will be computed again.", file)
    file.unlink(missing_ok=True)
    return {}
