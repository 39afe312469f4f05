"""Lets one command at a time train a stage. The others wait, and then find it finished."""

import contextlib
import errno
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


@contextlib.contextmanager
def holding(folder: epath.Path) -> Iterator[None]:
    """The leader takes the lock for all of its hosts."""
    with contextlib.ExitStack() as held:
        attempt, waiting = _lease if storage.is_remote(folder) else _file_lock, False
        while not devices.on_any_host(devices.is_leader() and attempt(folder, held)):
            if not waiting:
                log.info("Waiting for another command, which is training %s.", folder)
            waiting = True
            time.sleep(random.uniform(0.5, 2))
        yield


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
    for release in (lambda: own.unlink(missing_ok=True), thread.join, done.set):  # run last to first
        held.callback(release)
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
