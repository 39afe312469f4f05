"""Local, plain copies of archives and bucket files, made once in the cache."""

import contextlib
import hashlib
import json
import lzma
import os
import pathlib
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from dgjax.data.problems import Problem
from dgjax.data.readers.walk import is_junk
from dgjax.errors import DataError
from dgjax.runtime import storage
from dgjax.runtime.console import log, progress

VERSION = 4
ARCHIVE_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar")
MAX_BYTES = 2**40
MAX_FILES = 20_000_000
MAX_RATIO = 200  # of unpacked to packed size, once past a gibibyte; images barely compress
MAX_BUCKET_FILES = 10_000
_RESULT = ".result.json"
_SEAL = ".seal"
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
    ValueError,
)


def cached(
    sources: Sequence[str], fill: Callable[[pathlib.Path], object], stamps: Any = None, variant: Any = None
) -> tuple[str, Any]:
    """A folder that `fill` makes from `sources`, and what `fill` returned, as JSON.

    It appears whole, and is made again if it or they change. Each `variant` has a folder of its own.
    """
    import filelock

    stamps = stamps or [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, sources)]
    home = storage.cache_dir("unpacked") / storage.digest([*sources, *([variant] if variant else [])])
    folder = home / f"v{VERSION}-{storage.digest(stamps)}"
    if not _is_intact(folder):
        with filelock.FileLock(f"{home}.lock"):
            if not _is_intact(folder):
                _make(folder, fill, sources[0])
    return str(folder), json.loads((folder / _RESULT).read_bytes())


