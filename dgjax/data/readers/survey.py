"""Sorts the files among and beside a folder's images by what they say about them.

One rule serves every labelling tool. A file looks like labels if it names the images and says more of them,
if it is one of many that are each named after an image, or if it has an entry for each image.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from dgjax.data.manifest import is_filled
from dgjax.data.names import is_filler, part_of
from dgjax.data.problems import Problem
from dgjax.data.readers import sides
from dgjax.data.readers.columns import NOT_A_LABEL, Table
from dgjax.data.readers.locate import UPLOAD_HASH, normal
from dgjax.data.readers.tables import TABLE_SUFFIXES, parse
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import IMAGE_ENDING, Tree, is_image, is_junk, scan, stem
from dgjax.data.request import NONE, Request
from dgjax.errors import DataError

_MAX_FILES = 500
_GLANCE = 2**22  # bytes read of each file
_ENOUGH = 5  # images named: a note may mention a few
_MOST = 200  # images named that count as most, however many there are
_WORD = re.compile(r"""[^\s"',;|<>\[\]{}]+""")
_MARKUP = (".json", ".ndjson", ".geojson", ".manifest", ".xml", ".yaml", ".yml")
_TEXT = (*TABLE_SUFFIXES, *_MARKUP, ".cls", ".label", ".labels", ".dat")
_OPAQUE = (".mat", ".npy", ".npz", ".pkl", ".h5", ".db", ".parquet", ".numbers", ".zip", ".gz", ".tar")
_LABELS = re.compile(r"(labels?|annotations?|annos?|ground.?truth|metadata)(?![a-z]|.(map|enc|names))", re.I)
_LABEL_WORDS = re.compile(r"label|class|categor|annotat|object|\btags?\b", re.I)
_PROSE = re.compile(r"(read.?me|licen[cs]e|credits|attributions?|changelog|notes)(?![a-z])", re.I)
_LOG_NAME = re.compile(r"(?<![a-z])(logs?|errors?|std(out|err))(?![a-z])", re.I)
_LOG_LINE = re.compile(r"^.{0,20}(\d\d:\d\d:\d\d|\b(DEBUG|INFO|WARN(ING)?|ERROR)\b)", re.M)
_PREDICTIONS = re.compile(r"(?<![a-z])(preds?|predict(ions?|ed)|submission)(?![a-z])", re.I)
# How the output of `predict`, `evaluate` and `data` starts, as CSV, text or JSON.
_OWN_OUTPUT = re.compile(
    r'\W*path\W+(label\W+probability|.*label\W+predicted)|.*\t.* [01]\.\d{3}\b|(?s:.*)"(mistakes|problems)":'
    r'|(?s:.*)"label": ".*",\s*"probability"|\W*format": "dgjax'
)
_UNREAD = "it seems to hold labels, in a form that dgjax does not read. Save them as a CSV of path and label."


def neighbours(path: str) -> list[str]:
    """The files beside `path` and in folders such as `labels/`. From `images/train`, those above too."""
    parent, name = os.path.split(path)
    in_data_set = is_filler(name.partition(".")[0])  # the folder above `images/` is the data set's own
    files = []
    for entry in (entry for entry in _entries(parent) if entry.path != path):
        if entry.is_file():
            files.append(entry.path)
        elif _LABELS.fullmatch(entry.name):
            with contextlib.suppress(DataError):
                files += scan(entry.path).other_files
        elif in_data_set:
            inner = _entries(entry.path)
            if all(each.is_file() and not is_image(each.name) for each in inner):  # no data set of its own
                files += [each.path for each in inner]
    # These show only their names, which count only within a data set's own folder.
    files = [file for file in files if in_data_set or not file.lower().endswith(_OPAQUE)]
    above = os.path.basename(parent)
    return files + neighbours(parent) if is_filler(above) or part_of(above) else files


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        entries = [e for e in os.scandir(folder) if not is_junk(e.name) and os.path.exists(e)]
    except OSError:  # not ours to read
        return []
    return sorted(entries, key=lambda entry: entry.name)


