"""Reads Hugging Face parquet files, by writing their images out once as ordinary files."""

import collections
import json
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dgjax.data.listing import Files, Listing, Notes, Problem, Row, merges
from dgjax.data.names import clean, part_of
from dgjax.data.readers.columns import ROLES, SKIP, TableOptions, note_roles, parts_of, require_roles
from dgjax.data.readers.unpack import Budget, cached
from dgjax.errors import DataError
from dgjax.runtime.console import progress
from dgjax.runtime.words import count, listed

_MANIFEST = ".rows.json"


def read_parquet(files: Sequence[str], options: TableOptions) -> Listing:
    chosen = {role: options.column(role) for role in ROLES if options.column(role)}
    folder = cached(files, lambda folder: _unpack(files, folder, options), variant=chosen)
    manifest = json.loads(pathlib.Path(folder, _MANIFEST).read_bytes())
    notes, where = Notes(), os.path.commonpath(files)
    notes.inferred += manifest["inferred"]
    notes.problems += [Problem(*problem) for problem in manifest["problems"]]
    parts = parts_of(collections.Counter(split for _, split in manifest["rows"]), options, where, notes)
    rows = [
        Row(*row)._replace(part=(parts[split] or row[3]).replace("full", "train"))
        for row, split in manifest["rows"]
        if parts[split] != SKIP
    ]
    if not rows:
        raise DataError(f"{listed(files)} holds no row with both an image and a label.")
    return notes.add_to(Listing(count(len(files), "parquet file"), Files(folder, shown=where), rows))


def _unpack(files: Sequence[str], folder: pathlib.Path, options: TableOptions) -> None:
    rows: list[tuple[Row, str]] = []  # with the value of the split column
    notes = Notes()
    needed = ["image", "label", "domain", *(["group"] if options.group_column else [])]
    for file, file_domain in zip(files, _domains_by_name(files), strict=True):
        budget, file_part = Budget(file, folder), _part_by_name(file)
        for number, example in enumerate(_examples(file, options, notes)):
            domain = example.get("domain", file_domain)
            if file_domain and "domain" not in example:
                notes.say("Domains are taken from the names of the files or of their folders")
            if missing := [role for role in needed if role in example and not example[role]]:
                notes.problems.append(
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
            row = Row(domain, example["label"], name, file_part, example.get("group", ""))
            rows.append((row, example.get("split", "")))
    for role, noun in (("domain", "domain"), ("label", "class")):
        notes.problems += merges(os.path.commonpath(files), noun, notes.typed[role])
    manifest = {"rows": rows, "problems": notes.problems, "inferred": notes.inferred}
    (folder / _MANIFEST).write_text(json.dumps(manifest))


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


def _examples(file: str, options: TableOptions, notes: Notes) -> Iterator[dict[str, Any]]:
    """Each row's image bytes, file name, and the text of each other role that has a column."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        roles = _roles(table.schema_arrow, file, options, notes)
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
            for role in texts.keys() & {"label", "domain"}:
                if texts[role] and isinstance(typed := row[roles[role]], str):
                    notes.typed[role][typed] = texts[role]
            path = re.split(r"[/\\]", image.get("path") or texts.get("path", ""))[-1]
            yield texts | {"image": image["bytes"], "path": path}
    except pyarrow.ArrowException as error:
        raise DataError(
            f"Cannot read {file} as parquet: {error} If it was downloaded, fetch it again."
        ) from error


def _roles(schema: Any, file: str, options: TableOptions, notes: Notes) -> dict[str, str]:
    import pyarrow.types as types

    def holds_bytes(kind: Any) -> bool:
        inner = (
            kind.field("bytes").type if types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
        )
        return bool(types.is_binary(inner) or types.is_large_binary(inner))

    images = [field.name for field in schema if holds_bytes(field.type)]
    plain = [field.name for field in schema if field.name not in images and not types.is_nested(field.type)]
    if len(images) != 1 and "image" not in images:
        raise DataError(
            f"{file} needs a column `image` with the files' bytes, and a column `label` with one class a "
            f"row. It has {listed(schema.names, 10)}."
        )
    image = "image" if "image" in images else images[0]
    header = [*plain, *(name for name in schema.names if name not in plain)]
    roles = require_roles(file, plain, options, ["label"])
    roles = {"image": header.index(image)} | roles
    note_roles(header, roles, options, notes)
    return {role: header[position] for role, position in roles.items()}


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