def _make(folder: pathlib.Path, fill: Callable[[pathlib.Path], object], source: str) -> None:
    if folder.is_dir():
        log.warning("Files in %s, the cached copy of %s, have changed. Making it again.", folder, source)
    shutil.rmtree(folder.parent, ignore_errors=True)
    partial = folder.with_name("partial")
    try:
        partial.mkdir(parents=True)
        (partial / _RESULT).write_text(json.dumps(fill(partial)))
        (partial / _SEAL).write_bytes(_seal(partial))
        partial.rename(folder)
    except OSError as error:
        raise DataError(
            f"Cannot unpack {source} into {folder.parent}: {error.strerror or error}. Check that the file is "
            "whole and that the disk has room. DGJAX_CACHE chooses another folder."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_intact(folder: pathlib.Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _seal(folder)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Delete {folder}.") from error


def _seal(folder: pathlib.Path | str) -> bytes:
    """A hash of every file's name, size and time. What a file browser leaves there does not count."""
    seal = hashlib.sha256()
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_junk(entry.name) and not entry.name.endswith(".json"):
            continue
        if entry.is_dir(follow_symlinks=False):
            content = _seal(entry.path)
        else:
            status = entry.stat()
            content = b"%d %d" % (status.st_size, status.st_mtime_ns)
        seal.update(os.fsencode(entry.name) + b"\0" + content + b"\0")
    return seal.digest()


class Budget:
    """Refuses a file that unpacks to more than any set of images would, before the bytes are written."""

    def __init__(self, source: str, into: pathlib.Path) -> None:
        self.source, self.bytes, self.files = source, 0, 0
        self.limit = min(MAX_BYTES, max(2**30, MAX_RATIO * os.path.getsize(source)))
        self.free = shutil.disk_usage(into).free

    def spend(self, size: int) -> None:
        self.bytes, self.files = self.bytes + size, self.files + 1
        if self.bytes > self.limit or self.files > MAX_FILES:
            raise DataError(
                f"{self.source} unpacks to more than the limit for a file of its size "
                f"({self.limit / 2**30:,.0f} GiB, {MAX_FILES:,} files). If you trust it, unpack it yourself."
            )
        if self.bytes > self.free:
            raise DataError(
                f"{self.source} unpacks to more than the {self.free / 2**30:,.1f} GiB free in the cache. "
                "Set DGJAX_CACHE to a folder on a larger disk."
            )


def is_archive(path: str) -> bool:
    return path.lower().endswith(ARCHIVE_SUFFIXES)


def unpack_archives(archives: Sequence[str]) -> tuple[str, list[Problem]]:
    """Unpacks one archive into a folder, or several into a subfolder each, and says what was left out."""

    def fill(folder: pathlib.Path) -> list[str]:
        left_out = []
        for archive in archives:
            stem = re.sub(r"(\.tar)?\.\w+$", "", os.path.relpath(archive, os.path.commonpath(archives)))
            left_out += _extract(archive, folder / stem if len(archives) > 1 else folder)
        return left_out

    folder, left_out = cached(archives, fill)
    return folder, [Problem(path, "left out: a link to no file in the archive") for path in left_out]


def _extract(archive: str, folder: pathlib.Path) -> list[str]:
    """No symbolic link is ever made: before Python 3.11.13, a chain of them gets past tarfile's filter."""
    folder.mkdir(parents=True, exist_ok=True)
    extract = _extract_zip if archive.lower().endswith(".zip") else _extract_tar
    try:
        links = extract(archive, folder, Budget(archive, folder))
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise DataError(
            f"Cannot unpack {archive}: {reason}. If it was downloaded, it may "
            "be incomplete or an error page: fetch it again."
        ) from error
    return [f"{archive}/{name}" for name, target in links.items() if not _link(folder, name, target)]


def _extract_zip(archive: str, folder: pathlib.Path, budget: Budget) -> dict[str, str]:
    """Writes the plain files, and returns the member that each link stands for."""
    links = {}
    with zipfile.ZipFile(archive) as opened:
        files = [info for info in opened.infolist() if not info.filename.endswith(("/", "\\"))]
        for info in files:
            budget.spend(info.file_size)  # zipfile reads no further than the stated size
        for info in progress(files, desc=f"Unpacking {os.path.basename(archive)}", unit=" files"):
            info.filename = _wanted(_zip_name(info), archive)
            if info.filename and stat.S_ISLNK(info.external_attr >> 16):
                links[info.filename] = _beside(info.filename, os.fsdecode(opened.open(info).read(4096)))
            elif info.filename:
                opened.extract(info, folder)
    return links


def _extract_tar(archive: str, folder: pathlib.Path, budget: Budget) -> dict[str, str]:
    links = {}
    with tarfile.open(archive) as opened:
        for info in progress(opened, desc=f"Unpacking {os.path.basename(archive)}", unit=" files"):
            budget.spend(info.size)
            info.name = _wanted(info.name, archive)
            if info.name and info.isfile():
                opened.extract(info, folder, set_attrs=False, filter="data")
            elif info.name and (info.issym() or info.islnk()):
                links[info.name] = _beside(info.name, info.linkname) if info.issym() else info.linkname
        # tarfile takes a file that was cut off between two members for a whole one.
        assert opened.fileobj is not None
        opened.fileobj.seek(opened.offset)
        if opened.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends too early")
    return links


def _wanted(name: str, archive: str) -> str:
    """A member's name with forward slashes, or "" for what a file browser left there."""
    levels = _levels(name)
    if levels is None:
        raise DataError(f"{archive} holds {name!r}, which points outside its folder. Pack it again.")
    return "" if any(map(is_junk, levels)) else "/".join(levels)


def _levels(name: str) -> list[str] | None:
    """A member's folders and name, or None if it would land outside the folder it is unpacked into."""
    levels = [level for level in name.replace("\\", "/").split("/") if level not in ("", ".")]
    drive = re.match(r"[A-Za-z]:[/\\]", name) or any(os.path.splitdrive(level)[0] for level in levels)
    return None if name.startswith(("/", "\\")) or drive or ".." in levels else levels


def _link(folder: pathlib.Path, name: str, target: str) -> bool:
    levels = _levels(target)
    with contextlib.suppress(OSError):
        if levels and folder.joinpath(*levels).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(folder.joinpath(*levels), folder / name)
            return True
    return False


def _beside(name: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), link))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    try:
        return info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def mirror(url: str) -> str:
    """A local copy of a file or folder in a bucket. Training reads at random, which a bucket does slowly."""
    if url.startswith(("http://", "https://")):
        raise DataError(f"{url} is a web address. Download the file, and give its path.")
    remote = epath.Path(url)
    with _reaching(url):
        files = _remote_files(remote)
        stamps = {str(file): (status.length, status.mtime) for file in files for status in [file.stat()]}

    def fill(folder: pathlib.Path) -> None:
        log.info("Copying %s to the cache, once.", url)
        for file in progress(files, desc="Copying", unit=" files"):
            levels = _levels(str(file.relative_to(remote.parent)))
            if not levels:
                raise DataError(f"{file} points outside its folder. Rename it.")
            folder.joinpath(*levels).parent.mkdir(parents=True, exist_ok=True)
            with _reaching(url), file.open("rb") as source, folder.joinpath(*levels).open("wb") as copy:
                shutil.copyfileobj(source, copy, 2**24)

    return os.path.join(cached([url], fill, stamps)[0], remote.name)


def _remote_files(remote: epath.Path) -> list[epath.Path]:
    if not remote.exists():
        raise DataError(f"{remote} does not exist.")
    # With fsspec underneath, `walk` leaves the scheme out of its folders.
    scheme = "".join(str(remote).partition("://")[:2]) if "://" in str(remote) else ""
    walked = (f"{folder}/{name}" for folder, _, names in remote.walk() for name in names if name)
    files = (
        [epath.Path(scheme + each.removeprefix(scheme)) for each in walked] if remote.is_dir() else [remote]
    )
    if len(files) > MAX_BUCKET_FILES:
        raise DataError(
            f"{remote} holds {len(files):,} files, too many to fetch one by one. Put the output of "
            "`dgjax data PATH --prepare DIR`, or an archive, in the bucket."
        )
    return sorted(file for file in files if file != remote or not remote.is_dir())


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # each cloud's client has its own family
        raise DataError(
            f"Cannot copy {url}: {error}. Check the address, your access and the free space."
        ) from error
