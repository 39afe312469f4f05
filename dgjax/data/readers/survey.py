"""Sorts the files among and beside a folder's images by what they say about them.

One rule serves every labelling tool. A file looks like labels if it names the images and says more of them,
if it is one of many that are each named after an image, or if it has an entry for each image.
"""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Sequence

from dgjax.data.listing import Notes, Problem
from dgjax.data.names import is_filler, part_of
from dgjax.data.readers.columns import NONE, NOT_A_LABEL, ColumnsError, TableOptions, roles_of
from dgjax.data.readers.folders import places
from dgjax.data.readers.mentions import Mentions, normal
from dgjax.data.readers.tables import IMAGE_ENDING, TABLE_SUFFIXES, parse
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import is_image, is_junk, scan
from dgjax.errors import DataError

_MAX_FILES = 500
_GLANCE = 2**22  # bytes read of each file
_ENOUGH = 5  # images named: a note may mention a few
_MARKUP = (".json", ".ndjson", ".geojson", ".manifest", ".xml", ".yaml", ".yml")
_TEXT = (*TABLE_SUFFIXES, *_MARKUP, ".cls", ".label", ".labels", ".dat")
_OPAQUE = (".mat", ".npy", ".npz", ".pkl", ".h5", ".db", ".parquet", ".numbers", ".zip", ".gz", ".tar")
_LABELS = re.compile(r"(labels?|annotations?|annos?|ground.?truth|metadata)(?![a-z]|.(map|enc|names))", re.I)
_PROSE = re.compile(r"(read.?me|licen[cs]e|credits|attributions?|changelog|notes)(?![a-z])", re.I)
_PREDICTIONS = re.compile(r"(?<![a-z])(preds?|predict(ions?|ed)|submission)(?![a-z])", re.I)
# How the output of `predict`, `evaluate` and `data` starts, as CSV, text or JSON.
_OWN_OUTPUT = re.compile(
    r'\W*path\W+(label\W+probability|.*label\W+predicted)|.*\t.* [01]\.\d{3}\b|(?s:.*)"(mistakes|problems)":'
    r'|(?s:.*)"label": ".*",\s*"probability"|\W*format": "dgjax'
)
_UNREAD = "it seems to hold labels, in a form that dgjax does not read. Save them as a CSV of path and label."


@dataclasses.dataclass(frozen=True)
class Survey:
    lists: list[str] = dataclasses.field(default_factory=list)  # these label the images
    beside: list[str] = dataclasses.field(default_factory=list)  # so do these, from outside the given folder
    grouping: list[str] = dataclasses.field(default_factory=list)  # these have a column of groups
    unclear: list[Problem] = dataclasses.field(default_factory=list)  # tables whose columns are not known
    unread: list[Problem] = dataclasses.field(default_factory=list)  # labels in any other form
    others: list[Problem] = dataclasses.field(default_factory=list)

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(**{name: own + getattr(other, name) for name, own in vars(self).items()})

    @property
    def unused(self) -> list[Problem]:
        return [Problem(p.path, f"not used: {p.reason}") for p in (*self.unclear, *self.unread, *self.others)]


def neighbours(path: str) -> list[str]:
    """The files beside `path` and in folders such as `labels/`. From `images/train`, those above too."""
    parent, name = os.path.split(path)
    in_data_set = is_filler(name.partition(".")[0])  # the folder above `images/` is the data set's own
    files = []
    for entry in _entries(parent):
        if entry.path == path:
            continue
        if entry.is_file():
            files.append(entry.path)
        elif _LABELS.fullmatch(entry.name):
            with contextlib.suppress(DataError):
                files += scan(entry.path).other_files
        elif in_data_set:
            inner = _entries(entry.path)
            if all(each.is_file() and not is_image(each.name) for each in inner):  # no data set of its own
                files += [each.path for each in inner]
    above = os.path.basename(parent)
    return files + neighbours(parent) if is_filler(above) or part_of(above) else files


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        entries = [e for e in os.scandir(folder) if not is_junk(e.name) and os.path.exists(e)]
    except OSError:  # not ours to read
        return []
    return sorted(entries, key=lambda entry: entry.name)


