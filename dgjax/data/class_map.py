"""The user's map from the labels in the data to classes: it renames, merges, drops and keeps."""

import csv
import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from dgjax.data.names import clean, loose_key
from dgjax.data.readers.text import read_text
from dgjax.errors import ConfigError, DataError

KEEP_ALL = "none"  # as the whole map: every label is a class of its own
_FORM = "It takes OLD=NEW joined by commas, as in Grass=grassland,Other=, or a file with a pair on each line."
_PAIR = re.compile(r'\s*(?:"([^"]*)"|([^"=]*))\s*=\s*(?:"([^"]*)"|([^",]*))\s*(?:,|$)')
_HEADERS = ("old", "from", "source", "original", "oldname", "oldlabel", "oldclass", "label", "class")


def parse(given: Any, encoding: str = "") -> dict[str, str]:
    """The new name of each old one, or "" to drop it, from a mapping, a text or a file."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif not given or given == KEEP_ALL:
        return {}
    elif not isinstance(given, str | os.PathLike):
        raise ConfigError(f"The class map cannot be {given!r}. {_FORM}")
    elif is_file(given):
        pairs = _read(os.path.expanduser(given), encoding)
    else:
        pairs = _pairs(str(given))
    renames: dict[str, str] = {}
    for old, new in ((clean(str(old)), "" if new is None else clean(str(new))) for old, new in pairs):
        if renames.setdefault(old, new) != new:
            raise ConfigError(f"The class map gives {old!r} two names: {renames[old]!r} and {new!r}.")
    return renames


def is_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.isfile(os.path.expanduser(given))


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = [(match[1] or match[2] or "", match[3] or match[4] or "") for match in _PAIR.finditer(text)]
    if _PAIR.sub("", text).strip() or not all(old.strip() and "=" not in new for old, new in pairs):
        raise ConfigError(f"The class map {text!r} is neither a file nor a list of pairs. {_FORM}")
    return pairs


def _read(file: str, encoding: str) -> list[tuple[Any, Any]]:
    """A JSON object, lines of OLD=NEW, or a table of two columns."""
    text = read_text(file, encoding).removeprefix("\ufeff")
    if file.lower().endswith(".json"):
        try:
            return list(json.loads(text).items())
        except (ValueError, AttributeError) as error:
            raise DataError(f"{file} is not one JSON object of old and new class names.") from error
    lines = [line for line in text.splitlines() if line.strip(",;| \t") and not line.startswith("# ")]
    if not lines or "=" in lines[0]:
        return [pair for line in lines for pair in _pairs(line)]
    separator = next((each for each in "\t;|" if each in lines[0]), ",")
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    if any(len(row) < 2 or any(row[2:]) for row in rows):
        raise ConfigError(f"The class map {file} needs an old and a new name on each line.")
    return [(row[0], row[1]) for row in (rows[1:] if loose_key(rows[0][0]) in _HEADERS else rows)]


def flag(renames: Mapping[str, str]) -> str:
    """A map as it is typed on the command line."""

    def quoted(name: str) -> str:
        return f'"{name}"' if "," in name or "=" in name else name

    return shlex.quote("--class-map=" + ",".join(f"{quoted(a)}={quoted(b)}" for a, b in renames.items()))
