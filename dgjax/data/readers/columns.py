"""A table's columns, and which of them plays which role."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from dgjax.data.manifest import mapped, strings, texts
from dgjax.data.names import loose_key
from dgjax.data.readers.walk import is_image
from dgjax.data.request import ROLES, Request, option
from dgjax.errors import DataError
from dgjax.runtime.words import listed

FIELD = re.compile(r"\{([^{}]+)\}")  # a column's name within a pattern
# For each role, the column names that fill it unless the user names one: best first, separated by spaces.
_USUAL = {
    "path": "path filepath imagepath imgpath relativepath filename imagefile file imagename image img "
    "imageid id",
    "label": "classname labelname label class category labels target y classid labelid",
    "domain": "domainname domain domainid environment env site",
    "split": "split subset partition",
}
_GROUPS = ("patient", "subject", "participant", "case", "lesion", "slide", "video", "clip")  # coarsest first
_GROUP_FORMS = "{}id id{} {}ids {}uid {}no {}nr {}num {}number {}code {}name {} {}s"
_USUAL["group"] = " ".join(_GROUP_FORMS.replace("{}", noun) for noun in _GROUPS) + " seqid sequenceid"
# What else tables commonly say of images.
NOT_A_LABEL = re.compile(
    r"^(?!.*(class|label|categ)).*(?<![a-z])(unnamed|width|height|(file)?size|byte|date|time(stamp)?|age|sex"
    r"|gender|author|photographer|licen[cs]e|url|hash|checksum|md5|sha\d+|note|comment|remark|caption)s?(?![a-z])"
    r"|^(index|files?|paths?|images?|[0-9a-f]{32,})$",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Table:
    file: str
    columns: dict[str, pa.Array]  # text, as it was typed
    lines: np.ndarray  # where each row is in the file
    roles: dict[str, str]  # the column that fills each role, or a pattern of columns
    notes: tuple[str, ...] = ()
    has_header: bool = True
    is_guessed: bool = False  # its label is only the second of two columns
    joined: tuple[str, ...] = ()  # the files whose columns were added to its own

    @property
    def is_manifest(self) -> bool:
        return _is_manifest(self.columns) and "label" in self.roles

    @property
    def unused(self) -> list[str]:
        used = {name for column in self.roles.values() for name in [column, *FIELD.findall(column)]}
        return [name for name in self.columns if name not in used]

    def cells(self, role: str) -> pa.Array:
        """A pattern gives a blank where any of its columns is blank."""
        pattern = self.roles[role]
        if pattern in self.columns:
            return self.columns[pattern]
        form = FIELD.sub("%s", pattern.replace("%", "%%"))
        fields = [map(str.strip, strings(self.columns[name])) for name in FIELD.findall(pattern)]
        return texts([form % row if all(row) else "" for row in zip(*fields, strict=True)])

    def adding(self, role: str, name: str, cells: Sequence[str]) -> "Table":
        return dataclasses.replace(
            self, columns=self.columns | {name: texts(cells)}, roles=self.roles | {role: name}
        )

    def lacks(self, roles: Iterable[str], request: Request) -> str:
        """Why some needed roles have no column, or ""."""
        missing = [role for role in roles if role not in self.roles]
        if not missing:
            return ""
        if not self.has_header:
            return "it has no header. Start the file with a row such as `path,label,domain`."
        has = f"Its columns are {listed(self.columns, 40)}."
        named = [request.named[role] for role in missing if role in request.named]
        asked = [name for pattern in named for name in FIELD.findall(pattern) or [pattern]]
        if absent := [repr(name) for name in asked if not _find(self.columns, name)]:
            return f"it has no column {listed(absent)}. {has}"
        remedies = " and ".join(option(f"{role}_column") for role in missing)
        return f"cannot tell which column is the {' or the '.join(missing)}. {has} Set {remedies}."


def table_of(
    file: str, header: Sequence[str], cells: Sequence[pa.Array], lines: np.ndarray, request: Request
) -> Table:
    columns = {name: column for name, column in zip(header, cells, strict=True) if name}
    table = Table(file, columns, lines, roles_of(list(columns), request))
    for role, name in table.roles.items():
        alike = [other for other in header if other == name or loose_key(other) == loose_key(name) != ""]
        if header.count(name) > 1 or (len(alike) > 1 and request.column(role) != name):
            raise DataError(f"{file} has two columns called {name!r}. Remove or rename one.")
    if "label" in table.roles or request.label_column:
        return table
    if "path" in table.roles and (classes := _one_hot_columns(table, request)):
        return _from_one_hot(table, classes, request)
    return _with_second_column(table) if len(columns) == 2 and not request.named else table


def _find(header: Iterable[str], name: str) -> str:
    """The column that a typed name means, or the pattern with its columns spelled out, or ""."""
    if name in header:
        return name
    if fields := FIELD.findall(name):
        is_whole = all(_find(header, field) for field in fields)
        return FIELD.sub(lambda field: f"{{{_find(header, field[1])}}}", name) if is_whole else ""
    return next((column for column in header if loose_key(column) == loose_key(name) != ""), "")


def usual_columns(header: Sequence[str], role: str) -> list[str]:
    """The columns whose names suit a role, best first."""
    by_key = {loose_key(name): name for name in reversed(header)}
    own = ["group"] if role == "group" and _is_manifest(header) else []
    return [by_key[key] for key in [*own, *_USUAL[role].split()] if key in by_key]


def _is_manifest(header: Iterable[str]) -> bool:
    """Elsewhere, a column called `group` is as often a treatment or a subpopulation."""
    keys = set(map(loose_key, header)) - {""}
    return keys >= set(ROLES) or {"path", "group"} <= keys <= set(ROLES)


def roles_of(header: Sequence[str], request: Request) -> dict[str, str]:
    roles = {role: _find(header, name) for role, name in request.named.items()}
    taken = [column for role, column in roles.items() if role != "group"]
    for role in (role for role in ROLES if not request.column(role)):
        roles[role] = next((name for name in usual_columns(header, role) if name not in taken), "")
    if request.labels == "ignored" and not request.domain_column:  # for `monitor`
        roles["domain"] = _find(header, "batch") or roles["domain"]
    return {role: roles[role] for role in ROLES if roles.get(role)}


def _with_second_column(table: Table) -> Table:
    first, second = table.columns
    has_images = any(is_image(cell.strip()) for cell in strings(table.columns[first][:50]))
    if not has_images or second in table.roles.values() or NOT_A_LABEL.search(second):
        return table
    return dataclasses.replace(table, roles={"path": first, "label": second}, is_guessed=True)


def _one_hot_columns(table: Table, request: Request) -> list[str]:
    """The classes, if the columns with no role hold 0 and 1, and most rows have a single 1."""
    free = table.unused
    if "group" in table.roles and not request.group_column:  # `lesion` may be a class
        free.append(table.roles["group"])
    bits = {name: list(map(_bit, strings(table.columns[name][:50]))) for name in free}
    classes = [name for name in free if 4 * bits[name].count("?") < len(bits[name])]
    explained = all(name in classes or NOT_A_LABEL.search(name) for name in table.unused)
    single = [row.count("1") == 1 for row in zip(*(bits[name] for name in classes), strict=True)]
    return classes if len(classes) > 1 and explained and 2 * sum(single) > len(single) else []


def _bit(cell: str) -> str:
    """0 or 1, however it is written, or "?"."""
    return {"": "0", "0": "0", "false": "0", "1": "1", "true": "1"}.get(
        re.sub(r"[.,]0+$", "", cell.strip().lower()), "?"
    )


def _from_one_hot(table: Table, classes: list[str], request: Request) -> Table:
    """With one column of labels in place of those of the `classes`."""
    marked: list[list[str]] = [[] for _ in table.lines]
    for name in classes:
        bits = mapped(table.columns[name], _bit)
        if (odd := bits.index("?").as_py()) >= 0:
            raise DataError(
                f"{table.file}, line {table.lines[odd]}: {name} is {table.columns[name][odd].as_py()!r}, but "
                "a class's column holds 0 or 1. Correct it."
            )
        for row in np.flatnonzero(bits.cast(pa.int8())):
            marked[row].append(name)
    columns = {name: column for name, column in table.columns.items() if name not in classes}
    columns["label"] = texts(list(map(label_cell, marked)))
    note = f"One column for each class: {listed(classes, 10)}"
    return dataclasses.replace(table, columns=columns, roles=roles_of(list(columns), request), notes=(note,))


def label_cell(labels: Sequence[str]) -> str:
    """One label as it is, and several as a list."""
    return json.dumps(labels, ensure_ascii=False) if len(labels) > 1 else "".join(labels)
