"""Decides between the labels that folders give and those in the tables that lie among them."""

import collections
import os
from collections.abc import Iterable

from dgjax.data import benchmarks
from dgjax.data.listing import Listing, Notes, Problem, Row
from dgjax.data.names import class_key, clean, is_filler, part_of
from dgjax.data.readers.columns import NONE, TableOptions, option
from dgjax.data.readers.lists import read_lists
from dgjax.data.readers.mentions import Mentions, normal
from dgjax.data.readers.survey import Survey
from dgjax.data.readers.tables import GUESSED, read_entries
from dgjax.data.readers.walk import Tree
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed


def has_domains(listing: Listing | None) -> bool:
    return listing is not None and bool(listing.rows[0].domain)


def folders_and_tables(folders: Listing, tables: Survey, images: Mentions, options: TableOptions) -> Listing:
    """A table that knows more, or whose columns were named, gives the labels. It may also add images.

    The folders give them only if no file says otherwise.
    """
    tree = images.tree
    # A table that gives no rows here can still use the options that say how to read its groups.
    served = {"path_column", "group_column", "encoding"} if tables.grouping or tables.beside else set()
    if not tables.lists and not served.issuperset(options.given):
        raise no_table(tree, tables, options)
    chosen = None
    if tables.lists and (options.label_column != NONE or options.choose_rows):
        chosen = _with_tables(folders, tables, tree, options)
    if chosen and chosen.store is not folders.store:
        return chosen.noting(problems=tables.unused)
    files = [*tables.lists, *tables.beside]
    if options.label_column != NONE and not benchmarks.recognise({row.domain for row in folders.rows}):
        doubts = [*tables.unclear, *tables.unread]
        reasons = {file: _disagreement(file, folders, images, options) for file in files}
        doubts += [Problem(file, reason) for file, reason in reasons.items() if reason]
        if doubts:
            raise DataError(
                f"{doubts[0].path}: {doubts[0].reason} If the classes are the folders "
                f"({listed(_classes(folders))}), set {option('label_column', NONE)}."
            )
    if files and not chosen:
        folders = folders.noting(
            f"The labels come from the folders, not from {listed(map(os.path.basename, files))}"
        )
    return (chosen or folders).noting(problems=tables.unused)


def _disagreement(file: str, folders: Listing, images: Mentions, options: TableOptions) -> str:
    """How a table's labels differ from the folders'. Other names for the same classes do not."""
    folder_of = {row.name: class_key(row.label) for row in folders.rows}
    pairs = collections.defaultdict(list)
    for entry in read_entries(file, options, Notes()):
        found = images.find(normal(entry.path), file, [entry.domain or "", entry.split, entry.label])
        meant = {folder_of.get(name) for name in found}
        label = entry.label or entry.fault
        if label and len(meant) == 1 and None not in meant:
            pairs[class_key(label), folder_of[found[0]]].append(f"{found[0]} is {label!r}")
    classes = set(folder_of.values())
    class_of = {label: label for label, _ in pairs if label in classes and not label.isdecimal()}
    differing = []
    for (label, folder), examples in sorted(pairs.items(), key=lambda pair: -len(pair[1])):
        if folder not in class_of.values():
            class_of.setdefault(label, folder)
        if class_of.get(label) != folder:
            differing += examples
    if not differing:
        return ""
    return (
        f"it labels {count(len(differing), 'image')} otherwise than the folders do ({listed(differing, 2)}). "
        "To use it, give its path."
    )


def no_table(tree: Tree, tables: Survey, options: TableOptions) -> DataError:
    """The error for a folder in which a table is needed, and none can be read."""
    if reasons := [
        f"{path}: {reason}" for path, reason, *_ in (*tables.unclear, *tables.unread, *tables.others)
    ]:
        return DataError(listed(reasons, 3, "\n"))
    return DataError(f"{tree.root} holds no table of images, so {listed(options.given)} would do nothing.")


def with_unlisted(tabled: Listing, tree: Tree) -> Listing:
    """Names the images that no table does, since nobody chose these tables."""
    named = {*_files(tabled, tabled.rows), *(os.path.normpath(problem.path) for problem in tabled.problems)}
    problems = list(tree.problems)
    for folder, names in tree.images.items():
        path = os.path.normpath(os.path.join(tree.root, folder))
        if rest := [name for name in names if os.path.join(path, name) not in named]:
            reason = f"left out: {count(len(rest), 'image')} that no table names ({listed(rest, 3)})"
            problems.append(Problem(path, reason))
    return tabled.noting(problems=problems)


