"""Which column of a table plays which role, and what the values of its split column mean."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from dgjax.data.listing import Notes
from dgjax.data.names import loose_key, part_of
from dgjax.errors import ConfigError, DataError
from dgjax.runtime.words import count, listed

ROLES = ("path", "label", "domain", "split", "group")
NONE = "none"  # as a column's name: no column plays this role
SKIP = "skip"  # as a split's name: leave its rows out
FIELD = re.compile(r"\{([^{}]+)\}")  # a column's name within a pattern of paths
# For each role, the column names that fill it unless the user names one: best first, separated by spaces.
_USUAL = {
    "path": "path filepath imagepath imgpath relativepath filename imagefile file imagename image img "
    "imageid id",
    "label": "classname labelname label class category labels target y classid labelid",
    "domain": "domainname domain domainid environment env site",
    "split": "split subset partition",
}
_GROUPS = ("patient", "subject", "case", "lesion", "slide")  # each may hold several of those after it
_GROUP_FORMS = "{}id id{} {}ids {}uid {}no {}nr {}num {}number {}code {}name {} {}s"
_USUAL["group"] = " ".join(_GROUP_FORMS.replace("{}", noun) for noun in _GROUPS) + " seqid"
# What else tables commonly say of images.
NOT_A_LABEL = re.compile(
    r"^(?!.*(class|label|categ)).*(?<![a-z])(unnamed|width|height|(file)?size|byte|date|time(stamp)?|age|sex"
    r"|gender|author|photographer|licen[cs]e|url|hash|checksum|md5|sha\d+|note|comment|remark|caption)s?(?![a-z])"
    r"|^(index|files?|paths?|images?|[0-9a-f]{32,})$",
    re.IGNORECASE,
)
_WILDS_PARTS = {"idval": "validation", "oodval": "validation", "idtest": "test", "oodtest": "test"}


class ColumnsError(DataError):
    """A table lacks a column that is needed."""

    def __init__(self, file: str, reason: str, header: Sequence[str] = ()) -> None:
        super().__init__(f"{file}: {reason}")
        self.reason = reason
        self.header = header


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """What the user said about tables. `load_data` describes each."""

    path_column: str = ""
    label_column: str = ""
    domain_column: str = ""
    split_column: str = ""
    group_column: str = ""
    split_names: str = ""
    encoding: str = ""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                raise ConfigError(f"data.{name} must be text, not {value!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise ConfigError(f"Unknown encoding {self.encoding!r}. Give one such as cp1252.") from error
        _split_names(self.split_names)

    def column(self, role: str) -> str:
        return str(getattr(self, f"{role}_column"))

    @property
    def named(self) -> dict[str, str]:
        """The column of each role that was given one."""
        return {role: self.column(role) for role in ROLES if self.column(role) not in ("", NONE)}

    @property
    def given(self) -> list[str]:
        """The options that would do nothing without a table."""
        return [name for name, value in vars(self).items() if value not in ("", NONE)]

    @property
    def choose_rows(self) -> bool:
        """Whether they ask for a table's own rows, and not just for its groups."""
        return bool(self.named.keys() - {"group"} or self.split_names)

    @property
    def fields(self) -> list[str]:
        """The columns that paths are built from, if `path_column` is a pattern."""
        return FIELD.findall(self.path_column)


def option(name: str, value: str = "NAME") -> str:
    """An option as the verbs spell it, for a message."""
    return f"--{name.replace('_', '-')}={value} (in training, --config.data.{name}={value})"


def position(header: Sequence[str], name: str) -> int | None:
    if name in header:
        return header.index(name)
    return next((i for i, cell in enumerate(header) if loose_key(cell) == loose_key(name) != ""), None)


def roles_of(header: Sequence[str], options: TableOptions) -> dict[str, int]:
    """The position of the column that fills each role, for the roles that some column does."""
    named = {role: position(header, name) for role, name in options.named.items()}
    if options.fields:
        fields = [position(header, name) for name in options.fields]
        named["path"] = None if None in fields else fields[0]
    taken = [at for role, at in named.items() if role != "group" and not (role == "path" and options.fields)]
    keys = ["" if i in taken else loose_key(cell) for i, cell in enumerate(header)]
    usual = {
        role: next((keys.index(name) for name in names.split() if name in keys), None)
        for role, names in _USUAL.items()
        if not options.column(role)
    }
    found = usual | named
    return {role: at for role in ROLES if (at := found.get(role)) is not None}


