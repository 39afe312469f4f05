"""Recognises which level of a folder tree names domains and which names classes.

Levels that name neither (`train/`, `images/`) are dropped first. Domains are then the sibling folders whose
subfolders have names in common, however deep they lie: that is what tells a domain from a stray folder.
"""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dgjax.data.listing import Files, LayoutError, Listing, NoLabels, Problem, Row, merges
from dgjax.data.names import class_key, clean, is_filler, loose_key, part_of
from dgjax.data.readers.walk import Tree
from dgjax.runtime.words import count, listed

_EXPECTED = "Arrange the images as <domain>/<class>/<image>, or list them in a CSV of path, label and domain."
_DICOM = (".dcm", ".dicom", ".ima")
_PICTURES_UNREAD = (
    *(".nii", ".nii.gz", ".svs", ".ndpi", ".svg", ".pdf", ".eps", ".psd"),
    *(".cr2", ".nef", ".arw", ".dng", ".exr", ".jxl"),
)


class Place(NamedTuple):
    domain: str
    label: str
    part: str


@dataclasses.dataclass(eq=False)
class _Node:
    """A folder with images somewhere below it, or several such folders merged across a split level."""

    path: str
    held: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # (folder, part) of direct images
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)

    def folders(self) -> Iterator[tuple[str, str]]:
        yield from self.held
        for child in self.children.values():
            yield from child.folders()


def read_folders(tree: Tree) -> Listing:
    """Labels every image by the folders it lies in, and reports those that lie elsewhere."""
    top = _simplified(tree)
    domains = _find_domains(top, tree) or {"": _find_classes(top, tree)}
    labelled = _labelled(domains)
    _require_classes({place.label for place in labelled.values()}, tree)
    rows = [
        Row(domain, label, f"{folder}/{name}", part)
        for folder, (domain, label, part) in labelled.items()
        for name in tree.images[folder]
    ]
    strays = [_stray(tree, folder) for folder, _ in top.folders() if folder not in labelled]
    problems = [*tree.problems, *strays, *_other_pictures(tree, set(labelled))]
    problems += merges(tree.root, "domain", {name: clean(name) for name in domains})
    problems += merges(
        tree.root, "class", {name: clean(name) for node in domains.values() for name in node.children}
    )
    holder = os.path.basename(domains[""].path) if "" in domains else ""
    layout = f"folders, {_pattern(rows[0])}"
    listing = Listing(layout, Files(tree.root), rows, problems, "" if part_of(holder) else clean(holder))
    return listing.noting(*_repeats(tree, {folder for folder, _ in top.folders()}))


def _require_classes(classes: set[str], tree: Tree) -> None:
    parts = sorted(name for name in classes if part_of(name))
    if "train" in map(part_of, parts) and len(parts) > max(1, len(classes) / 2):
        raise NoLabels(
            f"The folders {listed(parts)} in {tree.root} are a split, and hold no class folders, so the "
            f"images have no labels. {_EXPECTED}"
        )


def _repeats(tree: Tree, seen: set[str]) -> list[str]:
    dropped = [folder for folder in tree.images if folder not in seen]
    return (
        [f"Left out, as a repeat of the training and validation parts: {listed(dropped, 3)}"]
        if dropped
        else []
    )


def places(names: Iterable[str]) -> dict[str, Place]:
    """What the folders of some files suggest. Without domains, the class is the folder's own name."""
    tree = Tree("", collections.defaultdict(list), [], [])
    for folder, _, name in (name.rpartition("/") for name in names):
        tree.images[folder].append(name)
    own = {folder: Place("", clean(folder.rpartition("/")[2]), "") for folder in tree.images}
    try:
        return own | _labelled(_find_domains(_simplified(tree), tree))
    except LayoutError:
        return own


def _labelled(domains: dict[str, _Node]) -> dict[str, Place]:
    return {
        folder: Place(clean(domain), clean(label), part)
        for domain, node in domains.items()
        for label, child in node.children.items()
        for folder, part in child.folders()
    }


def _simplified(tree: Tree) -> _Node:
    top = _Node("")
    for folder in tree.images:
        node = top
        for name in folder.split("/") if folder else ():
            node = node.children.setdefault(name, _Node(f"{node.path}/{name}".lstrip("/")))
        node.held.append((folder, ""))
    _drop_levels(top, set(_class_names(top)))
    return top


def _class_names(node: _Node) -> Iterator[str]:
    """Names that are certainly classes somewhere. DomainNet and others have a class called `train`."""
    if not all(map(part_of, node.children)):
        yield from (name for name, child in node.children.items() if child.held and not child.children)
    for child in node.children.values():
        yield from _class_names(child)


def _drop_levels(node: _Node, classes: set[str]) -> None:
    for child in node.children.values():
        _drop_levels(child, classes)
    parts = _split_level(node, classes)
    if "train" in parts.values():  # `full` repeats the images of train and validation
        node.children = {name: child for name, child in node.children.items() if parts.get(name) != "full"}
    lifted = [(node.children.pop(name), part) for name, part in parts.items() if name in node.children]
    if not parts and _has_filler(node):
        lifted = [(node.children.popitem()[1], "")]
    for child, part in lifted:
        _merge(node, child, "train" if part == "full" else part)


