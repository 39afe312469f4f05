"""Turns the bytes of a table or list into text."""

import re

import chardet

from dgjax.data.listing import Notes
from dgjax.data.readers.columns import option
from dgjax.errors import DataError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# With every code page to choose from, a few accents in a file of paths are often read in the wrong one.
_LIKELY = (*_UNICODE, "cp1252", "cp932")


def read_text(file: str, encoding: str, notes: Notes, limit: int = -1) -> str:
    """With a `limit`, only the lines that start within so many bytes."""
    try:
        with open(file, "rb") as opened:
            content = opened.read(limit) + opened.readline(limit)
        ended = content + b"\n" * 4  # or chardet takes a last `é` for the start of a longer letter
        guess = chardet.detect(ended, max_bytes=len(ended), include_encodings=_LIKELY)["encoding"]
        used = encoding or guess or "utf-8"
        text = content.decode(used, "strict" if limit < 0 else "replace")
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(
            f"{file} is not {used} text ({error}). Save it as UTF-8, or set {option('encoding')}."
        ) from error
    if not encoding and not used.lower().startswith("utf") and not text.isascii():
        word = re.findall(r"\w{0,20}[^\0-\x7f][^\s,;|]{0,20}", text)[0]
        notes.warn(
            file,
            f"read as {used}, which gives {word!r}. If that is wrong, save the file as UTF-8, or set "
            f"{option('encoding')} to one such as cp932 or cp1251",
        )
    return text
