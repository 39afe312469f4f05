"""All that decides how data is read, besides its path."""

import dataclasses
import functools
import os
import re
from typing import Any, Literal

from dgjax.data import class_map
from dgjax.data.benchmarks import Benchmark
from dgjax.data.names import cell_key, part_of
from dgjax.errors import ConfigError, unknown
from dgjax.runtime import ranges

ROLES = ("path", "label", "domain", "split", "group")
NONE = "none"  # as a column or a pattern: there is none
SKIP = "skip"  # as a split: leave its rows out
_FOR_TABLES = (*(f"{role}_column" for role in ROLES), "split_names", "encoding", "lists")


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user may say. `load_data` describes each."""

    lists: Any = None
    skip_unreadable: bool = False
    path_column: str = ""
    label_column: str = ""
    domain_column: str = ""
    split_column: str = ""
    group_column: str = ""
    split_names: str = ""
    encoding: str = ""
    class_map: Any = None
    group_pattern: str = ""
    groups_per_domain: bool = False
    find_copies: bool = True
    pixel_range: Any = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Options):
            value = getattr(self, field.name)
            if field.default is not None and type(value) is not type(field.default):
                kind = "text" if field.default == "" else "True or False"
                raise ConfigError(f"data.{field.name} must be {kind}, not {value!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise ConfigError(f"Unknown encoding {self.encoding!r}. Give one such as cp1252.") from error
        try:
            re.compile(self.group_pattern)
        except re.error as error:
            raise ConfigError(f"group_pattern is not a regular expression: {error}.") from error
        if self.group_pattern not in ("", NONE) and "group" in self.named:
            raise ConfigError("Give either group_pattern or group_column, and not both.")
        object.__setattr__(self, "pixel_range", ranges.parse(self.pixel_range))
        _ = self.splits, self.renames  # a mistake in them shows before any wait

    def column(self, role: str) -> str:
        return str(getattr(self, f"{role}_column"))

    @property
    def named(self) -> dict[str, str]:
        """The column of each role that was given one."""
        return {role: self.column(role) for role in ROLES if self.column(role) not in ("", NONE)}

    @property
    def for_tables(self) -> list[str]:
        """The options that were given and would do nothing without a table."""
        return [name for name in _FOR_TABLES if getattr(self, name) not in ("", NONE, None)]

    @property
    def chooses_rows(self) -> bool:
        """Whether they ask for a table's own rows, and not just for its groups."""
        return bool(self.named.keys() - {"group"} or self.split_names)

    @property
    def list_paths(self) -> list[str]:
        given = self.lists if isinstance(self.lists, list | tuple) else [self.lists]
        return list(dict.fromkeys(os.fspath(path) for path in given if path))

    @functools.cached_property
    def renames(self) -> dict[str, str]:
        return class_map.parse(self.class_map, self.encoding)

    @functools.cached_property
    def renames_by_key(self) -> dict[str, str]:
        return {cell_key(old): new for old, new in self.renames.items()}

    @functools.cached_property
    def splits(self) -> dict[str, str]:
        """What `split_names` says that each value of a split column means."""
        meanings = {}
        for pair in filter(str.strip, self.split_names.split(",")):
            value, _, name = (word.strip() for word in pair.rpartition("="))
            meanings[value] = SKIP if name == SKIP else part_of(name)
            if not value or not meanings[value]:
                raise ConfigError(
                    "data.split_names takes VALUE=PART joined by commas, as in 0=train,1=val,2=test,3=skip, "
                    f"not {pair!r}."
                )
        return meanings


@dataclasses.dataclass(frozen=True)
class Request(Options):
    """The user's options, and what the caller needs."""

    # With "optional", a folder may have no labels at all. At a "site", any image may lack one.
    labels: Literal["needed", "optional", "site", "ignored"] = "needed"
    classes: tuple[str, ...] = ()  # of the model that the labels are for
    root: str = ""  # where a benchmark, a table's images or the prepared sets are
    benchmark: Benchmark | None = None
    official: bool = False  # the data's own split is wanted, so lists outrank folders

    @classmethod
    def of(cls, options: dict[str, Any], **needs: Any) -> "Request":
        known = [field.name for field in dataclasses.fields(Options)]
        for name in options.keys() - known:
            raise ConfigError(unknown("data option", name, known))
        return cls(**options, **needs)

    @property
    def keeps_unlabelled(self) -> bool:
        return self.labels in ("site", "ignored")


def option(name: str, value: str = "NAME") -> str:
    """An option as the verbs spell it, for a message."""
    return f"--{name.replace('_', '-')}={value} (in training, --config.data.{name}={value})"
