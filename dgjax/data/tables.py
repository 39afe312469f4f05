"""Parses split lists and CSV or TSV tables, as editors, Windows and spreadsheets save them."""

import codecs
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dgjax.data.listing import some
from dgjax.data.names import loose_key, part_of
from dgjax.data.walk import IMAGE_SUFFIXES
from dgjax.errors import DataError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".tab", ".lst", ".list")
# For each role, the column names that can fill it, best first, separated by spaces.
_COLUMNS = {
    "path": "path filepath imagepath imgpath relativepath filename imagefile file imagename image img "
    "imageid id",
    "label": "classname labelname label class category labels target y classid labelid",
    "domain": "domainname domain domainid environment env site",
    "part": "split subset partition",
}
_SEPARATORS = ",;\t|"
_GAPS = ("n/a", "nan", "#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!")
_TITLE_ROWS = 50
_LIST_LINE = re.compile(rf"(.*(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?(?:\s+(.+))?", re.IGNORECASE)
_HEADER = "Start the file with a header row such as `path,label,domain`."


class Entry(NamedTuple):
    line: int
    path: str
    label: str  # "" if the cell is empty
    domain: str | None = None  # None if there is no such column
    part: str = ""


def read_entries(file: str) -> list[Entry]:
    try:
        with open(file, "rb") as opened:
            entries = list(parse(to_text(opened.read()), file))
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    if not entries:
        raise DataError(
            f"{file} names no images. Expected lines of `path label`, or a table with those columns."
        )
    return entries


def labels_images(file: str, is_id: Callable[[str], bool]) -> bool:
    """Whether a file starts as a list or table of labelled images, unlike a README, a log or a class table.

    `is_id` says whether a name with no extension is that of an image.
    """
    try:
        with open(file, "rb") as opened:
            text = to_text(opened.read(16384))
        entries = list(itertools.islice(parse(text, file), 5))
    except OSError:
        return False
    except DataError:  # a faulty table is still a table, and reading it will say what is wrong
        return not file.lower().endswith(".txt") and any(suffix in text.lower() for suffix in IMAGE_SUFFIXES)
    return any(entry.label and (_is_image(entry.path) or is_id(entry.path)) for entry in entries)


