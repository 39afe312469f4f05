"""The one table between the readers and everything else: a row for each image."""

import csv
import dataclasses
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgjax.data.benchmarks import Benchmark
from dgjax.data.names import guarded
from dgjax.data.problems import Problem
from dgjax.data.request import ROLES
from dgjax.runtime import storage
from dgjax.runtime.console import csv_safe

COLUMNS = (*ROLES, "fault")
# Arrow holds only valid text, so the stray bytes in a file's name become private-use characters there.
_TO_ARROW = {0xDC80 + byte: 0x10FE80 + byte for byte in range(128)}
_FROM_ARROW = {private: stray for stray, private in _TO_ARROW.items()}


def texts(values: Sequence[str]) -> pa.Array:
    try:
        return pa.array(values, pa.large_string())
    except UnicodeError:
        return texts([value.translate(_TO_ARROW).encode(errors="replace").decode() for value in values])


def strings(column: pa.Array) -> list[str]:
    return [value if value.isascii() else value.translate(_FROM_ARROW) for value in column.to_pylist()]


def mapped(column: pa.Array, function: Callable[[str], str]) -> pa.Array:
    """Calls `function` once for each distinct value."""
    values = pc.unique(column)
    return texts([function(value) for value in strings(values)]).take(pc.index_in(column, values))


def is_filled(column: pa.Array) -> np.ndarray:
    return pc.binary_length(column).to_numpy() > 0


def first_filled(column: pa.Array, otherwise: pa.Array | str) -> pa.Array:
    return pc.if_else(is_filled(column), column, otherwise)


def read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _stamp_file(path: str) -> str:
    status = os.stat(path)
    # Copying tools restore the modification time, but cannot restore the change time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class Store(NamedTuple):
    """Where the images are: by default, in ordinary files. Its functions may raise OSError."""

    root: str  # what their index is kept under. With "", none is kept
    alias: str = ""  # what people call `root`, such as the archive that it was unpacked from
    read: Callable[[str], bytes] = read_file
    stamp: Callable[[str], str] = _stamp_file  # changes whenever the content does, and is cheap to get

    def shown(self, path: str) -> str:
        is_renamed = self.alias and path.startswith(f"{self.root}/")
        return os.path.join(self.alias, path[len(self.root) + 1 :]) if is_renamed else path


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Every cell is text, and "" where nothing is known.

    A `split` is "train", "validation" or "test". A `group`, such as a patient, stays on one side of every
    split. A `fault` says why the row cannot be used.
    """

    table: pa.Table
    store: Store
    layout: tuple[str, ...]  # what was recognised, and then a line for each thing inferred
    problems: tuple[Problem, ...] = ()
    name: str = "images"
    holder: str = ""  # the name of the one domain of data that has no domain labels
    benchmark: Benchmark | None = None  # that it was asked for or recognised as
    tables: tuple[str, ...] = ()  # the files that gave the labels
    has_final_groups: bool = False  # as dgjax wrote them, so none are looked for
    keeps_order: bool = False  # as a program gave the images, and not by class and path

    @classmethod
    def of(cls, layout: str, store: Store, path: Any, **columns: Any) -> "Manifest":
        blanks = pa.table(dict.fromkeys(COLUMNS, pa.repeat(texts([""])[0], len(path))))
        return cls(blanks, store, (layout,)).replace(path=path, **columns)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, name: str) -> pa.Array:
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which always copies

    def replace(self, **changes: Any) -> "Manifest":
        """With other columns, as arrays, lists or one value for all rows, or with other fields."""
        table = changes.pop("table", self.table)
        for name in changes.keys() & COLUMNS:
            column = changes.pop(name)
            column = [column] * len(table) if isinstance(column, str) else column
            column = column if isinstance(column, pa.Array) else texts(column)
            table = table.set_column(COLUMNS.index(name), name, column)
        return dataclasses.replace(self, table=table, **changes)

    def where(self, mask: np.ndarray) -> "Manifest":
        return self if mask.all() else self.replace(table=self.table.filter(mask))

    def plus(self, *others: "Manifest") -> "Manifest":
        """With the rows and the notes of some others."""
        table = pa.concat_tables(each.table.select(COLUMNS) for each in (self, *others))
        inferred = [line for each in others for line in each.layout[1:]]
        problems = [problem for each in others for problem in each.problems]
        return self.replace(table=table.combine_chunks()).noting(*inferred, problems=problems)

    def noting(self, *inferred: str, problems: Iterable[Problem] = ()) -> "Manifest":
        layout = dict.fromkeys([*self.layout, *inferred])
        return self.replace(layout=tuple(layout), problems=tuple(dict.fromkeys([*self.problems, *problems])))

    def warning(self, path: str, reason: str) -> "Manifest":
        return self.noting(problems=[Problem(path, reason)])

    def rows(self, *names: str) -> Iterator[tuple[str, ...]]:
        return zip(*(strings(self[name]) for name in names), strict=True)

    def has(self, name: str) -> np.ndarray:
        return is_filled(self[name])

    def among(self, name: str, values: Any) -> np.ndarray:
        values = values if isinstance(values, pa.Array) else texts(list(values))
        return pc.is_in(self[name], values).to_numpy(zero_copy_only=False)

    def distinct(self, name: str) -> list[str]:
        """The values in a column, sorted, without the blank."""
        return sorted(filter(None, strings(pc.unique(self[name]))))

    def numbered(self, name: str) -> tuple[list[str], np.ndarray]:
        """The sorted values in a column, and each row's place among them."""
        values = sorted(strings(pc.unique(self[name])))
        return values, pc.index_in(self[name], texts(values)).to_numpy()

    def renaming(self, name: str, new: Mapping[str, str]) -> "Manifest":
        changes = {old: new[old] for old in new if new[old] != old}
        return (
            self.replace(**{name: mapped(self[name], lambda old: changes.get(old, old))}) if changes else self
        )

    def folders_and_names(self) -> tuple[pa.Array, pa.Array]:
        halves = pc.split_pattern(self["path"], "/", max_splits=1, reverse=True)
        return pc.list_element(halves, 0), pc.list_element(halves, 1)

    def looked_up(self, name: str, other: "Manifest") -> pa.Array:
        """What another manifest says of each of these files."""
        known = other.where(other.has(name))
        return known[name].take(pc.index_in(self["path"], known["path"])).fill_null("")

    def filled(self, other: "Manifest", *names: str) -> "Manifest":
        """With the blanks in some columns filled in from another manifest of the same files."""
        return self.replace(**{name: first_filled(self[name], self.looked_up(name, other)) for name in names})


def write_csv(file: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """Writes a table that a spreadsheet opens safely, and that dgjax reads back cell for cell."""

    def cell(name: str, value: Any) -> Any:
        if name == "path":
            return value if csv_safe(value) == value else f"./{value}"
        return guarded(value) if isinstance(value, str) else value

    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(header)
    writer.writerows(map(cell, header, row) for row in rows)
    text = out.getvalue().translate(_TO_ARROW)
    content = text.encode("utf-8" if text.isascii() else "utf-8-sig")  # without the mark, Excel guesses
    storage.write_bytes(file, content)
    return content
