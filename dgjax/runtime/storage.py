"""Files that appear whole or not at all, on a disk or in a bucket, and the versions that they carry."""

import contextlib
import hashlib
import json
import os
import pathlib
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from dgjax.errors import StorageError

PathLike = str | os.PathLike[str]


class Damaged(StorageError):
    """A file is gone, or was read to its end and is not what it should be. Trying again will not help."""


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve(path: PathLike) -> epath.Path:
    """An absolute path. Orbax accepts a relative one and then fails in the background."""
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def exists(path: epath.Path) -> bool:
    """Whether a file is there now, though another machine may have written it a moment ago."""
    try:
        _look_afresh(path)
        return path.exists()
    except Exception as error:  # a bucket's client has errors of its own, beside OSError
        raise StorageError(
            f"Cannot reach {path}: {error}. Check its address, the connection and your permissions."
        ) from error


def _look_afresh(path: epath.Path) -> None:
    if not is_remote(path):
        with contextlib.suppress(OSError):
            os.scandir(path.parent).close()  # NFS remembers a missing file until its folder is opened
    elif str(path).startswith("gs://"):
        import fsspec

        # With the same arguments, fsspec returns the client that epath has. It trusts each listing for ever.
        fsspec.filesystem("gcs", finalize_on_close=True).invalidate_cache()


def cache_dir(name: str) -> pathlib.Path:
    """A local folder for what can be made again: `$DGJAX_CACHE/name`, by default under `~/.cache/dgjax`."""
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dgjax")
    folder = pathlib.Path(os.environ.get("DGJAX_CACHE") or default).expanduser().absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot create {folder}: {error}. Set DGJAX_CACHE to another folder.") from error
    return folder


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_bytes(path: PathLike, content: bytes) -> None:
    """Replaces a file in one move: by a rename on a disk, by a single upload in a bucket.

    A symbolic link stays, and what it points to is written. So is a pipe or a device.
    """
    file = resolve(path)
    try:
        if is_remote(file) or (os.path.exists(file) and not os.path.isfile(file)):
            file.write_bytes(content)
        else:
            _write_and_rename(pathlib.Path(os.path.realpath(file)), content)
    except Exception as error:
        raise cannot_write(file, error) from error


def _write_and_rename(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: epath.Path) -> None:
    """Clears what killed writers left in a folder, in which nobody may be writing now."""
    for partial in () if is_remote(folder) else pathlib.Path(folder).rglob(".*.partial"):
        partial.unlink(missing_ok=True)


def cannot_write(path: PathLike, error: BaseException) -> StorageError:
    return StorageError(
        f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. What was saved earlier is kept. "
        "Free some space or choose a writable folder, then run the command again."
    )


def cannot_read(path: PathLike, error: BaseException) -> StorageError:
    return StorageError(
        f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Nothing was deleted. "
        "Check the connection and your permissions, then run the command again."
    )


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # a bucket's client has errors of its own, beside OSError
        raise cannot_read(path, error) from error


def record_bytes(kind: str, version: int, fields: Mapping[str, Any]) -> bytes:
    """A JSON object that names its format, `dgjax.<kind>`, and that format's version."""
    record = {"format": f"dgjax.{kind}", "version": version, **fields}
    return (json.dumps(record, indent=1, allow_nan=False) + "\n").encode()


def write_record(path: PathLike, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    write_bytes(path, record_bytes(kind, version, fields))


def read_record(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Reads what `write_record` wrote, and refuses a version later than `version`."""
    with reading(path):
        try:
            record = json.loads(resolve(path).read_bytes())
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise Damaged(f"Cannot read the {kind} file {path}: {error}.") from error
    named = isinstance(record, dict) and record.get("format") == f"dgjax.{kind}"
    if not named or not isinstance(record.get("version"), int):
        raise Damaged(f"{path} is not a dgjax {kind} file.")
    if record["version"] > version:
        raise StorageError(
            f"{path} has {kind} format version {record['version']}, and this dgjax reads up to version "
            f"{version}. Upgrade dgjax to open it."
        )
    return record


def sound_record(path: epath.Path, kind: str, version: int) -> dict[str, Any] | None:
    """The record, or None if it is absent or damaged, and so has to be made again."""
    try:
        return read_record(path, kind, version) if exists(path) else None
    except Damaged:
        return None
