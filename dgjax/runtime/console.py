"""Logs, progress bars and plain tables. Logs and bars go to stderr, so stdout holds results alone."""

import csv
import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("dgjax")


# Control characters, line separators, and the marks that reverse the order of text.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "") -> str:
    """A name with its control characters written out, so that a terminal shows them and obeys none."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


class _Lines:
    """Stands in for stderr where that is a log file: each redraw of a bar becomes a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(items: Iterable[Any] | None = None, *, desc: str, **options: Any) -> tqdm:
    """A bar with time left. It stays hidden for quick work, and is drawn rarely in a log file."""
    defaults: dict[str, Any] = dict(delay=1.0, leave=False, mininterval=0.2, smoothing=0.1)
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        defaults |= dict(file=_Lines(), delay=5.0, mininterval=20.0, maxinterval=60.0, position=0)
    return tqdm(items, desc=printable(desc), disable=log.level > logging.INFO, **defaults | options)


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage(), keep="\n"), file=sys.stderr)


def show_logs() -> None:
    """Prints dgjax's log, unless the program has set that log up itself."""
    if log.handlers:
        return
    log.addHandler(_AboveBars())
    log.propagate = False
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligns rows as text: the first column to the left, the others to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def duration(seconds: float) -> str:
    """A length of time in its most readable unit."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"


def csv_safe(text: str) -> str:
    """Text for a CSV cell. An apostrophe goes before whatever a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def print_csv(rows: Iterable[Mapping[str, Any]]) -> None:
    """A file or a pipe gets each name as it is, so that a program can find the image again."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return csv_safe(printable(value) if sys.stdout.isatty() else value)
        return f"{value:.6f}" if isinstance(value, float) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(row)
        writer.writerow(map(cell, row.values()))