@dataclasses.dataclass(eq=False)
class Survey:
    """Its tables are only the start of each file, until `sides.whole` reads the rest."""

    tree: Tree
    request: Request
    near: frozenset[str]  # the files that lie outside what was given
    tables: list[Table] = dataclasses.field(default_factory=list)  # about the images
    unrelated: list[Table] = dataclasses.field(default_factory=list)  # these may still be joined by an id
    doubts: list[Problem] = dataclasses.field(default_factory=list)  # what may be labels, and cannot be read
    notes: list[Problem] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls, tree: Tree, request: Request, given: Sequence[str] = (), near: Sequence[str] = ()
    ) -> "Survey":
        """Looks at the files among the images, at others `given` with them, and at those only `near`."""
        survey = cls(tree, request, frozenset(near))
        files = [*given, *sorted(tree.other_files, key=lambda file: (file.count("/"), file)), *near]
        texts = survey._without_sidecars([file for file in files if file.lower().endswith(_TEXT)])
        if len(texts) > _MAX_FILES and texts[_MAX_FILES] not in near:
            reason = (
                f"only the first {_MAX_FILES} of its {len(texts):,} tables are opened. Join them into one"
            )
            survey.notes.append(Problem(tree.root, reason))
        for file in texts[:_MAX_FILES]:
            survey._look_at(file)
        opaque = (file for file in files if file.lower().endswith(_OPAQUE))
        survey.doubts += [Problem(file, _UNREAD) for file in opaque if _LABELS.search(os.path.basename(file))]
        survey._join_and_check()
        return survey

    @property
    def labelling(self) -> list[Table]:
        """A manifest only repeats other labels, so it counts only where there are none."""
        tables = [table for table in self.tables if _gives_labels(table, self.request)]
        others = [table for table in tables if not table.is_manifest]
        return others or [table for table in tables if table.file not in self.near]

    @property
    def lists(self) -> list[Table]:
        """The tables that may give the labels. One from outside must have been asked for by its column."""
        return [
            each for each in self.labelling if each.file not in self.near or "label" in self.request.named
        ]

    def _look_at(self, file: str) -> None:
        name = os.path.basename(file)
        text, table, failure = _glance(file, self.request)
        has_labels = bool(table and table.has_header and "label" in table.roles and not table.is_guessed)
        if not has_labels and (_LOG_NAME.search(name) or len(_LOG_LINE.findall(text[:4096])) > 1):
            return
        named = self._images_named(text, file)
        is_inside = file not in self.near
        is_table = bool(table and (table.has_header or _gives_labels(table, self.request)))
        cells = table.cells("path")[:_MOST].to_pylist() if table and "path" in table.roles else []
        has_paths = IMAGE_ENDING.search(text) or any(not c.isdecimal() and self._is_image(c) for c in cells)
        if not named and not (is_inside and (is_table or failure) and (has_paths or _LABELS.search(name))):
            self.unrelated += [table] if table and is_table else []
        elif _PREDICTIONS.search(name) or _OWN_OUTPUT.match(text[:4096]):
            self.notes.append(
                Problem(file, "it seems to hold predictions. If it holds true labels, give its path")
            )
        elif table and is_table:
            self.tables.append(table)
        elif failure and not name.lower().endswith((".txt", ".json")):
            self.doubts.append(Problem(file, failure))
        elif named and self._says_more(text):
            # A note names some of the images, and labels name most.
            is_likely = named >= min(_MOST, self.tree.size / 2) or _LABEL_WORDS.search(name + text[:4096])
            (self.doubts if is_likely else self.notes).append(Problem(file, failure or _UNREAD))

    def _join_and_check(self) -> None:
        """A table of images without a label column is harmless if none of its columns can be a class."""
        every = [*self.tables, *self.unrelated]
        self.tables = [sides.joined_by_id(table, every, self.request) for table in self.tables]
        joined = {file for table in self.tables for file in table.joined}
        self.tables = [table for table in self.tables if table.file not in joined]
        for table in self.tables:
            reason = table.lacks(["path", "label"], self.request)
            if reason and (
                "path" not in table.roles or not all(map(NOT_A_LABEL.search, self._unexplained(table)))
            ):
                is_likely = len(table.lines) >= min(_MOST, self.tree.size / 2) or _LABELS.search(table.file)
                (self.doubts if is_likely else self.notes).append(Problem(table.file, reason))

    def _unexplained(self, table: Table) -> list[str]:
        """Without a digit in it, `lesion` may be what the image shows, and so may `site`."""
        names = table.unused
        if "group" in table.roles and not self.request.group_column:
            names += (
                []
                if re.search(r"\d", str(table.cells("group")[:100].to_pylist()))
                else [table.roles["group"]]
            )
        if "domain" in table.roles and not self.request.domain_column:
            names += [] if self._words >= set(table.cells("domain").to_pylist()) else [table.roles["domain"]]
        return names

    @functools.cached_property
    def _stems(self) -> set[str]:
        return {_last_word(name) for names in self.tree.images.values() for name in names}

    @functools.cached_property
    def _words(self) -> set[str]:
        """The names of the images' folders, and the words in those and in the images' own names."""
        levels = {level for folder in (self.tree.root, *self.tree.images) for level in folder.split("/")}
        spaced = (name for names in self.tree.images.values() for name in names if " " in name)
        return levels | {word for name in (*levels, *spaced) for word in name.split()}

    def _is_image(self, word: str) -> bool:
        key = _last_word(normal(word).rpartition("/")[2])
        return key in self._stems or UPLOAD_HASH.sub("", key) in self._stems

    def _without_sidecars(self, files: list[str]) -> list[str]:
        sidecars = {file for file in files if self._is_image(os.path.splitext(file)[0])}
        if len(sidecars) < min(_ENOUGH, self.tree.size / 2):
            return files
        sample = sorted(sidecars)[:: len(sidecars) // _MAX_FILES + 1]
        self.doubts += [
            Problem(file, _UNREAD) for file in itertools.islice(filter(_is_label_sidecar, sample), 1)
        ]
        return [file for file in files if file not in sidecars]

    def _images_named(self, text: str, file: str) -> int:
        """How many images a text of any format names, up to `_MOST`, or 0 if they are too few to tell."""
        name = os.path.basename(file)
        is_called_labels = bool(_LABELS.search(name))
        if IMAGE_ENDING.search(text):
            words: Iterable[str] = filter(is_image, (match[0] for match in _WORD.finditer(text)))
        else:  # any file may hold numbers, so they count as ids only in one that is called as labels are
            words = {
                word for word in _WORD.findall(text[: 2**16]) if is_called_labels or not word.isdecimal()
            }
        named = list(itertools.islice(filter(self._is_image, words), _MOST))
        if file in self.near and named and _is_elsewhere(named[0], file, self.tree.root):
            return 0
        if len(named) >= min(_ENOUGH, self.tree.size / 2) or (is_called_labels and any(map(is_image, named))):
            return len(named)
        return _MOST if file not in self.near and self._has_one_each(text, name) else 0

    def _has_one_each(self, text: str, name: str) -> bool:
        """Whether it has an entry for each image: by number, in order, or by the parts of its path."""
        if len(self._stems.intersection(re.findall(r"\d+", text))) > 0.8 * self.tree.size:
            return True
        if not _LABELS.search(name) or ("metadata" in name.lower() and name.lower().endswith(_MARKUP)):
            return False
        return text.count("," if name.endswith(".json") else "\n") + 1 >= min(self.tree.size, 10_000)

    def _says_more(self, text: str) -> bool:
        """Whether there is more than the images' paths or ids, their folders, a split and checksums."""
        by_path = IMAGE_ENDING.search(text)
        words = set(_WORD.findall(text[: 2**16])) - self._words
        rest = [word for word in words if not is_image(word) and (by_path or not self._is_image(word))]
        return (
            sum(
                bool(re.search(r"\w", word)) and not part_of(word) and not NOT_A_LABEL.search(word)
                for word in rest
            )
            > 1
        )


def _glance(file: str, request: Request) -> tuple[str, Table | None, str]:
    """The start of a file, the table that it is, or else why it is none."""
    name = os.path.basename(file).lower()
    text = ""
    try:
        text = "" if _PROSE.match(name) else read_text(file, request.encoding, _GLANCE)
        if name.endswith(".json") and re.search(r'"(file_name|category_id)"', text):  # COCO
            return text, parse(read_text(file, request.encoding), file, request), ""
        if name.endswith(TABLE_SUFFIXES):
            return text, sides.start_of(text, file, request), ""
    except DataError as error:
        return text, None, str(error).removeprefix(file).lstrip(",: ")
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), text), None, ""


def _gives_labels(table: Table, request: Request) -> bool:
    if request.label_column == NONE:  # the folders do, for the rows that the named columns choose
        return "path" in table.roles and bool(request.named.keys() - {"group"} or request.split_names)
    return {"path", "label"} <= table.roles.keys() and bool(is_filled(table.cells("label")).any())


def _last_word(name: str) -> str:
    """All of an image's name that can be told from its surroundings in a text of unknown format."""
    return stem(name).rpartition(" ")[2].casefold()


def _is_elsewhere(path: str, file: str, root: str) -> bool:
    """Whether a file outside the data set is about other images of the same names."""
    image = os.path.normpath(os.path.join(os.path.dirname(file), normal(path)))
    return os.path.isfile(image) and not os.path.realpath(image).startswith(
        os.path.join(os.path.realpath(root), "")
    )


def _is_label_sidecar(file: str) -> bool:
    """Boxes or a class, and not a caption or a camera's settings."""
    with contextlib.suppress(DataError):
        text = read_text(file, "", 2**14).strip()
        if file.lower().endswith(_MARKUP):
            return bool(_LABEL_WORDS.search(text))
        return bool(text) and len(re.findall(r"[^\W\d]\w+", text.splitlines()[0])) < 3
    return False
