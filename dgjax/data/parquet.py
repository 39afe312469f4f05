"""Reads Hugging Face parquet files, by writing their images out once as ordinary files."""

import json
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dgjax.console import progress
from dgjax.data.listing import Files, Listing, Problem, Row, count, some
from dgjax.data.names import clean, part_of
from dgjax.data.tables import columns
from dgjax.data.unpack import Budget, cached
from dgjax.errors import DataError

_MANIFEST = ".rows.json"


def read_parquet(files: Sequence[str]) -> Listing:
    folder = cached(files, lambda folder: _unpack(files, folder))
    manifest = json.loads(pathlib.Path(folder, _MANIFEST).read_bytes())
    rows = [Row(*row) for row in manifest["rows"]]
    if not rows:
        raise DataError(f"{some(files)} holds no row with both an image and a label.")
    store = Files(folder, shown=os.path.commonpath(files))
    problems = [Problem(*problem) for problem in manifest["problems"]]
    return Listing(count(len(files), "parquet file"), store, rows, problems)


def _unpack(files: Sequence[str], folder: pathlib.Path) -> None:
    rows: list[Any] = []
    problems = []
    for file, file_domain in zip(files, _domains_by_name(files), strict=True):
        budget, file_part = Budget(file, folder), _part_by_name(file)
        for number, example in enumerate(_examples(file)):
            domain = example.get("domain", file_domain)
            missing = [role for role in ("image", "label", "domain") if role in example and not example[role]]
            if missing:
                problems.append(
                    Problem(f"{file}, row {number}", f"it has no {missing[0]}", "unusable", domain)
                )
                continue
            budget.spend(len(example["image"]))
            name = _write(
                folder,
                [domain, example["label"], example["path"] or f"{len(rows):08d}"],
                example["image"],
                len(rows),
            )
            rows.append(Row(domain, example["label"], name, part_of(example.get("part", "")) or file_part))
    (folder / _MANIFEST).write_text(json.dumps({"rows": rows, "problems": problems}))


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


def _part_by_name(file: str) -> str:
    return part_of(_split_name(file)).replace("full", "train")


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


def _examples(file: str) -> Iterator[dict[str, Any]]:
    """Each row's image bytes, file name, and label, domain and part as text, for the columns that exist."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        roles = _roles(table.schema_arrow, file)
        names = {role: _class_names(table.schema_arrow, column) for role, column in roles.items()}
        batches = table.iter_batches(batch_size=32, columns=sorted(set(roles.values())))
        rows = (row for batch in batches for row in batch.to_pylist())
        for row in progress(rows, total=table.metadata.num_rows, desc=f"Unpacking {os.path.basename(file)}"):
            image = (
                row[roles["image"]]
                if isinstance(row[roles["image"]], dict)
                else {"bytes": row[roles["image"]]}
            )
            texts = {
                role: _text(row[column], names[role]) for role, column in roles.items() if role != "image"
            }
            path = re.split(r"[/\\]", image.get("path") or texts.get("path", ""))[-1]
            yield texts | {"image": image["bytes"], "path": path}
    except pyarrow.ArrowException as error:
        raise DataError(
            f"Cannot read {file} as parquet: {error} If it was downloaded, fetch it again."
        ) from error


def _roles(schema: Any, file: str) -> dict[str, str]:
    import pyarrow.types as types

    def holds_bytes(kind: Any) -> bool:
        inner = (
            kind.field("bytes").type if types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
        )
        return bool(types.is_binary(inner) or types.is_large_binary(inner))

    images = [field.name for field in schema if holds_bytes(field.type)]
    plain = [field.name for field in schema if field.name not in images and not types.is_nested(field.type)]
    roles = {role: plain[position] for role, position in columns(plain).items()}
    if "label" not in roles or (len(images) != 1 and "image" not in images):
        raise DataError(
            f"{file} needs a column `image` with the files' bytes, and a column `label` with one class a "
            f"row. It has {some(schema.names, 10)}."
        )
    return roles | {"image": "image" if "image" in images else images[0]}


def _class_names(schema: Any, column: str) -> list[str] | None:
    try:
        return list(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"])
    except (KeyError, TypeError, ValueError):
        return None


def _text(value: Any, names: list[str] | None) -> str:
    """The hub marks a missing label as -1."""
    if names and isinstance(value, int):
        return clean(str(names[value])) if 0 <= value < len(names) else ""
    return "" if value is None else clean(str(value))
