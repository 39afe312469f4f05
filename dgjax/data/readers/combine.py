"""Decides between the labels that folders give and those in the tables that lie among them."""

import collections
import os

from dgjax.data import benchmarks
from dgjax.data.manifest import Manifest, first_filled, strings
from dgjax.data.names import class_key, is_filler
from dgjax.data.problems import WRITE_A_MANIFEST, LayoutError
from dgjax.data.readers import sides
from dgjax.data.readers.columns import Table
from dgjax.data.readers.folders import with_unlisted
from dgjax.data.readers.lists import read_lists
from dgjax.data.readers.survey import Survey
from dgjax.data.request import NONE, option
from dgjax.runtime.words import count, listed


def folders_and_tables(folders: Manifest, survey: Survey) -> Manifest:
    """A table that knows more than the folders, or whose columns were named, gives the labels.

    Otherwise the folders do, if no file says otherwise. A table may then label the images outside them.
    """
    request = survey.request
    is_complete = folders.has("domain").any() and folders.has("label").all()
    if survey.lists and (request.chooses_rows or not is_complete):
        tabled = read_lists(survey.lists, survey.tree.root, request)
        if _outranks(tabled, folders, survey):
            return _overruling(with_unlisted(tabled, survey.tree), folders, survey)
        folders = _with_others_labelled(folders, tabled)
    if request.label_column != NONE and not benchmarks.recognise(folders.distinct("domain")):
        reasons = ((table.file, _disagreement(table, folders, survey)) for table in survey.labelling)
        for path, reason, *_ in [*survey.doubts, *(pair for pair in reasons if pair[1])]:
            raise LayoutError(
                f"{path}: {reason} If the classes are the folders ({listed(folders.distinct('label'))}), set "
                f"{option('label_column', NONE)}. {WRITE_A_MANIFEST}"
            )
    unused = [os.path.basename(table.file) for table in survey.labelling]
    return (
        folders.noting(f"The class folders give their labels, and not {listed(unused)}")
        if unused
        else folders
    )


def _keys(manifest: Manifest, role: str = "label") -> set[str]:
    return set(map(class_key, manifest.distinct(role)))


def _outranks(tabled: Manifest, folders: Manifest, survey: Survey) -> bool:
    classes, labels = _keys(folders), _keys(tabled)
    has_domains = folders.has("domain").any()
    adds_domains = tabled.has("domain").any() and not has_domains
    if not (folders.among("path", tabled["path"]) & folders.has("label")).any():  # it names other images
        if classes & labels and not adds_domains:
            return False
        if not classes & labels and folders.has("split").all():
            raise LayoutError(
                f"The folders in {survey.tree.root} have the classes {listed(folders.distinct('label'))}, "
                f"and the table of the other images has {listed(tabled.distinct('label'))}. Write the same "
                "names in both, or give the table's own path."
            )
    is_guessed = len(classes) > 1 and any(table.is_guessed for table in survey.lists)
    knows_more = adds_domains or not (has_domains or labels <= classes)
    return survey.request.chooses_rows or (knows_more and not is_guessed)


def _overruling(tabled: Manifest, folders: Manifest, survey: Survey) -> Manifest:
    """Says that folders which could be classes are not. If the user named the label column, they know."""
    known = _keys(tabled) | _keys(tabled, "domain")
    unused = [
        name for name in folders.distinct("label") if class_key(name) not in known and not is_filler(name)
    ]
    if len(unused) < 2 or survey.request.label_column:
        return tabled
    reason = f"the table gives the classes, and the folders ({listed(unused)}) do not. To use them, set "
    return tabled.warning(survey.tree.root, reason + option("label_column", NONE))


def _with_others_labelled(folders: Manifest, tabled: Manifest) -> Manifest:
    """The images outside the class folders take their labels from the table, if it has the same classes."""
    roles = ["label", "split", "group", "fault", *(["domain"] if _keys(folders, "domain") else [])]
    others = folders.where(~folders.has("label")).filled(tabled, *roles)
    if not others.has("label").any() or not _keys(folders) & _keys(tabled):
        return folders
    if "domain" in roles and (others.has("label") & ~others.has("domain")).any():
        raise LayoutError(
            f"Cannot tell the domain of every image in {listed(tabled.tables)}. Add a domain column."
        )
    line = f"The images outside the class folders are labelled by {listed(tabled.tables)}"
    return folders.where(folders.has("label")).plus(others).noting(line)


def _disagreement(table: Table, folders: Manifest, survey: Survey) -> str:
    """How a table's labels differ from the folders'. Other names for the same classes do not."""
    rows = sides.located(table, survey.tree.root, survey.request)
    pairs = collections.defaultdict(list)
    columns = rows["path"], first_filled(rows["label"], rows["fault"]), rows.looked_up("label", folders)
    for path, label, folder in zip(*map(strings, columns), strict=True):
        if label and folder:
            pairs[class_key(label), class_key(folder)].append((path, label))
    class_of = {key: key for key in _keys(folders) & _keys(rows) if not key.isdecimal()}
    differing = []
    for (label, folder), examples in sorted(pairs.items(), key=lambda pair: -len(pair[1])):
        if folder not in class_of.values():
            class_of.setdefault(label, folder)
        if class_of.get(label) != folder:
            differing += [
                f"{os.path.relpath(path, survey.tree.root)} is {typed!r}" for path, typed in examples
            ]
    if not differing:
        return ""
    how = f"{count(len(differing), 'image')} otherwise than the folders do ({listed(differing, 2)})"
    return f"it labels {how}. To use it, give its path."
