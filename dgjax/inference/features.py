"""A disk cache of frozen blocks' outputs for each image, shared by training and by every verb.

There is a folder for each network and preprocessing. Each file in it holds rows of (image digest,
output) and never changes once it appears, so any number of processes can share it without locks.
A file is named by the hash of its bytes, and checked against it before any of its rows is used.
Beyond the cache's bound, the files that were used longest ago are removed.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import math
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from tokenize import TokenError

import jax
import numpy as np

from dgjax.data import Images
from dgjax.data.batches import Example, Reader
from dgjax.data.images import join, with_range
from dgjax.data.pixels.cache import bound_in_bytes
from dgjax.errors import StorageError
from dgjax.inference import passes
from dgjax.model import Model, cut_name, user_code
from dgjax.model.saving import fingerprint
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log

VERSION = 2
BOUND = "DGJAX_FEATURE_CACHE_MB"
DEFAULT_MEGABYTES = 20480
IMAGES_PER_FILE = 512  # rounded up to whole batches. An interruption loses this much work

Rows = dict[int, np.ndarray]  # by the image's digest


def cached_reader(
    model: Model, cached: Mapping[str, int], sets: Sequence[Images], optional: bool = False
) -> Reader:
    """Reads `sets` as the outputs of each part's `cached` blocks, with pixels if another part needs them."""
    spec = model.spec
    rows = {
        cut_name(part, blocks): features(model, part, blocks, sets, optional)
        for part, blocks in cached.items()
    }
    return Reader(spec.image_size, spec.resize, pixels=spec.depths.keys() != cached.keys(), cached=rows)


def shared_reader(model: Model, sets: Sequence[Images]) -> Reader:
    """Reads `sets` for a finished model, through the cache if that works, and otherwise from memory."""
    sets = [with_range(images, model.spec.pixel_range) for images in sets]
    return cached_reader(model, model.spec.depths, sets, optional=True)


def features(model: Model, part: str, blocks: int, sets: Sequence[Images], optional: bool = False) -> Rows:
    """The output of the first `blocks` blocks of `part` for every image of `sets`."""
    if not sets:
        return {}
    cache = Cache(model, part, blocks, optional)
    images = dataclasses.replace(join(sets), name="features")
    rows = cache.read(images.digests)
    missing = devices.on_any_host([int(digest) not in rows for digest in images.digests])
    for digests, outputs in _computed(_tower(part, blocks), cache.model, images.take(missing)):
        rows = cache.write(digests, outputs) | rows
    return rows


class Cache:
    """The folder of one part of one model. If it is `optional`, a failure only turns it off."""

    def __init__(self, model: Model, part: str, blocks: int, optional: bool) -> None:
        self.model = _only(model, part, blocks)
        self.optional = optional
        self.bound = bound_in_bytes(BOUND, DEFAULT_MEGABYTES)
        self.folder: pathlib.Path | None = None
        self.writable = self.bound > 0
        self.digests: dict[pathlib.Path, dict[int, int]] = {}  # those in each file, with their rows
        self.checked: set[pathlib.Path] = set()
        with self._tolerating():
            if self.writable:
                self.folder = storage.cache_dir("features") / _key(self.model, part, blocks)
                for file in sorted(self.folder.glob("*.npy")):
                    with _unless_damaged(file):
                        digests = np.load(file, mmap_mode="r")["digest"].tolist()
                        self.digests[file] = {digest: row for row, digest in enumerate(digests)}

    def read(self, wanted: np.ndarray) -> Rows:
        """Those of the wanted rows that are there."""
        rows: Rows = {}
        asked = set(wanted.tolist())
        for file, digests in self.digests.items():
            if not digests.keys().isdisjoint(asked):
                with self._tolerating(), _unless_damaged(file):
                    self._check(file)
                    outputs = _outputs(file)
                    rows |= {digest: outputs[digests[digest]] for digest in digests.keys() & asked}
        return rows

    def write(self, digests: np.ndarray, outputs: np.ndarray) -> Rows:
        """Returns the rows, from the disk if they reached it, so that memory need not hold them."""
        with self._tolerating():
            if self.folder and self.writable:
                file = _write(self.folder, digests, outputs)
                with _unless_damaged(file):
                    outputs = _outputs(file)
                _trim(self.folder.parent, self.bound)
        return dict(zip(digests.tolist(), outputs, strict=True))

    def _check(self, file: pathlib.Path) -> None:
        if file not in self.checked:
            if not _is_sound(file):
                raise ValueError("its content does not match its name")
            self.checked.add(file)
            with contextlib.suppress(OSError):
                os.utime(file)  # which marks it as used

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, OSError):
            if not self.optional or jax.process_count() > 1:  # hosts wait for each other's files
                raise
            if self.writable:
                log.info("The cache cannot be used, so features are not kept. Set DGJAX_CACHE to keep them.")
            self.writable = False


