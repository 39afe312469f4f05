"""Reads Hugging Face parquet files, by writing their images out once as ordinary files."""

import contextlib
import json
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dgjax.data.manifest import Manifest, Store, first_filled, strings, texts
from dgjax.data.names import clean, guarded, is_placeholder, part_of, unguarded
from dgjax.data.readers.columns import Table, table_of
from dgjax.data.readers.rows import rows_of, with_faults
from dgjax.data.readers.unpack import Budget, cached
from dgjax.data.request import Request
from dgjax.errors import DataError
from dgjax.runtime.console import progress
from dgjax.runtime.words import count, listed

_LEVELS = ("domain", "label", "path")  # of an unpacked image's path


def read_parquet(files: Sequence[str], request: Request) -> Manifest:
    subsets = _subsets(files)
    try:
        tables = [_table(file, subsets.get(file, ""), request) for file in files]
        folder, names = cached(
            files, lambda into: _unpack(tables, into), variant=[each.roles for each in tables]
        )
    except pa.ArrowException as error:
        raise DataError(
            f"Cannot read {listed(files)} as parquet: {error} Fetch or write it again."
        ) from error
    parts = []
    for table, own in zip(tables, names, strict=True):
        rows = rows_of(table.adding("path", "image", [f"{folder}/{name}" for name in own]), request)
        rows = rows.replace(split=first_filled(rows["split"], part_of(_split_name(table.file))))
        parts.append(with_faults(rows, table, request, "domain" in table.roles))
    manifest = Manifest.of(count(len(files), "parquet file"), Store(folder, os.path.commonpath(files)), [])
    return manifest.plus(*parts).renaming("split", {"full": "train"})


def _table(file: str, subset: str, request: Request) -> Table:
    """All but the images. Its lines are its rows."""
    schema = pyarrow.parquet.read_schema(file)
    header = [
        each.name for each in schema if not _holds_bytes(each.type) and not pa.types.is_nested(each.type)
    ]
    plain = pyarrow.parquet.ParquetFile(file).read(header)
    table = table_of(
        file, header, [_cells(plain[name], name, schema) for name in header], np.arange(len(plain)), request
    )
    if reason := table.lacks([*request.named, *([] if request.labels == "ignored" else ["label"])], request):
        raise DataError(f"{file}: {reason}")
    if subset and "domain" not in table.roles:
        return table.adding("domain", "subset", [guarded(subset)] * len(plain))
    return table


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _cells(column: Any, name: str, schema: Any) -> pa.Array:
    """The hub keeps the names of numbered classes in the schema, and marks a missing label as -1."""
    values = column.to_pylist()
    with contextlib.suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][name]["names"]
        values = [names[value] if value in range(len(names)) else None for value in values]
    cells = ("" if value is None else clean(str(value)) for value in values)
    return texts([cell if is_placeholder(cell) else guarded(cell) for cell in cells])


def _unpack(tables: Sequence[Table], folder: pathlib.Path) -> list[list[str]]:
    names: list[list[str]] = []
    for table in tables:
        budget = Budget(table.file, folder)
        blanks = [""] * len(table.lines)
        cells = (strings(table.cells(role)) if role in table.roles else blanks for role in _LEVELS)
        names.append([])
        for (content, own), *levels, path in zip(_images(table.file), *cells, strict=True):
            budget.spend(len(content))
            number = sum(map(len, names))
            name = re.split(r"[/\\]", own or unguarded(path))[-1] or f"{number:08d}"
            names[-1].append(_write(folder, [*map(unguarded, levels), name], content, number))
    return names


def _images(file: str) -> Iterator[tuple[bytes, str]]:
    """Each row's image, and the name of its file."""
    opened = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    found = [field.name for field in opened.schema_arrow if _holds_bytes(field.type)]
    if len(found) != 1 and "image" not in found:
        raise DataError(
            f"{file} needs a column `image` with the files' bytes. It has "
            f"{listed(opened.schema_arrow.names, 10)}."
        )
    batches = opened.iter_batches(batch_size=32, columns=["image"] if "image" in found else found)
    cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
    for cell in progress(cells, total=opened.metadata.num_rows, desc=f"Unpacking {os.path.basename(file)}"):
        yield (cell["bytes"] or b"", cell.get("path") or "") if isinstance(cell, dict) else (cell or b"", "")


def _write(folder: pathlib.Path, levels: list[str], content: bytes, number: int) -> str:
    """Keeps the file's own name where it can, so that order and split lists match the original folders."""
    safe = (re.sub(r'^\.|[/\\:*?"<>|\x00-\x1f]', "_", level) for level in levels if level)
    name = "/".join(level[-200:] if level.isascii() else level[-60:] for level in safe)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    while (folder / name).exists():
        name += f" ({number})"
    (folder / name).write_bytes(content)
    return name


def _split_name(file: str) -> str:
    """`train` for `train-00000-of-00003.parquet`, and for `train/0000.parquet`."""
    stem = re.sub(r"(?i)(-\d+-of-\d+.*|^(part[-_.])?\d+)?\.parquet$", "", os.path.basename(file))
    return stem or os.path.basename(os.path.dirname(file))


def _subsets(files: Sequence[str]) -> dict[str, str]:
    """The hub keeps each subset in a folder, or else names its shards after it."""
    folders = [os.path.basename(os.path.dirname(file)) for file in files]
    shards = list(map(_split_name, files)) if all("-of-" in file for file in files) else []
    for names in (folders, shards):
        if len(set(names)) > 1 and not any(map(part_of, names)):
            return dict(zip(files, map(clean, names), strict=True))
    return {}
