"""Downloads one file from outside the hub, with resumption and a checksum."""

import hashlib
import http.client
import pathlib
import urllib.error
import urllib.request
from typing import NamedTuple

from dgjax.runtime.console import progress

TIMEOUT = 20  # seconds of silence
ERRORS = (OSError, ValueError, http.client.HTTPException)


class Remote(NamedTuple):
    url: str
    sha256: str = ""  # or its start


def fetch(remote: Remote, file: pathlib.Path) -> None:
    """Downloads one file, going on after a broken connection for as long as each attempt adds to it."""
    partial = file.with_name(f".{file.name}.part")
    if file.exists():
        return
    partial.touch()
    reached = partial.stat().st_size
    while True:
        try:
            _continue(remote.url, partial)
            break
        except (ConnectionError, TimeoutError, http.client.IncompleteRead):
            if partial.stat().st_size <= reached:
                raise
            reached = partial.stat().st_size
    keep_if_sound(partial, file, remote.sha256)


def keep_if_sound(partial: pathlib.Path, file: pathlib.Path, sha256: str) -> None:
    if fault := _fault(partial, sha256):
        partial.unlink()
        raise ValueError(fault)
    partial.rename(file)


def _continue(url: str, partial: pathlib.Path) -> None:
    have = partial.stat().st_size
    request = urllib.request.Request(
        url, headers={"User-Agent": "dgjax"} | ({"Range": f"bytes={have}-"} if have else {})
    )
    try:
        reply = urllib.request.urlopen(request, timeout=TIMEOUT)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left to send
            return
        raise
    have = have if reply.status == http.HTTPStatus.PARTIAL_CONTENT else 0  # a server may ignore the range
    total = have + int(reply.headers["Content-Length"]) if "Content-Length" in reply.headers else None
    bar = progress(desc=url.rpartition("/")[2], initial=have, total=total, unit="B", unit_scale=True)
    with reply, bar, partial.open("ab" if have else "wb") as file:
        while chunk := reply.read1(2**20):
            bar.update(file.write(chunk))
    if total is not None and partial.stat().st_size < total:
        raise ConnectionError("the connection closed early")


def _fault(file: pathlib.Path, sha256: str) -> str:
    with file.open("rb") as opened:
        if opened.read(256).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            return "the server sent a web page in place of the file"
        opened.seek(0)
        if sha256 and not hashlib.file_digest(opened, "sha256").hexdigest().startswith(sha256):
            return "its SHA-256 checksum is not the recorded one, so it was discarded"
    return ""
