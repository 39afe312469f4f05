"""Lets one command at a time train a stage. The others wait, and then find it finished."""

import contextlib
import contextvars
import errno
import itertools
import os
import random
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from dgjax.runtime import devices, storage
from dgjax.runtime.console import log

LEASE_SECONDS = 120.0
_claimed: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("claimed", default=frozenset())


@contextlib.contextmanager
def claiming(folder: epath.Path) -> Iterator[bool]:
    """Takes the lock if it is free, and says whether it did. The leader takes it for all of its hosts."""
    if str(folder) in _claimed.get():
        yield True
        return
    attempt = _lease if storage.is_remote(folder) else _file_lock
    with contextlib.ExitStack() as held:
        taken = bool(devices.on_any_host(devices.is_leader() and attempt(folder, held)))
        if taken:
            held.callback(_claimed.reset, _claimed.set(_claimed.get() | {str(folder)}))
        yield taken


@contextlib.contextmanager
def holding(folder: epath.Path) -> Iterator[None]:
    """Waits for the lock."""
    for tries in itertools.count():
        with claiming(folder) as taken:
            if taken:
                yield
                return
        if tries == 0:
            log.info("Waiting for another command, which is training %s.", folder)
        time.sleep(random.uniform(0.5, 2))


def _file_lock(folder: epath.Path, held: contextlib.ExitStack) -> bool:
    """The operating system frees this lock when its process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(filelock.FileLock(os.fspath(folder / "lock"), timeout=0, fallback_to_soft=False))
    except filelock.Timeout:
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # as on some cluster filesystems
            return _lease(folder, held)
        raise storage.cannot_write(folder, error) from error
    return True


def _lease(folder: epath.Path, held: contextlib.ExitStack) -> bool:
    """A bucket has no locks, but lists consistently: of two who each write and then look, one sees the other.

    The holder keeps renewing its lease, so that of a killed command runs out.
    """
    own = folder / f"lease-{uuid.uuid4().hex}"
    _renew(own)
    if any(lease.name != own.name and _is_live(lease) for lease in folder.glob("lease-*")):
        own.unlink()
        return False
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.wait(LEASE_SECONDS / 4):
            with contextlib.suppress(storage.StorageError):  # there are three more tries before it runs out
                _renew(own)

    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    held.callback(own.unlink, missing_ok=True)  # these run last to first
    held.callback(thread.join)
    held.callback(done.set)
    return True


def _renew(lease: epath.Path) -> None:
    storage.write_bytes(lease, str(time.time()).encode())


def _is_live(lease: epath.Path) -> bool:
    try:
        return time.time() - float(lease.read_text()) < LEASE_SECONDS
    except FileNotFoundError:  # released, or else renewed during this read: the next attempt will tell
        return True
    except ValueError:
        return False