def _with_tables(folders: Listing, tables: Survey, tree: Tree, options: TableOptions) -> Listing | None:
    """Beside folders of domains and classes, tables matter only to images outside them."""
    optional = has_domains(folders) and not options.choose_rows
    if optional and len(folders.rows) == sum(map(len, tree.images.values())):
        return None
    try:
        tabled = read_lists(tables.lists, [tree.root], options)
    except DataError:
        if not optional:
            raise
        return None
    return _choose(folders, tabled, tree, options)


def _choose(folders: Listing, tabled: Listing, tree: Tree, options: TableOptions) -> Listing | None:
    """The table, or the folders with what it adds. None if it adds nothing."""
    in_folders = set(_files(folders, folders.rows))
    files = zip(_files(tabled, tabled.rows), tabled.rows, strict=True)
    extra = [row._replace(name=os.path.relpath(f, tree.root)) for f, row in files if f not in in_folders]
    extra = [row for row in extra if not has_domains(folders) or os.path.dirname(row.name) in tree.images]
    classes, labels = (set(map(class_key, _classes(each))) for each in (folders, tabled))
    apart = len(extra) == len(tabled.rows)
    if apart and not classes & labels and all(row.part for row in folders.rows):
        raise DataError(
            f"The folders in {tree.root} have the classes {listed(_classes(folders))}, and the table of "
            f"the other images has {listed(_classes(tabled))}. Write the same names in both, or give the "
            "table's own path."
        )
    knows_more = not has_domains(folders) and (has_domains(tabled) or not labels <= classes)
    if len(classes) > 1 and any(GUESSED in problem.reason for problem in tabled.problems):
        knows_more = False  # a column of unknown meaning does not overrule class folders
    only_adds = apart and classes & labels and has_domains(folders) >= has_domains(tabled)
    if (knows_more or options.choose_rows) and not only_adds:
        return _overruling(folders, with_unlisted(tabled, tree), tree, options)
    return _joined(folders, tabled, extra, tree) if extra and classes & labels else None


def _overruling(folders: Listing, tabled: Listing, tree: Tree, options: TableOptions) -> Listing:
    """Says that folders which could be classes are not. If the user named the label column, they know."""
    known = {class_key(name) for row in tabled.rows for name in (row.label, row.domain)}
    unused = [name for name in _classes(folders) if class_key(name) not in known and not is_filler(name)]
    if len(unused) < 2:
        return tabled
    if options.label_column:
        return tabled.noting(f"The folders are not taken as classes: {listed(unused)}")
    reason = f"the table gives the classes, and the folders ({listed(unused)}) do not. To use them, set "
    return tabled.noting(problems=[Problem(tree.root, reason + option("label_column", NONE))])


def _joined(folders: Listing, tabled: Listing, extra: list[Row], tree: Tree) -> Listing:
    domains = {row.domain for row in folders.rows}
    rows = [_placed(row, domains, tabled) for row in extra]
    both = Listing(folders.layout, folders.store, folders.rows + rows, tabled.problems, folders.holder)
    line = f"{count(len(rows), 'image')} outside the class folders are labelled by {tabled.layout}"
    return with_unlisted(both, tree).noting(line)


def _placed(row: Row, domains: set[str], tabled: Listing) -> Row:
    """Fills in a domain and a part that the table left to the image's folders."""
    levels = [clean(level) for level in row.name.split("/")[:-1]]
    part = row.part or next(filter(None, map(part_of, levels)), "").replace("full", "train")
    if domains == {""}:
        return row._replace(part=part)
    known = (level for level in levels if level in domains or level == tabled.holder)
    if domain := row.domain or next(known, ""):
        return row._replace(domain=domain, part=part)
    raise DataError(
        f"Cannot tell which domain {row.name} is from: the folders have {listed(sorted(domains))}. Add a "
        f"domain column to its table, or set {option('domain_column')}."
    )


def _files(listing: Listing, rows: Iterable[Row]) -> list[str]:
    return [os.path.normpath(os.path.join(listing.store.root, row.name)) for row in rows]


def _classes(listing: Listing) -> list[str]:
    return sorted({row.label for row in listing.rows})
