"""Parses split lists and CSV, TSV or JSON Lines tables, as editors, Windows and spreadsheets save them."""

import ast
import csv
import dataclasses
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from dgjax.data.listing import Notes
from dgjax.data.names import loose_key
from dgjax.data.readers import coco, columns
from dgjax.data.readers.columns import ColumnsError, TableOptions, option, require_roles, roles_of
from dgjax.data.readers.text import WORKBOOK_SUFFIXES, read_text
from dgjax.data.readers.walk import IMAGE_SUFFIXES, is_image
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".tab", ".lst", ".list", ".jsonl", *WORKBOOK_SUFFIXES)
IMAGE_ENDING = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
GUESSED = "is taken as the label"
_SEPARATORS = ",;\t|"
_GAPS = ("n/a", "<na>", "nan", "#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!")
_TITLE_ROWS = 50
_LIST_LINE = re.compile(rf'(.*{IMAGE_ENDING.pattern})"?(?:\s+(.+))?', re.IGNORECASE)
_HEADER = "Start the file with a header row such as `path,label,domain`."


class Entry(NamedTuple):
    line: int
    path: str
    label: str  # "" if the cell is empty
    domain: str | None = None  # None if there is no such column
    split: str = ""  # as the table writes it
    group: str | None = None
    fault: str = ""  # why its cell gives no label, if that is not empty


class _Row(NamedTuple):
    line: int
    cells: list[str]
    typed: list[str]  # the cells with their spaces


def read_entries(file: str, options: TableOptions, notes: Notes, labelled: bool = True) -> list[Entry]:
    """Unless it has to be `labelled`, a table may lack a column of labels."""
    text = read_text(file, options.encoding)
    try:
        entries = list(parse(text, file, options, notes))
    except ColumnsError:
        if labelled:
            raise
        entries = list(parse(text, file, dataclasses.replace(options, label_column=columns.NONE), notes))
    if not entries:
        raise DataError(
            f"{file} names no images. Expected lines of `path label`, or a table with those columns."
        )
    return entries


def parse(text: str, file: str, options: TableOptions, notes: Notes) -> Iterator[Entry]:
    """The entries of a table with a header, of a table without one, or of a list, whichever `text` is."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("[\0\x1a\u200b\ufeff]", "", text)  # padding, and marks that no editor shows
    if file.lower().endswith((".jsonl", ".json")):
        records = _json_rows(text, file)
        return _with_header(next(records), records, file, options, notes)
    start = "\n".join(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS])
    samples = {separator: list(_rows(start, separator, file)) for separator in _SEPARATORS}
    for separator, rows in samples.items():
        for i, row in enumerate(rows):
            classes = columns.one_hot(row.cells, [below.cells for below in rows[i + 1 :]], options)
            if classes or set(_needed(options)) <= roles_of(row.cells, options).keys():
                _note_title([title.line for title in rows[:i]], file, notes)
                body: Iterator[_Row] = itertools.islice(_rows(text, separator, file), i + 1, None)
                if classes:
                    notes.say(f"One column for each class: {listed((row.cells[at] for at in classes), 10)}")
                    body = _from_one_hot(row, body, classes, file)
                    row = next(body)
                return _with_header(row, body, file, options, notes)
    header = max(map(_unknown_header, samples.values()), key=len)
    for separator, rows in samples.items():
        if any(len(cells) > 1 and cells[1] and is_image(cells[0]) for _, cells, _ in rows):
            has_roles = roles_of(header, options).keys() & {"domain", "split", "group"}
            no_label = has_roles or any(map(columns.NOT_A_LABEL.search, header[1:2]))  # as in `path,domain`
            if not (options.named or options.split_names or no_label):
                return _without_header(text, separator, header, file, notes)
    if header:
        require_roles(file, header, options, _needed(options))
    if options.named or options.split_names:
        raise ColumnsError(file, f"it has no header, so its columns have no names. {_HEADER}")
    return _list(text, file, notes)


def _needed(options: TableOptions) -> list[str]:
    return ["path"] if options.label_column == columns.NONE else ["path", "label"]


def _rows(text: str, separator: str, file: str) -> Iterator[_Row]:
    """The rows that hold anything."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        line = 1
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not _is_comment(cells[0]):
                yield _Row(line, cells, row)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{file}, line {reader.line_num}: {error}. Is a quotation mark left open?") from error