def to_text(content: bytes) -> str:
    for mark, encoding in (
        (codecs.BOM_UTF32_LE, "utf-32"),
        (codecs.BOM_UTF16_LE, "utf-16"),
        (codecs.BOM_UTF16_BE, "utf-16"),
    ):
        if content.startswith(mark):
            return content.decode(encoding, "replace")
    if content[:256].count(0) > len(content[:256]) // 4:  # UTF-16 without its mark: every other byte is zero
        little = content[1:256:2].count(0) > content[:256:2].count(0)
        return content.decode("utf-16-le" if little else "utf-16-be", "replace")
    try:
        return codecs.getincrementaldecoder("utf-8-sig")().decode(content)
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def parse(text: str, file: str) -> Iterator[Entry]:
    """The entries of a table with a header, of a table without one, or of a list, whichever `text` is."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("[\0\x1a\u200b\ufeff]", "", text)  # padding, and marks that no editor shows
    start = "\n".join(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS])
    samples = {separator: list(_rows(start, separator, file)) for separator in _SEPARATORS}
    for separator, rows in samples.items():
        if any(_is_header(cells) for _, cells in rows):
            return _with_header(_rows(text, separator, file), file)
    for separator, rows in samples.items():
        if any(len(cells) > 1 and cells[1] and _is_image(cells[0]) for _, cells in rows):
            _require_label_column(rows, file)
            return _without_header(_rows(text, separator, file), file)
    return _list(text, file)


def _rows(text: str, separator: str, file: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not _is_comment(cells[0]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"{file}, line {reader.line_num}: {error}. Is a quotation mark left open?") from error


def _is_comment(start: str) -> bool:
    return start.startswith(("# ", "```")) and not _is_image(start)


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def columns(header: Sequence[str]) -> dict[str, int]:
    """The position of the column that fills each role, for the roles that some column does."""
    keys = [loose_key(cell) for cell in header]
    found = {
        role: [keys.index(name) for name in names.split() if name in keys] for role, names in _COLUMNS.items()
    }
    return {role: positions[0] for role, positions in found.items() if positions}


def _is_header(cells: list[str]) -> bool:
    return {"path", "label"} <= columns(cells).keys()


def _with_header(rows: Iterator[tuple[int, list[str]]], file: str) -> Iterator[Entry]:
    header = next(cells for _, cells in rows if _is_header(cells))
    at = columns(header)
    for name in (header[position] for position in at.values()):
        if [loose_key(cell) for cell in header].count(loose_key(name)) > 1:
            raise DataError(f"{file} has two columns called {name!r}. Remove or rename one.")
    for line, cells in rows:
        cell = {role: cells[position] if position < len(cells) else "" for role, position in at.items()}
        if any(cells[len(header) :]) or "\n" in "".join(cell.values()):
            raise DataError(
                f"{file}, line {line}: the cells do not match the header ({some(header, 8)}). Put quotation "
                "marks around each cell that holds the separator, and close every one."
            )
        if cells != header:  # tables that were joined repeat it
            domain = _value(cell["domain"]) if "domain" in cell else None
            yield Entry(line, cell["path"], _value(cell["label"]), domain, part_of(cell.get("part", "")))


def _require_label_column(rows: list[tuple[int, list[str]]], file: str) -> None:
    """Or the domains of a table headed `path,domain` would pass for its labels."""
    for line, cells in itertools.takewhile(lambda row: not _is_image(row[1][0]), rows):
        if columns(cells).keys() & {"domain", "part"}:
            raise DataError(f"{file}, line {line}: no path or no label column among {some(cells)}. {_HEADER}")


def _without_header(rows: Iterator[tuple[int, list[str]]], file: str) -> Iterator[Entry]:
    for line, (path, *rest) in itertools.dropwhile(lambda row: not _is_image(row[1][0]), rows):
        label, domain, *more = [*rest, "", ""]
        # Nothing but the path can tell `path,label,domain` from `path,domain,label`.
        if any(more) or (domain and f"/{domain}/{label}/" not in "/" + path.replace("\\", "/")):
            raise DataError(f"{file}, line {line}: cannot tell which of {some(rest)} is the label. {_HEADER}")
        yield Entry(line, path, _value(label), domain or None)


def _list(text: str, file: str) -> Iterator[Entry]:
    """Lines of `path label`. Paths may hold spaces, so a line splits after the image's extension."""
    started = False
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        path, _, label = line.rpartition(" ")
        if label.isdigit() and _is_image(path) and line[0] not in '"#':  # nearly every line: keep it quick
            yield Entry(number, path, label.lstrip("0") or "0")
        elif not line.strip(_SEPARATORS + " ") or line.startswith(("# ", "```")):
            continue
        elif match := _LIST_LINE.fullmatch(line):
            yield _list_entry(number, match[1].lstrip('"'), match[2] or "", file)
        elif started or any(suffix in line.lower() for suffix in IMAGE_SUFFIXES):
            raise DataError(
                f"{file}, line {number}: {line[:80]!r} is not an image's path and its label. {_HEADER}"
            )
        else:
            continue  # a title
        started = True


def _list_entry(line: int, path: str, label: str, file: str) -> Entry:
    if re.fullmatch(r"\d+(\s+\d+)+", label):
        raise DataError(f"{file}, line {line}: cannot tell which of {label!r} is the label. {_HEADER}")
    return Entry(line, path, _value(label.strip('"')))


@functools.lru_cache(maxsize=4096)
def _value(cell: str) -> str:
    """A cell without what spreadsheets, pandas and NumPy do to whole numbers and to gaps."""
    if cell.lower() in _GAPS:
        return ""
    if re.fullmatch(r"\d\.?\d*[eE]\+0\d", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    whole = re.fullmatch(r"(\d{1,15})([.,]0{1,2})?", cell)
    return str(int(whole[1])) if whole else cell
