"""Parses tables and lists, as editors, Windows and spreadsheets save them."""

import csv
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dgjax.data.manifest import texts
from dgjax.data.names import clean, plain_value
from dgjax.data.readers import coco
from dgjax.data.readers.columns import Table, roles_of, table_of
from dgjax.data.readers.text import WORKBOOK_SUFFIXES, read_text
from dgjax.data.readers.walk import IMAGE_ENDING, is_image
from dgjax.data.request import NONE, Request
from dgjax.errors import DataError
from dgjax.runtime.words import listed

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".tab", ".lst", ".list", ".jsonl", *WORKBOOK_SUFFIXES)
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_LIST_LINE = re.compile(rf'"?(.*{IMAGE_ENDING.pattern})"?(?:[\s,;|]+(.*?))?[\s,;|]*', re.IGNORECASE)
_ADD_A_HEADER = "Start the file with a header row such as `path,label,domain`."

Row = tuple[int, list[str]]  # a line's number, and its cells


def read_table(file: str, request: Request) -> Table:
    return parse(read_text(file, request.encoding), file, request)


def parse(text: str, file: str, request: Request) -> Table:
    text = text.replace("\ufeff", "")
    if file.lower().endswith(".json"):
        return from_records(dict(enumerate(coco.records(text, file), 1)), file, request)
    if file.lower().endswith(".jsonl"):
        return from_records(dict(_json_lines(text, file)), file, request)
    start = "".join(itertools.islice(io.StringIO(text[: 2**20], newline=""), _TITLE_ROWS))
    headers = {separator: _header(list(_rows(start, separator, file)), request) for separator in _SEPARATORS}
    separator = max(
        headers, key=lambda each: (len(roles_of(headers[each][1], request)), len(headers[each][1]))
    )
    line, header = headers[separator]
    if not header:
        return _list(text, file, request)
    table = _with_header(
        header, (row for row in _rows(text, separator, file) if row[0] > line), file, request
    )
    title = [f"The header of {os.path.basename(file)} is on line {line}"] if line > 1 else []
    return dataclasses.replace(table, notes=(*title, *table.notes))


def _rows(text: str, separator: str, file: str) -> Iterator[Row]:
    """Those that hold anything."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        line = 1
        for cells in reader:
            if "".join(cells).strip() and not _is_comment(cells[0]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{file}, line {reader.line_num}: {error}. Is a quotation mark left open?") from error


def _is_comment(start: str) -> bool:
    return start.startswith(("# ", "```")) and not is_image(start)


def _header(rows: list[Row], request: Request) -> Row:
    """The row with the most usual names, or else the one above the first image, or the widest."""
    rows = [(line, list(map(clean, cells))) for line, cells in rows]
    first = next((i for i, (_, cells) in enumerate(rows) if IMAGE_ENDING.search(" ".join(cells))), None)
    above = [row for row in rows[:first] if len(row[1]) > 1]
    if known := [row for row in above if "path" in roles_of(row[1], request)]:
        return max(known, key=lambda row: len(roles_of(row[1], request)))
    if first is None:  # pandas gives its index no name
        return max(above, key=lambda row: sum(map(bool, row[1][1:])), default=(0, []))
    names = rows[first - 1][1] if first else []
    fits = len(names) >= len(rows[first][1]) > 1 and sum(map(bool, names)) > 1
    return rows[first - 1] if fits else (0, [])


def _with_header(header: list[str], rows: Iterator[Row], file: str, request: Request) -> Table:
    lines, blocks = [], [[texts([])] * len(header)]
    while block := list(itertools.islice(rows, 2**14)):  # a million rows are never all Python's objects
        block = [row for row in block if header[0] not in row[1][0] or list(map(clean, row[1])) != header]
        for line, cells in (row for row in block if len(row[1]) != len(header)):
            if "".join(cells[len(header) :]).strip():
                raise DataError(
                    f"{file}, line {line}: the cells do not match the header ({listed(header, 8)}). Put "
                    "quotation marks around each cell that holds the separator."
                )
            cells += [""] * (len(header) - len(cells))
        lines += [line for line, _ in block]
        blocks.append([texts([cells[i] for _, cells in block]) for i in range(len(header))])
    columns = [pa.concat_arrays(pieces) for pieces in zip(*blocks, strict=True)]
    return table_of(file, header, columns, np.array(lines, int), request)


def _json_lines(text: str, file: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            try:
                yield number, {**json.loads(line)}
            except (ValueError, TypeError, RecursionError) as error:
                raise DataError(f"{file}, line {number}: {line[:80]!r} is not one JSON object.") from error


def from_records(records: Mapping[int, Mapping[str, Any]], file: str, request: Request) -> Table:
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    columns = [texts([_cell(record.get(key)) for record in records.values()]) for key in header]
    return table_of(file, header, columns, np.array(list(records), int), request)


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def _list(text: str, file: str, request: Request) -> Table:
    """Lines of `path label`. Paths may hold spaces, so a line splits after the image's extension."""
    lines: list[int] = []
    paths, labels = [], []
    for number, line in _numbered(io.StringIO(text, newline=None)):
        path, _, label = line.rpartition(" ")
        if not (label.isdigit() and is_image(path) and line[0] != '"'):  # nearly every line is: keep it quick
            if match := _LIST_LINE.fullmatch(line.replace("\u200b", "")):
                path, label = match[1], _one_cell(match[2] or "", match[1], f"{file}, line {number}")
            elif lines or IMAGE_ENDING.search(line):
                raise DataError(
                    f"{file}, line {number}: {line[:80]!r} is not an image's path and its label. "
                    f"{_ADD_A_HEADER}"
                )
            else:
                continue  # a title
        lines.append(number)
        paths.append(path)
        labels.append(label)
    roles = {
        role: role for role in ("path", "label") if not request.column(role) or request.column(role) == role
    }
    roles = {"path": "path"} if request.label_column == NONE else roles
    return Table(file, {"path": texts(paths), "label": texts(labels)}, np.array(lines, int), roles, (), False)


def _numbered(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    numbered = enumerate(map(str.strip, lines), 1)
    return ((number, line) for number, line in numbered if line.strip(",;| \t") and not _is_comment(line))


def _one_cell(label: str, path: str, where: str) -> str:
    """A label with a separator in it may be two columns, unless it is quoted or is the image's folder."""
    if re.fullmatch(r'"[^"]*"', label):
        return label.strip('"')
    folders = re.split(r"[/\\]", path)[-2::-1]
    if re.split(r"[,;|\t]", label) == folders[:2]:  # a class and a domain, as the path confirms
        return folders[0]
    if re.search(r"[,;|\t]|^-?\d+\s", plain_value(label)) and label not in folders:
        raise DataError(f"{where}: cannot tell which of {label!r} is the label. {_ADD_A_HEADER}")
    return label