def _from_one_hot(top: _Row, rows: Iterator[_Row], classes: list[int], file: str) -> Iterator[_Row]:
    """The header and the rows, with one column of labels in place of those of the `classes`."""
    for line, cells, _ in itertools.chain([top], rows):
        marks = {top.cells[at]: cells[at] for at in classes if at < len(cells)}
        odd = [f"{name} is {cell!r}" for name, cell in marks.items() if columns.bit(cell) is None]
        if odd and cells != top.cells:
            raise DataError(f"{file}, line {line}: {odd[0]}, but a class's column holds 0 or 1. Correct it.")
        marked = json.dumps([name for name, cell in marks.items() if columns.bit(cell)], ensure_ascii=False)
        rest = [cell for at, cell in enumerate(cells) if at not in classes]
        joined = ["label" if cells == top.cells else marked, *rest]
        yield _Row(line, joined, joined)


def _json_lines(text: str, file: str) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, {**json.loads(line)}
            except (ValueError, TypeError, RecursionError) as error:
                raise DataError(f"{file}, line {number}: {line[:80]!r} is not one JSON object.") from error


def _json_rows(text: str, file: str) -> Iterator[_Row]:
    """A header of every key, and then the rows."""
    is_coco = file.lower().endswith(".json")
    records = dict(enumerate(coco.records(text, file), 1) if is_coco else _json_lines(text, file))
    if not any(records.values()):
        raise DataError(f"{file} is empty. Expected a JSON object with a path and a label on each line.")
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    yield _Row(0, header, header)
    for number, record in records.items():
        typed = [_json_cell(record.get(key)) for key in header]
        yield _Row(number, [cell.strip() for cell in typed], typed)


