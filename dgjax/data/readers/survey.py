"""Sorts the tables in a folder into those that label its images and those that do not, with the reason."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable

from dgjax.data.listing import Notes, Problem
from dgjax.data.readers.columns import NONE, ColumnsError, TableOptions
from dgjax.data.readers.tables import TABLE_SUFFIXES, mentions_image, parse
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import Tree, is_image
from dgjax.errors import DataError

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_MAX_FILES = 500
_START = 16384  # bytes, enough to tell a table of images from a README or a log
_LABEL_FILES = ("metadata", "labels", "annotations")
_PREDICTIONS = re.compile(r"(?<![a-z])(preds?|predict(ions?|ed)|submission)(?![a-z])", re.IGNORECASE)
_PREDICT_HEADER = "path,label,probability"  # how the output of `dgjax predict --csv` starts


@dataclasses.dataclass(frozen=True)
class Survey:
    lists: list[str] = dataclasses.field(default_factory=list)  # these label images
    unclear: list[Problem] = dataclasses.field(
        default_factory=list
    )  # these would, if their columns were known
    others: list[Problem] = dataclasses.field(default_factory=list)

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(self.lists + other.lists, self.unclear + other.unclear, self.others + other.others)

    @property
    def unused(self) -> list[Problem]:
        return [Problem(path, f"not used: {reason}") for path, reason, *_ in (*self.unclear, *self.others)]


def survey(tree: Tree, options: TableOptions) -> Survey:
    @functools.cache
    def ids() -> set[str]:
        return {os.path.splitext(name)[0] for names in tree.images.values() for name in names}

    def is_sidecar(path: str) -> bool:  # a caption, or boxes: there may be one for every image
        folder, name = os.path.split(path)
        if name.lower().endswith(".txt"):
            return bool(folder) and folder in tree.images
        return name.lower().endswith(".json") and os.path.splitext(name)[0] in ids()

    suffixes = (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, ".json")
    tables = [path for path in tree.others if path.lower().endswith(suffixes) and not is_sidecar(path)]
    files = [os.path.join(tree.root, path) for path in sorted(tables, key=lambda p: (p.count("/"), p))]
    found = [_look_at(file, options, lambda name: name in ids()) for file in files[:_MAX_FILES]]
    if len(files) > _MAX_FILES:
        reason = f"only the first {_MAX_FILES} of its {len(files):,} tables are opened. Join them into one"
        found.append(Survey(others=[Problem(tree.root, reason)]))
    return sum(found, Survey())


def _look_at(file: str, options: TableOptions, is_id: Callable[[str], bool]) -> Survey:
    """`is_id` says whether a name with no extension is that of an image."""

    def other(reason: str) -> Survey:
        return Survey(others=[Problem(file, reason)])

    stem, suffix = os.path.splitext(os.path.basename(file).lower())
    if suffix in WORKBOOK_SUFFIXES:
        return other("if this workbook holds labels, save it as CSV")
    try:
        text = read_text(file, options.encoding, Notes(), _START)
    except DataError:
        return other("it cannot be read")
    if suffix == ".json":
        return (
            other("if it holds labels, save them as CSV or JSON Lines") if mentions_image(text) else Survey()
        )
    text = text.rpartition("\n")[0] if suffix == ".jsonl" and "\n" in text else text
    try:
        entries = list(itertools.islice(parse(text, file, options, Notes()), 5))
    except ColumnsError as error:
        if suffix == ".txt":  # as likely prose
            return other(error.reason) if mentions_image(text) else Survey()
        words = re.split(r'[\s,;|"]+', text)
        has_ids = any(is_id(word) for word in words if not word.isdecimal())
        if (stem in _LABEL_FILES or mentions_image(text) or has_ids) and not _PREDICTIONS.search(stem):
            return Survey(unclear=[Problem(file, error.reason)])
        return other(error.reason)
    except DataError as error:  # a faulty table is still a table, and reading it will say what is wrong
        if not mentions_image(text):
            return Survey()
        if suffix == ".txt" or _PREDICTIONS.search(stem):
            return other(str(error).removeprefix(f"{file}, "))
        return Survey([file])
    labelled = [entry for entry in entries if entry.label or (options.label_column == NONE and options.named)]
    if not any(is_image(entry.path) or is_id(os.path.basename(entry.path)) for entry in labelled):
        return Survey() if suffix == ".txt" else other("its first rows label none of the images here")
    if _PREDICTIONS.search(stem) or text.startswith(_PREDICT_HEADER):
        return other("it seems to hold predictions. If it holds true labels, give its path")
    return Survey([file])