def _split_level(node: _Node, classes: set[str]) -> dict[str, str]:
    """The part that each subfolder holds, if the subfolders are a split."""
    parts = {name: part_of(name) for name in node.children if part_of(name)}
    deep = {name for name, child in node.children.items() if child.children}
    alone = len(parts) == len(node.children)
    if not deep:  # <class>/<split>/<image>
        return parts if node.path and alone and not set(parts) <= classes else {}
    # Loose images in another folder do not undo a split, but a domain beside `test` does.
    return parts if alone or (deep <= set(parts) and "train" in parts.values()) else {}


def _has_filler(node: _Node) -> bool:
    """Whether the only subfolder is `images/`, or repeats this folder's name as unpacking often does."""
    if len(node.children) != 1 or not node.path:
        return False
    ((name, child),) = node.children.items()
    repeats = loose_key(name) == loose_key(os.path.basename(node.path))
    return is_filler(name) or (repeats and bool(child.children))


def _merge(into: _Node, node: _Node, part: str) -> None:
    into.held += [(folder, own or part) for folder, own in node.held]
    for name, child in node.children.items():
        _merge(into.children.setdefault(name, _Node(child.path)), child, part)


def _agreeing(node: _Node) -> dict[str, _Node]:
    """The subfolders that have a subfolder's name in common with a sibling."""
    keys = {name: set(map(class_key, child.children)) for name, child in node.children.items()}
    seen = collections.Counter(key for own in keys.values() for key in own)
    return {name: node.children[name] for name, own in keys.items() if any(seen[key] > 1 for key in own)}


def _data_sets(node: _Node, tree: Tree) -> list[_Node]:
    """The topmost folders that hold domains. Classes that each have an `old/` beside their images do not."""
    if (agreeing := _agreeing(node)) and _mostly_nested(list(agreeing.values()), tree):
        return [node]
    return [found for child in node.children.values() for found in _data_sets(child, tree)]


def _find_domains(top: _Node, tree: Tree) -> dict[str, _Node]:
    found = _data_sets(top, tree)
    if len(found) > 1:
        raise LayoutError(
            f"{tree.root} holds several data sets: {listed(node.path for node in found)}. "
            "Give the path of one."
        )
    domains = _agreeing(found[0]) if found else {}
    classes = [child for domain in domains.values() for child in domain.children.values()]
    if any(map(_agreeing, domains.values())) and _mostly_nested(classes, tree):
        example = next(
            folder for node in classes for child in node.children.values() for folder, _ in child.folders()
        )
        raise LayoutError(
            f"{tree.root} has more levels of folders than domain and class, as in {example}, and any pair "
            f"could be meant. Give the path of one data set. Otherwise: {_EXPECTED}"
        )
    return domains


def _find_classes(node: _Node, tree: Tree) -> _Node:
    """The folder that holds the classes, in data with one domain or no domain labels."""
    children = list(node.children.values())
    if not children:
        raise NoLabels(
            f"The images in {tree.root} are not in class folders, so they have no labels. {_EXPECTED}"
        )
    if not _mostly_nested(children, tree):
        return node
    if len(children) == 1:
        return _find_classes(children[0], tree)
    content = (
        f"{name} ({listed(child.children, 3) or 'images only'})" for name, child in node.children.items()
    )
    raise LayoutError(
        f"Cannot tell domains from classes in {os.path.join(tree.root, node.path)}: its folders have no "
        f"subfolder name in common: {listed(content)}. If they are domains, give each class the same name in "
        f"all of them. Otherwise: {_EXPECTED}"
    )


def _mostly_nested(nodes: list[_Node], tree: Tree) -> bool:
    direct = sum(len(tree.images[folder]) for node in nodes for folder, _ in node.held)
    return 2 * direct <= sum(len(tree.images[folder]) for node in nodes for folder, _ in node.folders())


def _stray(tree: Tree, folder: str) -> Problem:
    names = tree.images[folder]
    reason = (
        f"left out: {count(len(names), 'image')} outside the class folders of any domain ({listed(names, 3)})"
    )
    return Problem(os.path.normpath(os.path.join(tree.root, folder)), reason)


def _other_pictures(tree: Tree, class_folders: set[str]) -> list[Problem]:
    return [
        Problem(os.path.join(tree.root, path), f"left out: convert this {kind} file to PNG or JPEG to use it")
        for path, kind in unread_pictures(tree).items()
        if os.path.dirname(path) in class_folders
    ]


def unread_pictures(tree: Tree) -> dict[str, str]:
    """The format of each file that a person may have meant as an example, unlike a note or an annotation."""
    kinds = {}
    for path in tree.others:
        if path.lower().endswith(_PICTURES_UNREAD):
            kinds[path] = os.path.splitext(path.removesuffix(".gz"))[1][1:].upper()
        elif path.lower().endswith(_DICOM) or _starts_as_dicom(os.path.join(tree.root, path)):
            kinds[path] = "DICOM"
    return kinds


def _starts_as_dicom(file: str) -> bool:
    """Scanners name these with no extension, or with numbers alone."""
    if os.path.splitext(file)[1][1:2].isalpha() or not os.access(file, os.R_OK):
        return False
    with open(file, "rb") as opened:
        return opened.read(132)[128:] == b"DICM"


def _pattern(row: Row) -> str:
    """A row's path with the role of each level in place of its name."""
    levels = [clean(name) for name in row.name.split("/")[:-1]]
    for name, role in ((row.label, "<class>"), (row.domain, "<domain>")):
        if name in levels:
            levels[len(levels) - 1 - levels[::-1].index(name)] = role
    return "/".join([*("<split>" if row.part and part_of(name) else name for name in levels), "<image>"])
