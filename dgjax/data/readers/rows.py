"""From a table's cells to the rows of a manifest, whose paths are still as the table writes them."""

import ast
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgjax.data.manifest import Manifest, Store, first_filled, is_filled, mapped, strings
from dgjax.data.names import is_placeholder, loose_key, part_of, plain_value, unguarded
from dgjax.data.problems import Problem, merges
from dgjax.data.readers.columns import Table, usual_columns
from dgjax.data.request import SKIP, Request, option
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed

_WILDS_PARTS = {"idval": "validation", "oodval": "validation", "idtest": "test", "oodtest": "test"}


def rows_of(table: Table, request: Request) -> Manifest:
    """The rows that are wanted, with each one's `line`."""
    rows = Manifest.of(table.file, Store(""), table.cells("path"))
    rows = rows.replace(table=rows.table.append_column("line", pa.array(table.lines)))
    rows = rows.noting(*table.notes, *_columns_used(table))
    if "label" in table.roles and request.labels != "ignored":
        rows = _with_labels(rows, _cells(table, "label"))
    if "domain" in table.roles:
        rows = rows.replace(domain=mapped(_cells(table, "domain"), lambda cell: unguarded(plain_value(cell))))
    if "group" in table.roles:
        rows = rows.replace(group=_groups(table, request))
    if "split" in table.roles:
        rows = _with_split(
            rows.replace(split=mapped(_cells(table, "split"), plain_value)), table.file, request
        )
    for role in table.roles.keys() & {"label", "domain"}:
        rows = rows.noting(
            problems=merges(table.file, role, strings(pc.unique(table.cells(role))), plain_value)
        )
    if table.is_guessed:
        reason = f"the column {table.roles['label']!r} is taken as the label. To confirm or change that, set "
        rows = rows.warning(table.file, reason + option("label_column"))
    has_path = is_filled(pc.utf8_trim_whitespace(rows["path"]))
    pathless = [Problem(table.file, f"left out: line {line} has no path") for line in table.lines[~has_path]]
    return rows.where(has_path & ~rows.among("split", [SKIP])).noting(problems=pathless)


def _cells(table: Table, role: str) -> pa.Array:
    cells = pc.utf8_trim_whitespace(table.cells(role))
    if (broken := pc.match_substring_regex(cells, r"[\r\n]").index(True).as_py()) >= 0:
        raise DataError(
            f"{table.file}, line {table.lines[broken]}: the {role} holds a line break "
            f"({cells[broken].as_py()[:60]!r}). Remove it, or close the quotation mark if one is left open."
        )
    return cells


def _columns_used(table: Table) -> list[str]:
    if not table.has_header:
        return []
    lines = ["Columns: " + ", ".join(f"{role} from {name!r}" for role, name in table.roles.items())]
    if unused := [name for name in table.unused if name not in ("number", "suggestion")]:  # as `pick` writes
        hint = "" if "domain" in table.roles else f". If one holds the domain, set {option('domain_column')}"
        lines.append(f"Columns not used: {listed(map(repr, unused), 40)}{hint}")
    return lines


def _with_labels(rows: Manifest, cells: pa.Array) -> Manifest:
    labels = {cell: labels_in(cell) for cell in strings(pc.unique(cells))}
    single = {names[0] for names in labels.values() if len(names) == 1}
    for cell in labels:  # `cat|dog` is two labels if `cat` and `dog` are labels too
        pieces = re.split(r"\s*[,;|]\s*", cell)
        labels[cell] = pieces if len(pieces) > 1 and single.issuperset(pieces) else labels[cell]
    faults = {cell: f"several labels: {listed(names)}" for cell, names in labels.items() if len(names) > 1}
    return rows.replace(
        label=mapped(cells, lambda cell: "" if cell in faults else "".join(labels[cell])),
        fault=mapped(cells, lambda cell: faults.get(cell, "")),
    )


def labels_in(cell: str) -> list[str]:
    """Labelling tools write a list, as `["cat"]` or `{"choices": ["cat"]}`. R writes NA for none."""
    if not cell.startswith(("[", "{")):
        return [plain_value(cell)] if plain_value(cell) not in ("", "NA") else []
    try:
        labels = ast.literal_eval(re.sub(r"\b(true|false|null)\b", "None", cell))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return [cell]
    if isinstance(labels, dict) and len(labels) == 1:
        (labels,) = labels.values()
    if not isinstance(labels, list | set) or not all(isinstance(each, str | int | float) for each in labels):
        return []
    return sorted({plain_value(str(label)) for label in labels})


def _groups(table: Table, request: Request) -> pa.Array:
    """Where the patient is blank, a finer column stands in, such as the lesion."""

    def name(cell: str, prefix: str = "") -> str:
        value = "" if is_placeholder(cell.strip()) else unguarded(plain_value(cell))
        return value and prefix + value

    groups = mapped(_cells(table, "group"), name)
    for finer in [] if request.group_column else usual_columns(table.unused, "group"):
        groups = first_filled(groups, mapped(table.columns[finer], lambda cell: name(cell, f"{finer} ")))  # noqa: B023
    return groups


def _with_split(rows: Manifest, file: str, request: Request) -> Manifest:
    values, places = rows.numbered("split")
    sizes = {
        value: count(size, "row") for value, size in zip(values, np.bincount(places), strict=True) if value
    }
    parts = {value: part_of(value) or _WILDS_PARTS.get(loose_key(value), "") for value in sizes}
    if len({loose_key(value) == "idtest" for value, part in parts.items() if part == "test"}) == 2:
        # Images of the training domains would flatter the score of the unseen ones.
        parts |= {value: SKIP for value in parts if loose_key(value) == "idtest"}
    parts |= request.splits
    if known := [f"{value!r} ({size}) is {parts[value]}" for value, size in sizes.items() if parts[value]]:
        rows = rows.noting(f"Split: {listed(known, 10)}")
    if unknown := [f"{value!r} ({size})" for value, size in sizes.items() if not parts[value]]:
        reason = (
            f"the split values {listed(unknown, 10)} are not taken as train, val or test. To use that split, "
            f"say what they mean, as in {option('split_names', '0=train,1=val,2=test,3=skip')}"
        )
        rows = rows.warning(file, reason)
    return rows.renaming("split", parts)


def with_faults(rows: Manifest, table: Table, request: Request, has_domains: bool) -> Manifest:
    """Marks the rows that lack what is needed, and says where each faulty row is."""
    needed = [] if request.keeps_unlabelled or table.is_manifest else ["label"]
    needed += ["domain"] if has_domains and request.labels != "site" else []
    needed += ["group"] if "group" in request.named and "group" in table.roles else []
    faults = strings(rows["fault"])
    is_left_out = ~rows.has("label") & table.is_manifest
    for role in needed:
        for i in np.flatnonzero(~rows.has(role) & ~is_left_out):
            faults[i] = faults[i] or f"no {role}"
    lines = rows["line"].to_pylist()
    faults = [
        fault and f"{fault} ({table.file}, line {line})" for fault, line in zip(faults, lines, strict=True)
    ]
    return rows.replace(fault=faults)
