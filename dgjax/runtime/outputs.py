"""The one rule for a file that the user names as an output.

Nothing replaces a file that is not dgjax's own output of that kind, unless `overwrite` says so, and nothing
ever replaces an input.
"""

import os
import pathlib
from collections.abc import Callable, Iterable

from etils import epath

from dgjax.errors import StorageError
from dgjax.runtime import storage


def check_output(
    path: storage.PathLike,
    kind: str,
    *,
    is_own: Callable[[epath.Path], bool] = lambda file: False,
    inputs: Iterable[storage.PathLike] = (),
    overwrite: bool = False,
) -> None:
    """Raises a StorageError unless a `kind`, such as "report", may be written to the file `path`.

    `is_own` says whether a file that is there is an earlier output that may go. `inputs` are the files and
    folders that the command reads, under any of their names. Every file in such a folder counts as an input,
    except an earlier output.
    """
    file = storage.resolve(path)
    if not storage.exists(file):
        return
    sources = [storage.resolve(each) for each in inputs]
    with storage.reading(file):
        if any(_same_file(file, source) for source in sources):
            raise StorageError(f"{file} is an input of this command. Choose another name for the {kind}.")
        if file.is_dir():
            raise StorageError(f"{file} is a folder. Give the name of a file for the {kind}.")
        if not _has_content(file) or is_own(file):
            return
    for source in sources:
        if _inside(file, source):
            raise StorageError(
                f"{file} is part of {source}, an input of this command. Choose another name for the {kind}."
            )
    if not overwrite:
        raise StorageError(
            f"The {kind} would replace {file}, which holds something else. Choose another name, or replace "
            "it with --overwrite (overwrite=True in Python)."
        )


def first_bytes(file: epath.Path, count: int = 4096) -> bytes:
    """The start of a file, where a format has its mark."""
    with file.open("rb") as stream:
        return stream.read(count)


def _has_content(file: epath.Path) -> bool:
    """A pipe, a device or an empty file has nothing to lose."""
    return storage.is_remote(file) or (os.path.isfile(file) and os.path.getsize(file) > 0)


def _same_file(first: epath.Path, second: epath.Path) -> bool:
    if storage.is_remote(first) or storage.is_remote(second):
        return first == second
    return os.path.exists(second) and os.path.samefile(first, second)


def _inside(file: epath.Path, folder: epath.Path) -> bool:
    """Whether the file's name, or what that name links to, lies in the folder."""
    if storage.is_remote(file) or storage.is_remote(folder):
        return file.is_relative_to(folder)
    names = (pathlib.Path(file), pathlib.Path(os.path.realpath(file)))
    return any(_same_file(epath.Path(parent), folder) for name in names for parent in name.parents)