def one_hot(header: Sequence[str], rows: Sequence[Sequence[str]], options: TableOptions) -> list[int]:
    """Where the classes are, if the columns with no role hold 0 and 1, and most rows have a single 1."""
    roles = roles_of(header, options)
    if "path" not in roles or "label" in roles or options.label_column:
        return []
    bits = [list(map(bit, row)) for row in rows if len(row) == len(header)]
    free = [at for at, name in enumerate(header) if name and at not in roles.values()]
    group = (
        [roles["group"]] if "group" in roles and not options.group_column else []
    )  # `lesion` may be a class
    classes = [at for at in free + group if 4 * sum(row[at] is None for row in bits) < len(bits)]
    explained = all(at in classes or NOT_A_LABEL.search(header[at]) for at in free)
    single = sum([row[at] for at in classes].count(1) == 1 for row in bits)
    return classes if len(classes) > 1 and explained and 2 * single > len(bits) else []


def bit(cell: str) -> int | None:
    """0 or 1, however it is written, or None."""
    try:
        number = float({"": "0", "false": "0", "true": "1"}.get(cell.lower(), cell).replace(",", "."))
    except ValueError:
        return None
    return int(number) if number in (0, 1) else None


def finer_groups(header: Sequence[str], roles: Mapping[str, int], options: TableOptions) -> list[int]:
    """The columns that stand in where the group's own is blank: a lesion, say, whose patient is unknown."""
    keys = ["" if i in roles.values() else loose_key(cell) for i, cell in enumerate(header)]
    names = [] if options.group_column else _USUAL["group"].split()
    return [keys.index(name) for name in names if name in keys]


def require_roles(
    file: str, header: Sequence[str], options: TableOptions, needed: Sequence[str]
) -> dict[str, int]:
    """The roles, which must include those that are `needed` and those that were given a column."""
    roles, has = roles_of(header, options), f"Its columns are {listed(filter(None, header), 40)}."
    asked = [*options.fields, *(name for name in options.named.values() if not FIELD.search(name))]
    if absent := [name for name in asked if position(header, name) is None]:
        raise ColumnsError(file, f"it has no column {listed(map(repr, absent))}. {has}", header)
    if missing := [
        role for role in (*needed, *(["split"] if options.split_names else [])) if role not in roles
    ]:
        remedies = " and ".join(option(f"{role}_column") for role in missing)
        reason = f"cannot tell which column is the {' or the '.join(missing)}. {has} Set {remedies}."
        raise ColumnsError(file, reason, header)
    return roles


def note_roles(header: Sequence[str], roles: Mapping[str, int], options: TableOptions, notes: Notes) -> None:
    names = {role: header[at] for role, at in roles.items()}
    if options.fields:
        names["path"] = options.path_column
    notes.columns = names
    notes.say("Columns: " + ", ".join(f"{role} from {name!r}" for role, name in names.items()))
    used = {*roles.values(), *(position(header, name) for name in options.fields)}
    if unused := [repr(name) for i, name in enumerate(header) if name and i not in used]:
        hint = "" if "domain" in roles else f". If one holds the domain, set {option('domain_column')}"
        notes.say(f"Columns not used: {listed(unused, 40)}{hint}")


def parts_of(values: Mapping[str, int], options: TableOptions, where: str, notes: Notes) -> dict[str, str]:
    """The part that each value of a split column stands for, or "". `values` counts their rows."""
    given = _split_names(options.split_names)
    parts = {value: part_of(value) or _WILDS_PARTS.get(loose_key(value), "") for value in values if value}
    if len({loose_key(value) == "idtest" for value, part in parts.items() if part == "test"}) == 2:
        # Images of the training domains would flatter the score of the unseen ones.
        parts |= {value: SKIP for value in parts if loose_key(value) == "idtest"}
    parts |= {value: given[value] for value in parts if value in given}
    rows = {value: f"{value!r} ({count(values[value], 'row')})" for value in sorted(parts)}
    if known := [
        f"{text} is {parts[value]}" for value, text in rows.items() if parts[value] not in ("", SKIP)
    ]:
        notes.say(f"Split: {listed(known, 10)}")
    if skipped := [text for value, text in rows.items() if parts[value] == SKIP]:
        notes.say(f"Left out, unless split_names gives them a part: {listed(skipped, 10)}")
    if unknown := [value for value in rows if not parts[value]]:
        codes = unknown[0].isdecimal()
        example = "0=train,1=val,2=test" if codes else f"{unknown[0]}={SKIP}"
        notes.warn(
            where,
            f"the split values {listed(map(rows.__getitem__, unknown), 10)} are not taken as train, val or "
            f"test. To use that split, say what they mean, as in {option('split_names', example)}",
        )
    return parts | {"": ""}


def _split_names(text: str) -> dict[str, str]:
    names = {}
    for pair in filter(str.strip, text.split(",")):
        value, _, name = (word.strip() for word in pair.rpartition("="))
        names[value] = SKIP if name == SKIP else part_of(name)
        if not value or not names[value]:
            raise ConfigError(
                f"data.split_names takes VALUE=PART joined by commas, as in 0=train,1=val,2=test,3={SKIP}, "
                f"not {pair!r}."
            )
    return names
