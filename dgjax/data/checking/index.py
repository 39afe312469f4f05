"""Hashes and test-decodes each file once, and remembers the outcome for as long as the file is unchanged."""

import concurrent.futures
import contextlib
import hashlib
import io
import json
import os
import pathlib
import time
import zipfile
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

VERSION = 4  # of the file, and of what `decode` accepts
TRUNCATED = "the JPEG file is truncated"
SHEET = "it is a contact sheet that dgjax drew"
# `phash` is the perceptual hash, or 0. `low` and `high` are the extreme values. `black` and `white` are
# the usual range of an image with more than 8 bits, and 0 for any other.
TRAITS = np.dtype(
    [("digest", "<u8"), ("phash", "<u8"), ("low", "<f4"), ("high", "<f4"), ("black", "<f4"), ("white", "<f4")]
)
Traits = tuple[int, int, float, float, float, float]
_CHUNK = 32
_SAVE_SECONDS = 60


def check(store: Store, names: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's `TRAITS`, and by position the reason why any of them cannot be used."""
    keys, reasons = _keys(store, names)
    known = _Index(_file(store))
    traits, done = known.look_up(keys)
    reasons |= {int(i): known.reasons[int(keys[i])] for i in np.flatnonzero(np.isin(keys, known.bad_keys()))}
    todo = [i for i in np.flatnonzero(~done).tolist() if i not in reasons]
    try:
        for i, (own, reason) in _inspect_all(store, names, todo):
            if own:  # a failure to read may pass: try again
                traits[i] = own
                done[i] = True
            if reason:
                reasons[i] = reason
            if time.monotonic() > known.saved + _SAVE_SECONDS:
                known.save(keys, traits, done, reasons)
    finally:  # an interrupted first run keeps what it has checked
        if done[todo].any():
            known.save(keys, traits, done, reasons)
    return traits, reasons


def distrust(store: Store, name: str) -> None:
    """For a file that lacks its digest. If its stamp would not give that away, every file is read again."""
    file = _file(store)
    if file and _Index(file).look_up(_keys(store, [name])[0])[1].any():
        with contextlib.suppress(OSError):
            file.unlink()


def _file(store: Store) -> pathlib.Path | None:
    """None without a cache, and then every load checks the files again."""
    try:
        return (
            storage.cache_dir("index") / f"{storage.digest(store.root)}.v{VERSION}.npz"
            if store.root
            else None
        )
    except StorageError:
        return None


def _keys(store: Store, names: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """A hash of each file's name and stamp. This loop is most of a later load's time."""
    keys = [bytes(8)] * len(names)
    reasons = {}
    for i, name in enumerate(progress(names, desc="Looking for changes", unit=" files", miniters=1000)):
        try:
            keys[i] = hashlib.sha256(
                f"{name}\0{store.stamp(name)}".encode("utf-8", "surrogatepass")
            ).digest()[:8]
        except (OSError, ValueError) as error:
            reasons[i] = _describe(error)
    return np.frombuffer(b"".join(keys), "<u8"), reasons


def _inspect_all(
    store: Store, names: Sequence[str], todo: list[int]
) -> Iterator[tuple[int, tuple[Traits | None, str]]]:
    """Threads are enough: reading, hashing and decoding all release the interpreter's lock."""

    def inspect_chunk(chunk: list[int]) -> list[tuple[int, tuple[Traits | None, str]]]:
        return [(i, _inspect(store, names[i])) for i in chunk]

    chunks = (todo[start : start + _CHUNK] for start in range(0, len(todo), _CHUNK))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = concurrent.futures.ThreadPoolExecutor(min(cores, 16))
    try:
        with progress(desc="Checking images (once)", total=len(todo), unit=" images") as bar:
            for outcomes in pool.map(inspect_chunk, chunks):
                yield from outcomes
                bar.update(len(outcomes))
    finally:
        pool.shutdown(cancel_futures=True)


def _inspect(store: Store, name: str) -> tuple[Traits | None, str]:
    """A file's row of `TRAITS`, and the reason why it cannot be used, if there is one."""
    try:
        content = store.read(name)
    except OSError as error:
        return None, _describe(error)
    digest = hash_bytes(content)
    try:
        return (digest, *_appearance(content)), SHEET if sheet.has_mark(content) else ""
    except UnreadableError as error:
        reason = error.reason
    if format_of(content) == "JPEG":
        with contextlib.suppress(UnreadableError):
            return (digest, *_appearance(content + END_OF_JPEG)), TRUNCATED
    return (digest, 0, 0, 0, 0, 0), reason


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


def _describe(error: Exception) -> str:
    missing = isinstance(error, FileNotFoundError)
    return "the file does not exist" if missing else str(getattr(error, "strerror", None) or error).lower()


class _Index:
    """The outcomes for one store, under a hash of each file's name and stamp: 40 bytes a file."""

    def __init__(self, file: pathlib.Path | None) -> None:
        self.file = file
        self.saved = time.monotonic()
        self.keys = np.zeros(0, np.uint64)
        self.traits = np.zeros(0, TRAITS)
        self.reasons: dict[int, str] = {}
        if file:
            with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                self._load(file)  # if it is absent or damaged, start again

    def _load(self, file: pathlib.Path) -> None:
        with file.open("rb") as opened, np.load(opened) as saved:
            arrays = dict(saved)
        reasons = {int(key): why for key, why in json.loads(arrays["reasons"].tobytes()).items()}
        self.traits = arrays["traits"]
        self.keys = arrays["keys"]
        self.reasons = reasons

    def bad_keys(self) -> np.ndarray:
        return np.array(list(self.reasons), np.uint64)

    def look_up(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(self.keys):
            return np.zeros(len(keys), TRAITS), np.zeros(len(keys), bool)
        at = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return self.traits[at], self.keys[at] == keys

    def save(self, keys: np.ndarray, traits: np.ndarray, done: np.ndarray, reasons: dict[int, str]) -> None:
        """Keeps the older entries too, since another list may name other files in the same folder."""
        merged, first = np.unique(np.concatenate([keys[done], self.keys]), return_index=True)
        why = self.reasons | {int(keys[i]): reason for i, reason in reasons.items() if done[i]}
        buffer = io.BytesIO()
        text = np.frombuffer(json.dumps(why).encode(), np.uint8)
        np.savez(buffer, keys=merged, traits=np.concatenate([traits[done], self.traits])[first], reasons=text)
        if self.file:
            with contextlib.suppress(StorageError):
                storage.write_bytes(self.file, buffer.getvalue())
        self.saved = time.monotonic()
