"""Reads Hugging Face parquet files, by writing their images out once as ordinary files."""

import dataclasses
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


def read_parquet(files: Sequence[str], request: Request) -> Manifest:
    try:
        tables = [
            _table(file, domain, request) for file, domain in zip(files, _domains_by_name(files), strict=True)
        ]
        folder, unpacked = cached(
            files, lambda folder: _unpack(tables, folder), variant=[table.roles for table in tables]
        )
    except pa.ArrowException as error:
        raise DataError(
            f"Cannot read {listed(files)} as parquet: {error} If it was downloaded, fetch it again."
        ) from error
    manifest = Manifest.of(count(len(files), "parquet file"), Store(folder, os.path.commonpath(files)), [])
    for table, names in zip(tables, unpacked, strict=True):
        columns = table.columns | {"image": texts([f"{folder}/{name}" for name in names])}
        rows = rows_of(
            dataclasses.replace(table, columns=columns, roles=table.roles | {"path": "image"}), request
        )
        rows = rows.replace(split=first_filled(rows["split"], part_of(_split_name(table.file))))
        manifest = manifest.plus(with_faults(rows, table, request, "domain" in table.roles))
    return manifest.renaming("split", {"full": "train"})


def _table(file: str, domain: str, request: Request) -> Table:
    """All but the images. Its lines are its rows."""
    opened = pyarrow.parquet.ParquetFile(file)
    schema = opened.schema_arrow
    header = [
        field.name for field in schema if not _holds_bytes(field.type) and not pa.types.is_nested(field.type)
    ]
    cells = [
        _texts(column, schema, name) for name, column in zip(header, opened.read(header).columns, strict=True)
    ]
    lines = np.arange(opened.metadata.num_rows)
    table = table_of(file, header, cells, lines, request)
    if domain and "domain" not in table.roles:
        columns = table.columns | {"subset": texts([guarded(domain)] * len(lines))}
        table = dataclasses.replace(table, columns=columns, roles=table.roles | {"domain": "subset"})
    if reason := table.lacks([*request.named, *([] if request.labels == "ignored" else ["label"])], request):
        raise DataError(f"{file}: {reason}")
    return table


def _holds_bytes(kind: Any) -> bool:
    inner = (
        kind.field("bytes").type if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
    )
    return bool(pa.types.is_binary(inner) or pa.types.is_large_binary(inner))


def _texts(column: Any, schema: Any, name: str) -> pa.Array:
    """The hub keeps the names of numbered classes in the schema, and marks a missing label as -1."""
    try:
        names = dict(
            enumerate(json.loads(schema.metadata[b"huggingface"])["info"]["features"][name]["names"])
        )
    except (KeyError, TypeError, ValueError):
        names = {}
    values = [names.get(value) if names and isinstance(value, int) else value for value in column.to_pylist()]
    return texts(["" if value is None else _literal(clean(str(value))) for value in values])


def _literal(text: str) -> str:
    return text if is_placeholder(text) else guarded(text)


def _unpack(tables: Sequence[Table], folder: pathlib.Path) -> list[list[str]]:
    names: list[list[str]] = []
    for table in tables:
        budget = Budget(table.file, folder)
        blanks = [""] * len(table.lines)
        cells = [
            strings(table.cells(role)) if role in table.roles else blanks
            for role in ("domain", "label", "path")
        ]
        names.append([])
        for (content, own), *levels, path in zip(_images(table.file), *cells, strict=True):
            budget.spend(len(content))
            number = sum(map(len, names))
            name = re.split(r"[/\\]", own or path)[-1] or f"{number:08d}"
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
    safe = [
        re.sub(r'^\.|[/\\:*?"<>|\x00-\x1f]', "_", level)[-60 if not level.isascii() else -200 :]
        for level in levels
        if level
    ]
    name = "/".join(safe)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    while (folder / name).exists():
        name += f" ({number})"
    (folder / name).write_bytes(content)
    return name


def _split_name(file: str) -> str:
    """`train` for `train-00000-of-00003.parquet`, and for `train/0000.parquet`."""
    stem = re.sub(
        r"(-\d+-of-\d+.*|^(part[-_.])?\d+)?\.parquet$", "", os.path.basename(file), flags=re.IGNORECASE
    )
    return stem or os.path.basename(os.path.dirname(file))


def _domains_by_name(files: Sequence[str]) -> list[str]:
    """For files with no domain column: the hub keeps each subset in a folder, and names files by split."""
    folders = [os.path.basename(os.path.dirname(file)) for file in files]
    for names in (folders, [_split_name(file) for file in files]):
        if (
            len(set(names)) > 1
            and not any(map(part_of, names))
            and all("-of-" in f or names is folders for f in files)
        ):
            return list(map(clean, names))
    return [""] * len(files)
