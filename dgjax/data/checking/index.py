"""Hashes and test-decodes each file once, and remembers the outcome for as long as the file is unchanged."""

import concurrent.futures
import contextlib
import hashlib
import io
import itertools
import os
import pathlib
import time
from collections.abc import Iterator, Sequence

import numpy as np

from dgjax.data import sheet
from dgjax.data.images import hash_bytes
from dgjax.data.manifest import Store
from dgjax.data.pixels.decode import END_OF_JPEG, UnreadableError, decode, format_of, is_deep_colour_png
from dgjax.data.splitting.likeness import perceptual_hash
from dgjax.errors import StorageError
from dgjax.runtime import ranges, storage
from dgjax.runtime.console import progress

VERSION = 5  # of the file, and of what `decode` accepts
TRUNCATED = "the JPEG file is truncated"
SHEET = "it is a contact sheet that dgjax drew"
# `phash` is the perceptual hash, or 0. `low` and `high` are the extreme values. `black` and `white` are
# the usual range of an image with more than 8 bits, and 0 for any other.
TRAITS = np.dtype(
    [("digest", "<u8"), ("phash", "<u8"), ("low", "<f4"), ("high", "<f4"), ("black", "<f4"), ("white", "<f4")]
)
Traits = tuple[int, int, float, float, float, float]
_NO_TRAITS = (0, 0, 0, 0, 0, 0)
_ENTRY = np.dtype([("key", "<u8"), ("traits", TRAITS)])  # 40 bytes a file
_CHUNK = 32
_SAVE_SECONDS = 60


def check(store: Store, names: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's `TRAITS`, and by position the reason why any of them cannot be used."""
    file = _file(store)
    known = _load(file)
    traits = np.zeros(len(names), TRAITS)
    keys = _keys(store, names)
    at = np.minimum(np.searchsorted(known["key"], keys), len(known) - 1)
    is_known = known["key"][at] == keys if len(known) else np.zeros(len(keys), bool)
    traits[is_known] = known["traits"][at[is_known]]
    reasons = {}
    saved = time.monotonic()
    todo = np.flatnonzero(~is_known).tolist()
    try:
        for i, (traits[i], reason) in _inspect_all(store, names, todo):
            is_known[i] = not reason  # a failure may pass: try again next time
            if reason:
                reasons[i] = reason
            if time.monotonic() > saved + _SAVE_SECONDS:
                _save(file, known, keys[is_known], traits[is_known])
                saved = time.monotonic()
    finally:  # an interrupted first run keeps what it has checked
        if is_known[todo].any():
            _save(file, known, keys[is_known], traits[is_known])
    return traits, reasons


def distrust(store: Store, name: str) -> None:
    """For a file that lacks its digest. If its stamp would not give that away, every file is read again."""
    file = _file(store)
    if file and _keys(store, [name])[0] in _load(file)["key"]:
        with contextlib.suppress(OSError):
            file.unlink()


def _file(store: Store) -> pathlib.Path | None:
    """None without a cache, and then every load checks the files again."""
    try:
        return (
            storage.cache_dir("index") / f"{storage.digest(store.root)}.v{VERSION}.npy"
            if store.root
            else None
        )
    except StorageError:
        return None


def _load(file: pathlib.Path | None) -> np.ndarray:
    with contextlib.suppress(OSError, ValueError, EOFError):  # if it is absent or damaged, start again
        return np.load(file or "").astype(_ENTRY, casting="no")
    return np.zeros(0, _ENTRY)


def _save(file: pathlib.Path | None, known: np.ndarray, keys: np.ndarray, traits: np.ndarray) -> None:
    """Keeps the older entries too, since another list may name other files in the same folder."""
    entries = np.concatenate([np.rec.fromarrays([keys, traits], _ENTRY), known])
    buffer = io.BytesIO()
    np.save(buffer, entries[np.unique(entries["key"], return_index=True)[1]])
    if file:
        with contextlib.suppress(StorageError):
            storage.write_bytes(file, buffer.getvalue())


def _keys(store: Store, names: Sequence[str]) -> np.ndarray:
    """A hash of each file's name and stamp, or 0. This loop is most of a later load's time."""
    keys = [bytes(8)] * len(names)
    for i, name in enumerate(progress(names, desc="Looking for changes", unit=" files", miniters=1000)):
        try:
            keys[i] = hashlib.sha256(os.fsencode(f"{name}\0{store.stamp(name)}")).digest()[:8]
        except (OSError, ValueError):
            continue  # reading it will say why
    return np.frombuffer(b"".join(keys), "<u8")


def _inspect_all(
    store: Store, names: Sequence[str], todo: list[int]
) -> Iterator[tuple[int, tuple[Traits, str]]]:
    """Threads are enough: reading, hashing and decoding all release the interpreter's lock."""
    chunks = (todo[start : start + _CHUNK] for start in range(0, len(todo), _CHUNK))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = concurrent.futures.ThreadPoolExecutor(min(cores, 16))
    try:
        outcomes = pool.map(lambda chunk: [(i, _inspect(store, names[i])) for i in chunk], chunks)
        yield from progress(
            itertools.chain.from_iterable(outcomes), desc="Checking images (once)", total=len(todo)
        )
    finally:
        pool.shutdown(cancel_futures=True)


def _inspect(store: Store, name: str) -> tuple[Traits, str]:
    """A file's row of `TRAITS`, and the reason why it cannot be used, if there is one."""
    try:
        content = store.read(name)
        return (hash_bytes(content), *_appearance(content)), SHEET if sheet.has_mark(content) else ""
    except UnreadableError as error:
        if format_of(content) == "JPEG":
            with contextlib.suppress(UnreadableError):
                return (hash_bytes(content), *_appearance(content + END_OF_JPEG)), TRUNCATED
        return _NO_TRAITS, error.reason
    except FileNotFoundError:
        return _NO_TRAITS, "the file does not exist"
    except (OSError, ValueError) as error:
        return _NO_TRAITS, str(getattr(error, "strerror", None) or error).lower()


def _appearance(content: bytes) -> tuple[int, float, float, float, float]:
    """A deep image is hashed in its own range, since it may be black in the usual one."""
    try:
        picture = decode(content, at_least=32, pixel_range=ranges.OWN)
    except UnreadableError:
        if not is_deep_colour_png(content):
            raise
        picture = decode(content, at_least=32)  # its high bytes may fit the memory where all do not
    grey = picture.convert("L")
    low, high = np.array(grey.getextrema()).tolist()
    phash = 0 if low == high else perceptual_hash(grey)
    depth = picture.info.get("depth")
    (low, high), (black, white) = depth or ((low, high), (0, 0))
    return phash, low, high, black, white
