"""Hashes and test-decodes each file once, and remembers the outcome for as long as the file is unchanged."""

import concurrent.futures
import hashlib
import io
import json
import os
import pathlib
import time
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np

from dgjax import storage
from dgjax.console import progress
from dgjax.data.decode import END_OF_JPEG, UnreadableError, decode, format_of
from dgjax.data.images import hash_bytes
from dgjax.data.listing import Store

VERSION = 1  # of the file, and of what `decode` accepts
TRUNCATED = "the JPEG file is truncated"
_CHUNK = 32
_SAVE_SECONDS = 60


def check(store: Store, names: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's digest, and by position the reason why any of them cannot be used."""
    keys, reasons = _keys(store, names)
    file = storage.cache_dir("index") / f"{storage.digest(store.root)}.v{VERSION}.npz"
    known = _Index(file)
    digests, done = known.look_up(keys)
    reasons |= {int(i): known.reasons[int(keys[i])] for i in np.flatnonzero(np.isin(keys, known.bad_keys()))}
    todo = [i for i in np.flatnonzero(~done).tolist() if i not in reasons]
    try:
        for i, (digest, reason) in _inspect_all(store, names, todo):
            digests[i], done[i] = digest or 0, digest is not None  # a failure to read may pass: try again
            if reason:
                reasons[i] = reason
            if time.monotonic() > known.saved + _SAVE_SECONDS:
                known.save(keys, digests, done, reasons)
    finally:  # an interrupted first run keeps what it has checked
        if done[todo].any():
            known.save(keys, digests, done, reasons)
    return digests, reasons


def _keys(store: Store, names: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """A hash of each file's name and stamp. This loop is most of a later load's time."""
    keys, reasons = [bytes(8)] * len(names), {}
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
) -> Iterator[tuple[int, tuple[int | None, str]]]:
    """Threads are enough: reading, hashing and decoding all release the interpreter's lock."""

    def inspect_chunk(chunk: list[int]) -> list[tuple[int, tuple[int | None, str]]]:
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


def _inspect(store: Store, name: str) -> tuple[int | None, str]:
    try:
        content = store.read(name)
    except OSError as error:
        return None, _describe(error)
    reason = _why_unreadable(content)
    if reason and format_of(content) == "JPEG" and not _why_unreadable(content + END_OF_JPEG):
        reason = TRUNCATED
    return hash_bytes(content), reason


def _why_unreadable(content: bytes) -> str:
    try:
        decode(content, at_least=16)
    except UnreadableError as error:
        return error.reason
    return ""


def _describe(error: Exception) -> str:
    missing = isinstance(error, FileNotFoundError)
    return "the file does not exist" if missing else str(getattr(error, "strerror", None) or error).lower()


class _Index:
    """The outcomes for one store, under a hash of each file's name and stamp: 16 bytes a file."""

    def __init__(self, file: pathlib.Path) -> None:
        self.file, self.saved = file, time.monotonic()
        try:
            with file.open("rb") as opened, np.load(opened) as saved:
                self.keys, self.digests = saved["keys"], saved["digests"]
                self.reasons = {int(key): why for key, why in json.loads(saved["reasons"].tobytes()).items()}
        except (
            OSError,
            ValueError,
            KeyError,
            EOFError,
            zipfile.BadZipFile,
        ):  # absent or damaged: start again
            self.keys, self.digests, self.reasons = np.zeros(0, np.uint64), np.zeros(0, np.uint64), {}

    def bad_keys(self) -> np.ndarray:
        return np.array(list(self.reasons), np.uint64)

    def look_up(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(self.keys):
            return np.zeros(len(keys), np.uint64), np.zeros(len(keys), bool)
        at = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return self.digests[at], self.keys[at] == keys

    def save(self, keys: np.ndarray, digests: np.ndarray, done: np.ndarray, reasons: dict[int, str]) -> None:
        """Keeps the older entries too, since another list may name other files in the same folder."""
        merged, first = np.unique(np.concatenate([keys[done], self.keys]), return_index=True)
        why = self.reasons | {int(keys[i]): reason for i, reason in reasons.items() if done[i]}
        buffer = io.BytesIO()
        text = np.frombuffer(json.dumps(why).encode(), np.uint8)
        np.savez(
            buffer, keys=merged, digests=np.concatenate([digests[done], self.digests])[first], reasons=text
        )
        storage.write_bytes(self.file, buffer.getvalue())
        self.saved = time.monotonic()