def _json_cell(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def _is_comment(start: str) -> bool:
    return start.startswith(("# ", "```")) and not is_image(start)


def _note_title(lines: list[int], file: str, notes: Notes) -> None:
    if lines:
        where = f"{count(len(lines), 'line')} of {os.path.basename(file)}"
        notes.say(f"Skipped as a title: {where}, up to line {lines[-1]}")


def _unknown_header(rows: list[_Row]) -> list[str]:
    """The row that looks like a header: the one above the first image, or else the first of the widest."""
    first = next((i for i, row in enumerate(rows) if IMAGE_ENDING.search(" ".join(row.cells))), None)
    if first is None:
        widest = max(rows, key=_width, default=None)
        return widest.cells if widest and len(widest.cells) > 1 else []
    fits = first > 0 and len(rows[first - 1].cells) >= len(rows[first].cells) > 1
    return rows[first - 1].cells if fits and sum(map(bool, rows[first - 1].cells)) > 1 else []


def _width(row: _Row) -> int:
    """The cells that are filled, and one more: pandas gives its index no name."""
    return min(sum(map(bool, row.cells)) + 1, len(row.cells))


def _with_header(
    top: _Row, rows: Iterator[_Row], file: str, options: TableOptions, notes: Notes
) -> Iterator[Entry]:
    header = top.cells
    at = require_roles(file, header, options, _needed(options))
    columns.note_roles(header, at, options, notes)
    for role, name in ((role, header[position]) for role, position in at.items()):
        alike = [cell for cell in header if cell == name or loose_key(cell) == loose_key(name) != ""]
        if len(alike) > 1 and not (options.column(role) == name and header.count(name) == 1):
            raise DataError(f"{file} has two columns called {name!r}. Remove or rename one.")
    fields = {name: columns.position(header, name) or 0 for name in options.fields}
    finer = columns.finer_groups(header, at, options)
    for line, cells, typed in rows:
        if cells == header:  # tables that were joined repeat it
            continue
        cells += [""] * (len(header) - len(cells))
        cell = {role: cells[position] for role, position in at.items()}
        _require_whole_cells(cell, cells, header, f"{file}, line {line}")
        value = {role: plain_value(text) for role, text in cell.items() if role != "path"}
        value["label"], fault = _one_label(value.get("label", ""))
        for role in ("label", "domain"):
            if value.get(role) and not cell[role].startswith(("[", "{")):
                notes.typed[role][typed[at[role]]] = value[role]
        if value.get("group") == "":
            value["group"] = next(
                (f"{header[i]} {plain_value(cells[i])}" for i in finer if plain_value(cells[i])), ""
            )
        path = _fill(options.path_column, fields, cells) if fields else cell["path"]
        yield Entry(
            line, path, value["label"], value.get("domain"), value.get("split", ""), value.get("group"), fault
        )


def _require_whole_cells(used: dict[str, str], cells: list[str], header: list[str], where: str) -> None:
    for role, text in used.items():
        if "\n" in text:
            raise DataError(
                f"{where}: the {role} holds a line break ({text[:60]!r}). Remove it, or close the quotation "
                "mark if one is left open."
            )
    if any(cells[len(header) :]):
        raise DataError(
            f"{where}: the cells do not match the header ({listed(header, 8)}). Put quotation marks around "
            "each cell that holds the separator."
        )


@functools.lru_cache(maxsize=4096)
def _one_label(cell: str) -> tuple[str, str]:
    """The label in a cell, or else the fault. Tools write a list, as `["cat"]` or `{"choices": ["cat"]}`."""
    if not cell.startswith(("[", "{")):
        return "" if cell == "NA" else cell, ""  # R's gap, which may be a real domain
    try:
        labels = ast.literal_eval(re.sub(r"\b(true|false|null)\b", "None", cell))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell, ""
    if isinstance(labels, dict) and len(labels) == 1:
        (labels,) = labels.values()
    if not isinstance(labels, list | set) or not all(
        isinstance(label, str | int | float) for label in labels
    ):
        return "", f"its label is not a class name: {cell[:60]}"
    names = sorted({plain_value(str(label)) for label in labels})
    return ("", f"several labels: {listed(names)}") if len(names) > 1 else ("".join(names), "")


def _fill(pattern: str, fields: dict[str, int], cells: list[str]) -> str:
    return columns.FIELD.sub(lambda match: cells[fields[match[1]]], pattern)


def _without_header(text: str, separator: str, header: list[str], file: str, notes: Notes) -> Iterator[Entry]:
    """Rows of a path and a label, below an unknown `header` or none."""
    rows, titles = _rows(text, separator, file), []
    while not is_image((first := next(rows)).cells[0]):
        titles.append(first.line)
    _note_title(titles[:-1] if header else titles, file, notes)
    if header:
        notes.warn(
            file,
            f"the column {header[1]!r} {GUESSED}. To confirm or change that, set "
            f"{option('path_column')} and {option('label_column')}",
        )
    for line, (path, *rest), _ in itertools.chain([first], rows):
        label, domain, *more = [*rest, "", ""]
        # Nothing but the path can tell `path,label,domain` from `path,domain,label`.
        if any(more) or (domain and f"/{domain}/{label}/" not in "/" + path.replace("\\", "/")):
            if header:
                require_roles(file, header, TableOptions(), ["path", "label"])
            raise DataError(
                f"{file}, line {line}: cannot tell which of {listed(rest)} is the label. {_HEADER}"
            )
        if separator == "\t" and not header:  # which makes it a list
            _require_one_label(label, path, f"{file}, line {line}")
        label, fault = _one_label(plain_value(label))
        yield Entry(line, path, label, domain or None, fault=fault)


def _list(text: str, file: str, notes: Notes) -> Iterator[Entry]:
    """Lines of `path label`. Paths may hold spaces, so a line splits after the image's extension."""
    started, titles = False, []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        path, _, label = line.rpartition(" ")
        if label.isdigit() and is_image(path) and line[0] not in '"#':  # nearly every line: keep it quick
            yield Entry(number, path, label.lstrip("0") or "0")
        elif not line.strip(_SEPARATORS + " ") or line.startswith(("# ", "```")):
            continue
        elif match := _LIST_LINE.fullmatch(line):
            path, label = match[1].lstrip('"'), (match[2] or "").rstrip(_SEPARATORS + " ")
            if not re.fullmatch(r'"[^"]*"', label):
                _require_one_label(label, path, f"{file}, line {number}")
            yield Entry(number, path, plain_value(label.strip('"')))
        elif started or IMAGE_ENDING.search(line):
            raise DataError(
                f"{file}, line {number}: {line[:80]!r} is not an image's path and its label. {_HEADER}"
            )
        else:
            titles.append(number)
            continue
        started = True
    _note_title(titles, file, notes)


def _require_one_label(label: str, path: str, where: str) -> None:
    """A label with a separator in it may be two columns, unless the image's folder has the same name."""
    if re.search(r"[,;|\t]|^-?\d+\s", plain_value(label)) and label not in re.split(r"[/\\]", path):
        raise DataError(
            f"{where}: cannot tell which of {label!r} is the label. {_HEADER} Use one separator throughout."
        )


@functools.lru_cache(maxsize=4096)
def plain_value(cell: str) -> str:
    """A cell without what spreadsheets, pandas and NumPy do to whole numbers and to gaps."""
    if cell.lower() in _GAPS:
        return ""
    if re.fullmatch(r"-?\d\.?\d*[eE]\+0\d", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    whole = re.fullmatch(r"([-+]?\d{1,15})([.,]0{1,2})?", cell.replace("\u2212", "-"))
    return str(int(whole[1])) if whole else cell
