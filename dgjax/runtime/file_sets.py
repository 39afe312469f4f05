"""Replaces several files of one folder all at once or not at all, even if the process is killed.

One rename can change only one name. So each file first becomes a link through `current`, which points to the
old files. A single rename then points `current` to the new ones, and each file takes the place of its link.
"""

import contextlib
import errno
import os
import pathlib
import shutil
from collections.abc import Iterator, Mapping

import filelock
from etils import epath

from dgjax.runtime import storage

Files = Mapping[str, bytes | None]  # by name. None removes a file. The set is named after the last one
NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)  # as FAT, Windows and cloud drives say


@contextlib.contextmanager
def locked(last: epath.Path) -> Iterator[None]:
    """Writers of one set take turns, where the disk has locks. A lock ends with its process."""
    with contextlib.ExitStack() as held:
        if not storage.is_remote(last):
            lock = pathlib.Path(last).with_name(f".{last.name}.lock")
            with contextlib.suppress(OSError):
                held.enter_context(filelock.FileLock(lock, fallback_to_soft=False))
                held.callback(_remove_lock, lock)
        yield


def _remove_lock(lock: pathlib.Path) -> None:
    with contextlib.suppress(OSError):  # Windows does not remove an open file
        lock.unlink()


def write(folder: epath.Path, files: Files) -> None:
    """Leaves the folder's other files alone. The caller holds `locked`."""
    last = folder / list(files)[-1]
    try:
        if storage.is_remote(folder) or not _switch(pathlib.Path(last), files):
            _write_in_turn(last, files)
        if storage.exists(spare(last)):
            spare(last).rmtree()
    except Exception as error:  # a bucket's client has errors of its own, beside OSError
        raise storage.cannot_write(last, error.__cause__ or error) from error


def spare(last: epath.Path) -> epath.Path:
    """Where there are no links, this folder holds the whole new set while `last` is empty."""
    return last.parent / f".{last.name}.new"


def _switch(last: pathlib.Path, files: Files) -> bool:
    """Returns False, with nothing changed, if links cannot be used."""
    folder = last.parent
    work = folder / f".{last.name}.saving"
    _settle(work)  # what a killed writer left
    if any((folder / name).is_symlink() for name in files):  # the user's links stay
        return False
    try:
        (work / "old").mkdir(parents=True)
        _link(work / "current", "old", work)
        _write_each(epath.Path(work / "new"), files)
        for name in files:
            if (folder / name).exists():
                os.link(folder / name, work / "old" / name)
            if (folder / name).exists() or files[name] is not None:
                _link(folder / name, f"{work.name}/current/{name}", work)
        _link(work / "current", "new", work)
    except OSError as error:
        if error.errno in NO_LINKS:
            return False
        raise
    finally:
        with contextlib.suppress(OSError):  # the links give a whole set too
            _settle(work)
    return True


def _link(path: pathlib.Path, target: str, work: pathlib.Path) -> None:
    (work / "link").symlink_to(target)
    (work / "link").replace(path)


def _settle(work: pathlib.Path) -> None:
    """Puts in each link's place the file that it points to, and removes `work`."""
    for name in {file.name for file in work.glob("*/*")}:
        link = work.parent / name
        if link.is_symlink() and link.readlink() == pathlib.Path(work.name, "current", name):
            if link.exists():
                (work / "current" / name).replace(link)
            else:
                link.unlink()
    shutil.rmtree(work, ignore_errors=True)


def _write_in_turn(last: epath.Path, files: Files) -> None:
    """The last file is emptied first, so that a mixture never passes for a set."""
    if storage.exists(last) and last.stat().length:
        _write_each(spare(last), files)
        storage.write_bytes(last, b"")
    _write_each(last.parent, files)


def _write_each(folder: epath.Path, files: Files) -> None:
    for name, content in files.items():
        if content is not None:
            storage.write_bytes(folder / name, content)
        elif storage.exists(folder / name):
            (folder / name).unlink()
