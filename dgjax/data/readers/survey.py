"""Sorts the files among and beside a folder's images by what they say about them.

One rule serves every labelling tool. A file looks like labels if it names the images and says more of them,
if it is one of many that are each named after an image, or if it has an entry for each image.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from dgjax.data.manifest import is_filled, strings
from dgjax.data.names import is_filler, loose_key, part_of
from dgjax.data.problems import Problem
from dgjax.data.readers import sides
from dgjax.data.readers.columns import NOT_A_LABEL, Table
from dgjax.data.readers.locate import UPLOAD_HASH, normal
from dgjax.data.readers.tables import TABLE_SUFFIXES, read_table
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import IMAGE_ENDING, Tree, is_image, is_junk, scan, stem
from dgjax.data.request import NONE, Request
from dgjax.errors import DataError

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
_LOG_LINES = re.compile(r"(^.{0,20}(\d\d:\d\d:\d\d|\b(DEBUG|INFO|WARN(ING)?|ERROR)\b).*\n){2}", re.M)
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


class Survey:
    """Looks at the files among the images, at others `given` with them, and at those only `near`."""

    def __init__(
        self, tree: Tree, request: Request, given: Sequence[str] = (), near: Sequence[str] = ()
    ) -> None:
        self.tree, self.request, self.near = tree, request, set(near)
        self.doubts: list[Problem] = []  # these may be labels, and cannot be read
        self.notes: list[Problem] = []
        files = [*given, *tree.other_files, *near]
        texts = self._without_sidecars([file for file in files if file.lower().endswith(_TEXT)])
        for file in (file for file in texts[sides.MAX_FILES :][:1] if file not in near):
            self.notes.append(Problem(file, f"only {sides.MAX_FILES} tables are opened. Join them into one"))
        self.glances = sides.glances(texts, request)
        tables = [table for file in texts[: sides.MAX_FILES] if (table := self._labels_in(file))]
        opaque = (file for file in files if file.lower().endswith(_OPAQUE))
        self.doubts += [Problem(file, _UNREAD) for file in opaque if _LABELS.search(os.path.basename(file))]

        joined = {file for table in tables for file in table.joined}
        self.doubts = [doubt for doubt in self.doubts if doubt.path not in joined]
        tables = [table for table in tables if table.file not in joined]
        # A manifest repeats other labels, so it counts only where there are none.
        originals = [table for table in tables if not table.is_manifest]
        self.labelling = originals or [table for table in tables if table.file not in near]
        # To give the labels, one from outside must have been asked for by its column.
        self.lists = [each for each in self.labelling if each.file not in near or "label" in request.named]

    def _labels_in(self, file: str) -> Table | None:
        """The table, if the file labels the images. Otherwise it may become a doubt or a note."""
        name = os.path.basename(file)
        is_inside = file not in self.near
        text, table, reason = "", None, ""
        named = _MOST if is_inside and _LABELS.search(name) else 0  # in case it cannot be opened
        try:
            text = "" if _PROSE.match(name) else read_text(file, self.request.encoding, _GLANCE)
            named = self._images_named(text, file)
            has_paths = IMAGE_ENDING.search(text) or "{" in self.request.path_column
            if not (named or (is_inside and has_paths)) or self._is_a_log(file, text):
                return None
            if _PREDICTIONS.search(name) or _OWN_OUTPUT.match(text[:4096]):
                self.notes.append(Problem(file, "it seems to hold predictions. To use it, give its path"))
                return None
            if name.lower().endswith(TABLE_SUFFIXES) or re.search(r'"(file_name|category_id)"', text):
                table = sides.joined_by_id(read_table(file, self.request), self.glances, self.request)
        except DataError as error:
            reason = str(error) if named or (is_inside and not name.endswith(".txt")) else ""
        if table and self._gives_labels(table):
            return table
        if table and table.has_header:
            reason = self._unknown_columns(table)
        elif not reason and named and self._says_more(text):
            reason = _UNREAD
        # A note names some of the images, and labels name most.
        is_likely = named >= min(_MOST, self.tree.size / 2) or _LABEL_WORDS.search(name + text[:4096])
        if reason:
            (self.doubts if is_likely else self.notes).append(Problem(file, reason))
        return None

    def _is_a_log(self, file: str, text: str) -> bool:
        if any(each.file == file and "label" in each.roles and not each.is_guessed for each in self.glances):
            return False
        return bool(_LOG_NAME.search(os.path.basename(file)) or _LOG_LINES.search(text[:4096]))

    def _gives_labels(self, table: Table) -> bool:
        if self.request.label_column == NONE:  # the folders do, for the rows that the named columns choose
            return "path" in table.roles and self.request.chooses_rows
        if not table.has_header and self.tree.images and len(table.lines):  # or prose that mentions an image
            first, _, rest = strings(table.cells("path")[:1])[0].partition(" ")
            if rest and "/" not in normal(first) and first not in self._words:
                return False
        return {"path", "label"} <= table.roles.keys() and bool(is_filled(table.cells("label")).any())

    def _unknown_columns(self, table: Table) -> str:
        """A table without a label column is harmless if none of its columns can be a class."""
        names = table.unused
        for role in (table.roles.keys() & {"group", "domain"}) - self.request.named.keys():
            values = set(strings(table.cells(role)[:_MOST]))  # `lesion` or `site` may be what the image shows
            is_plain = re.search(r"\d", "".join(values)) if role == "group" else values <= self._words
            names += [] if is_plain else [table.roles[role]]
        is_harmless = "path" in table.roles and all(map(NOT_A_LABEL.search, names))
        return "" if is_harmless else table.lacks(["path", "label"], self.request)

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
        labels = filter(_is_label_sidecar, sorted(sidecars)[:: len(sidecars) // sides.MAX_FILES + 1])
        self.doubts += [Problem(file, _UNREAD) for file in itertools.islice(labels, 1)]
        return [file for file in files if file not in sidecars]

    def _images_named(self, text: str, file: str) -> int:
        """How many images a text of any format names, up to `_MOST`, or 0 if they are too few to tell."""
        is_called_labels = _LABELS.search(os.path.basename(file))
        text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), text)
        words: Iterable[str] = filter(is_image, (match[0] for match in _WORD.finditer(text)))
        if not IMAGE_ENDING.search(text):  # numbers count as ids only in a file that is called as labels are
            words = {word for word in _WORD.findall(text[:65536]) if is_called_labels or not word.isdecimal()}
        named = list(itertools.islice(filter(self._is_image, words), _MOST))
        if file not in self.near:
            return _MOST if self._has_one_each(text, os.path.basename(file).lower()) else len(named)
        if not named or _is_elsewhere(named[0], file, self.tree.root):
            return 0
        is_enough = len(named) >= min(_ENOUGH, self.tree.size / 2)
        return len(named) if is_enough or (is_called_labels and is_image(named[0])) else 0

    def _has_one_each(self, text: str, name: str) -> bool:
        """Whether it has an entry for each image: by number, in order, or by the parts of its path."""
        if len(self._stems.intersection(re.findall(r"\d+", text))) > 0.8 * self.tree.size:
            return True
        if not _LABELS.search(name) or ("metadata" in name and name.endswith(_MARKUP)):
            return False
        return text.count("," if name.endswith(".json") else "\n") + 1 >= min(self.tree.size, 10_000)

    def _says_more(self, text: str) -> bool:
        """Whether there is more than the images' paths or ids, their folders, a split and checksums."""
        by_path = IMAGE_ENDING.search(text)
        words = set(_WORD.findall(text[: 2**16])) - self._words
        rest = (word for word in words if not is_image(word) and (by_path or not self._is_image(word)))
        telling = [
            word for word in rest if loose_key(word) and not part_of(word) and not NOT_A_LABEL.search(word)
        ]
        return len(telling) > 1


def _last_word(name: str) -> str:
    """All of an image's name that can be told from its surroundings in a text of unknown format."""
    return stem(name).rpartition(" ")[2].casefold()


def _is_elsewhere(path: str, file: str, root: str) -> bool:
    """Whether a file outside the data set is about other images of the same names."""
    image = os.path.realpath(os.path.join(os.path.dirname(file), normal(path)))
    return os.path.isfile(image) and not image.startswith(os.path.join(os.path.realpath(root), ""))


def _is_label_sidecar(file: str) -> bool:
    """Boxes or a class, and not a caption or a camera's settings."""
    with contextlib.suppress(DataError):
        text = read_text(file, "", 2**14).strip()
        if file.lower().endswith(_MARKUP):
            return bool(_LABEL_WORDS.search(text))
        return bool(text) and len(re.findall(r"[^\W\d]\w+", text.splitlines()[0])) < 3
    return False