class Stream:
    """One part's features for images that come a batch at a time, whose number is not known."""

    def __init__(self, model: Model, part: str, blocks: int) -> None:
        self.name = cut_name(part, blocks)
        self.forward = _tower(part, blocks)
        self.cache = Cache(model, part, blocks, optional=True)
        self.unwritten: Rows = {}

    def features(self, digests: Sequence[int], examples: Sequence[Example]) -> list[np.ndarray]:
        rows = self.cache.read(np.array(digests, np.uint64))
        missing = np.flatnonzero(devices.on_any_host([digest not in rows for digest in digests])).tolist()
        if missing:
            new = [examples[i] for i in missing]
            model = self.cache.model
            size = passes.batch_size(model)  # a whole batch, so that the rows are rounded as any others
            (outputs,) = passes.batched(self.forward, model, new.__getitem__, len(new), size, {})
            computed = dict(zip((digests[i] for i in missing), outputs, strict=True))
            rows |= computed
            self.unwritten |= computed
        if len(self.unwritten) >= IMAGES_PER_FILE:
            self.flush()
        return [rows[digest] for digest in digests]

    def flush(self) -> None:
        if self.unwritten:
            self.cache.write(np.array([*self.unwritten], np.uint64), np.stack([*self.unwritten.values()]))
            self.unwritten = {}


def _computed(
    forward: passes.Forward, model: Model, images: Images
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Digests and outputs, a file's worth at a time. One stream keeps every host, thread and device busy."""
    stream = passes.stream(forward, model, images)
    size = passes.batch_size(model)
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
    spec = model.spec
    name = spec.towers[part]
    mapper = dataclasses.asdict(spec.mapper) if part == "encoder" and spec.mapper else None
    preprocessing = [spec.image_size, spec.resize, get_backbone(name).mean, get_backbone(name).std, mapper]
    preprocessing += ["grey"] if part == "encoder" and spec.grey else []
    preprocessing += [dataclasses.asdict(spec.partner)] if part == "partner" and spec.partner else []
    weights = fingerprint([list(tree.values()) for tree in (model.params, model.stats)])
    # An accelerator's features under its bare name are TF32 or bfloat16, and must not be reused.
    platform = "cpu" if devices.on_cpu() else f"{jax.default_backend()} float32"
    return storage.digest(
        [VERSION, name, user_code.of_backbone(name), blocks, preprocessing, weights, platform]
    )


def _write(folder: pathlib.Path, digests: np.ndarray, outputs: np.ndarray) -> pathlib.Path:
    table = np.empty(len(digests), [("digest", np.uint64), ("output", np.float32, outputs.shape[1:])])
    table["digest"] = digests
    table["output"] = outputs
    content = io.BytesIO()
    np.save(content, table)
    file = folder / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:32]}.npy"
    for own_turn in (devices.is_leader(), True):  # hosts that share the leader's disk keep no second copy
        if own_turn and not (storage.exists(storage.resolve(file)) and _is_sound(file)):
            storage.write_bytes(file, content.getvalue())
        devices.on_any_host(False)
    return file


def _outputs(file: pathlib.Path) -> np.ndarray:
    return np.asarray(np.load(file, mmap_mode="r"))["output"]


def _is_sound(file: pathlib.Path) -> bool:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32] == file.stem


@contextlib.contextmanager
def _unless_damaged(file: pathlib.Path) -> Iterator[None]:
    """Passes over a file that is gone, and removes one that is damaged."""
    try:
        yield
    except FileNotFoundError:  # another process has just removed it
        pass
    except OSError as error:
        raise storage.cannot_read(file, error) from error
    except (ValueError, EOFError, IndexError, TokenError):
        log.warning("Cached features in %s are damaged, and will be computed again.", file)
        file.unlink(missing_ok=True)


def _trim(root: pathlib.Path, bound: int) -> None:
    """A process that has a removed file open keeps its rows."""
    files = {}
    for file in root.glob("*/*.npy"):
        with contextlib.suppress(FileNotFoundError):
            files[file] = file.stat()
    excess = sum(status.st_size for status in files.values()) - bound
    for file in sorted(files, key=lambda file: files[file].st_mtime_ns):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            file.unlink()
            excess -= files[file].st_size