def survey(
    images: Mentions, options: TableOptions, given: Sequence[str] = (), near: Sequence[str] = ()
) -> Survey:
    """Looks at the files among the images, at more that were `given` with them, and at those only `near`."""
    own = [*given, *sorted(images.tree.other_files, key=lambda file: (file.count("/"), file))]
    outside = set(near)
    texts = [file for file in (*own, *near) if file.lower().endswith(_TEXT)]
    sidecars = {file for file in texts if images.knows(os.path.splitext(os.path.basename(file))[0])}
    if len(sidecars) < min(_ENOUGH, images.count / 2):
        sidecars = set()
    files = [file for file in texts if file not in sidecars]
    found = sum((_look_at(file, images, options, file in outside) for file in files[:_MAX_FILES]), Survey())
    if len(files) > _MAX_FILES and files[_MAX_FILES] not in outside:
        reason = f"only the first {_MAX_FILES} of its {len(files):,} tables are opened. Join them into one"
        found.others.append(Problem(images.tree.root, reason))
    sample = sorted(sidecars)[:: len(sidecars) // _MAX_FILES + 1]
    unread = list(itertools.islice(filter(_is_label_sidecar, sample), 1))
    # These show only their names, so one outside counts only beside a folder called `images` or the like.
    opaque = [f for f in ((*own, *near) if is_filler(images.name) else own) if f.lower().endswith(_OPAQUE)]
    unread += [file for file in opaque if _LABELS.search(os.path.basename(file))]
    return found + Survey(unread=[Problem(file, _UNREAD) for file in unread])


def _is_label_sidecar(file: str) -> bool:
    """Boxes or a class, and not a caption or a camera's settings."""
    with contextlib.suppress(DataError):
        text = read_text(file, "", 2**14).strip()
        if not file.lower().endswith(_MARKUP):
            return bool(text) and len(re.findall(r"[^\W\d]\w+", text.splitlines()[0])) < 3
        return bool(re.search(r"label|class|categor|annotat|object|\btags?\b", text, re.I))
    return False


def _look_at(file: str, images: Mentions, options: TableOptions, outside: bool) -> Survey:
    name = os.path.basename(file).lower()
    try:
        text = "" if _PROSE.match(name) else read_text(file, options.encoding, _GLANCE)
    except DataError as error:
        if outside:
            return Survey()
        problems = [Problem(file, str(error))]
        return Survey(unread=problems) if _LABELS.search(name) else Survey(others=problems)
    likely = not outside or IMAGE_ENDING.search(text) or _LABELS.search(name)
    cells = _cells(text if likely else text[: 2**16], images)  # a folder of downloads may hold many tables
    named = _names_images(cells, file, images) or (not outside and _has_one_each(text, cells, name, images))
    if outside and not named:
        return Survey()
    if _PREDICTIONS.search(name) or _OWN_OUTPUT.match(text[:4096]):
        reason = "it seems to hold predictions. If it holds true labels, give its path"
        return Survey(others=[Problem(file, reason)] if IMAGE_ENDING.search(text) else [])
    found = Survey()
    if name.endswith(TABLE_SUFFIXES):
        found = _as_table(text, file, images, options, named)
    elif name.endswith(".json") and named and '"file_name"' in text and '"location"' in text:
        found = Survey([file], grouping=[file])  # COCO Camera Traps
    if found == Survey() and named and _says_more(cells, images):
        return Survey(unread=[Problem(file, _UNREAD)])
    if outside and "label" not in options.named:
        return dataclasses.replace(found, lists=[], beside=found.lists)
    return found


def _as_table(text: str, file: str, images: Mentions, options: TableOptions, named: bool) -> Survey:
    """What a table is good for. Nothing, if it may be no table at all."""
    is_text = file.lower().endswith(".txt")  # as likely prose
    about_images = named or (not is_text and IMAGE_ENDING.search(text))
    notes = Notes()
    try:
        whole_lines = text.rpartition("\n")[0] if len(text) > _GLANCE else text
        entries = list(itertools.islice(parse(whole_lines, file, options, notes), 1000))
    except ColumnsError as error:
        if not about_images:
            return Survey(others=[] if is_text else [Problem(file, error.reason)])
        return _without_labels(text, file, error, images, options)
    except DataError:  # a faulty table is still a table, and reading it will say what is wrong
        is_table = about_images and (notes.columns or not is_text)
        return Survey([file], grouping=[file] if "group" in notes.columns else []) if is_table else Survey()
    grouping = [file] if named and "group" in notes.columns else []
    labelled = [e for e in entries if e.label or e.fault or (options.label_column == NONE and options.named)]
    if any(is_image(entry.path) or images.knows(normal(entry.path)) for entry in labelled):
        return Survey([file], grouping=grouping)
    problems = [Problem(file, "its first rows label none of the images here")] if notes.columns else []
    return Survey(grouping=grouping, others=problems)


def _without_labels(
    text: str, file: str, error: ColumnsError, images: Mentions, options: TableOptions
) -> Survey:
    """A table of images that lacks a needed column is harmless if none of its columns can be a class."""
    roles = roles_of(error.header, options)
    in_domains = any(place.domain for place in places(f"{folder}/" for folder in images.tree.images).values())
    harmless = {"path", "split", "domain"} if in_domains else {"path", "split"}
    with contextlib.suppress(DataError):
        entries = parse(text, file, dataclasses.replace(options, label_column=NONE), Notes())
        # Without a digit in it, `lesion` or `subject` may as well be what the image shows.
        if options.group_column or any(
            re.search(r"\d", e.group or "") for e in itertools.islice(entries, 100)
        ):
            harmless.add("group")
    known = [at for role, at in roles.items() if role in harmless]
    rest = [column for at, column in enumerate(error.header) if column and at not in known]
    grouping = [file] if "group" in roles else []
    problems = [Problem(file, error.reason)]
    if "path" in roles and all(map(NOT_A_LABEL.search, rest)):
        return Survey(grouping=grouping, others=[] if grouping else problems)
    return Survey(grouping=grouping, unclear=problems)


def _cells(text: str, images: Mentions) -> list[str]:
    """The values in a text of any format: what lies between quotation marks, separators and tags."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), text)
    text = IMAGE_ENDING.sub("\\g<0>\n", text)
    cells = []
    for cell in map(str.strip, dict.fromkeys(re.split(r"[\"',;|\t\r\n<>]|: | - ", text))):
        first, _, rest = cell.partition(" ")
        one_path = images.knows(normal(cell)) and ("/" in first or "/" not in rest or first in images.words)
        cells += [cell] if one_path else [first, rest.strip()]
    return list(dict.fromkeys(cells))


def _names_images(cells: list[str], file: str, images: Mentions) -> bool:
    """Any file may hold numbers, so they count as images' ids only in one that is called as labels are."""
    called_labels = _LABELS.search(os.path.basename(file))
    paths = (normal(cell) for cell in cells if called_labels or not cell.isdecimal())
    named = list(itertools.islice((path for path in paths if images.are_meant(path, file)), _ENOUGH))
    if called_labels and any(map(is_image, named)):
        return True
    return bool(named) and len(named) >= min(_ENOUGH, images.count / 2)


def _has_one_each(text: str, cells: list[str], name: str, images: Mentions) -> bool:
    """Whether it has an entry for each image: by number, in their order, or by the parts of their paths."""
    if sum(cell.isdecimal() and images.knows(cell) for cell in cells) > 0.8 * images.count:
        return True
    if not _LABELS.search(name) or ("metadata" in name and name.endswith(_MARKUP)):
        return False
    return text.count("," if name.endswith(".json") else "\n") + 1 >= min(images.count, 10_000)


def _says_more(cells: list[str], images: Mentions) -> bool:
    """Whether there is anything but the images' paths or ids, their folders, a split and checksums."""
    by_path = any(map(is_image, cells))
    rest = (cell for cell in cells if not is_image(cell) and (by_path or not images.knows(normal(cell))))
    return any(
        re.search(r"\w", cell) and not (cell in images.words or part_of(cell) or NOT_A_LABEL.search(cell))
        for cell in rest
    )
