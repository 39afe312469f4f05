"""Recognises which level of a folder tree names domains and which names classes.

Levels that name neither (`train/`, `images/`) are dropped first. Domains are then the sibling folders whose
subfolders have names in common, however deep they lie: that is what tells a domain from a stray folder.
"""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dgjax.data import class_map
from dgjax.data.manifest import Manifest, Store, texts
from dgjax.data.names import cell_key, class_key, clean, is_filler, loose_key, part_of, similar
from dgjax.data.problems import WRITE_A_MANIFEST, LayoutError, NoLabels, Problem
from dgjax.data.readers.walk import Tree, unread_pictures
from dgjax.data.request import Request
from dgjax.runtime.words import listed

_EXPECTED = f"Arrange the images as <domain>/<class>/<image>, or label them in a table. {WRITE_A_MANIFEST}"
_GROUP = re.compile(r"(patient|case|lesion|slide|wsi|video|vid|clip|sequence|seq)[-_ ]?[a-z]?\d", re.I)
_VISIT = re.compile(r"(study|series|visit|scan)[-_ ]?\d|frames|tiles|patches|images", re.I)

Key = Callable[[str], str]  # equal for two names of one class


class Place(NamedTuple):
    domain: str = ""
    label: str = ""
    split: str = ""


class _Held(NamedTuple):
    folder: str
    images: int
    split: str = ""


@dataclasses.dataclass(eq=False)
class _Node:
    """A folder with images somewhere below it, or several such folders merged across a split level."""

    path: str
    held: list[_Held] = dataclasses.field(default_factory=list)  # the images directly in it
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)

    def below(self) -> Iterator[_Held]:
        yield from self.held
        for child in self.children.values():
            yield from child.below()


def every_image(tree: Tree) -> Manifest:
    paths = [
        start + name
        for folder in tree.images
        for start in [tree.path(folder)]
        for name in tree.images[folder]
    ]
    return Manifest.of("images without labels", Store(tree.root), paths).noting(problems=tree.problems)


def with_unlisted(tabled: Manifest, tree: Tree) -> Manifest:
    """With the images that no table names, which get no label."""
    every = every_image(tree)
    return tabled.plus(every.where(~every.among("path", tabled["path"])))


def class_folders(tree: Tree, request: Request) -> Manifest | None:
    """The images as their folders label them, if they do."""
    if request.labels == "site":
        return read_folders(tree, request) if _look_like_classes(tree, request) else None
    with contextlib.suppress(LayoutError):
        return read_folders(tree, request) if request.labels != "ignored" else None
    return None


def _look_like_classes(tree: Tree, request: Request) -> bool:
    """A site's folders may as well be days or cameras, such as `day1`."""
    known = [*request.classes, *request.renames]
    levels = {class_key(name) for folder in tree.images for name in folder.split("/")}
    names = {
        name for name in map(os.path.basename, tree.images) if not is_filler(name) and not part_of(name)
    } - {""}
    is_numbered = any(not name.isdecimal() and re.search(r"\d", name) for name in names)
    is_as_many = len(names) == len(request.classes) and not is_numbered
    return is_as_many or any(class_key(name) in levels or similar(name, names) for name in known)


def _placed(rows: Manifest, places: Sequence[Place], owners: np.ndarray) -> Manifest:
    """`owners` has each row's place."""
    columns = zip(Place._fields, zip(*places, strict=True), strict=True)
    return rows.replace(**{role: texts(values).take(owners) for role, values in columns})


def read_folders(tree: Tree, request: Request) -> Manifest:
    """Labels every image by the folders it lies in. Those that lie elsewhere get no label."""
    sizes = {folder: len(names) for folder, names in tree.images.items()}
    top = _simplified(sizes)
    domains = _find_domains(top, tree.root, _key(request)) or {"": _find_classes(top, tree.root)}
    places = {held.folder: Place(split=held.split) for held in top.below()} | _places(domains)
    classes = {place.label for place in places.values()} - {""}
    parts = sorted(filter(part_of, classes))
    if "train" in map(part_of, parts) and len(parts) > max(1, len(classes) / 2):
        raise NoLabels(
            f"The folders {listed(parts)} in {tree.root} are a split, with no class folders. {_EXPECTED}"
        )

    manifest = every_image(tree._replace(images={folder: tree.images[folder] for folder in places}))
    manifest = _placed(
        manifest, [*places.values()], np.repeat(range(len(places)), [sizes[each] for each in places])
    )
    example = next(folder for folder, place in places.items() if place.label)
    holder = clean(os.path.basename(domains[""].path)) if "" in domains else ""
    layout = f"folders, {_pattern(example, places[example])}"
    manifest = manifest.replace(layout=(layout,), holder="" if part_of(holder) else holder)
    if repeats := sorted(sizes.keys() - places.keys()):
        manifest = manifest.noting(f"Left out, as a repeat of the other parts: {listed(repeats, 3)}")
    unread = [(path, kind) for path, kind in unread_pictures(tree).items() if os.path.dirname(path) in places]
    reason = "left out: convert this {} file to PNG or JPEG to use it"
    return manifest.noting(
        problems=[Problem(f"{tree.root}/{path}", reason.format(kind)) for path, kind in unread]
    )


def what_folders_say(rows: Manifest, root: str, request: Request) -> Manifest:
    """Some rows as their paths label them. Without domains, a class is a folder's own name."""
    folders, owners = rows.replace(path=rows.folders_and_names()[0]).numbered("path")
    folders = [f"{folder}/".removeprefix(f"{root}/").strip("/") for folder in folders]
    places = {folder: Place(label=clean(os.path.basename(folder))) for folder in folders}
    top = _simplified(dict(zip(folders, np.bincount(owners), strict=True)))
    with contextlib.suppress(LayoutError):  # lists need no folders
        found = _places(_find_domains(top, root, _key(request)))
        places |= {folder: place for folder, place in found.items() if place.label}
    return _placed(rows, [places[folder] for folder in folders], owners)


def _key(request: Request) -> Key:
    """The class map may be all that shows which folders of two domains are one class."""
    return lambda name: class_key(request.renames_by_key.get(cell_key(name)) or name)


def _places(domains: Mapping[str, _Node]) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for domain, node in domains.items():
        places |= {held.folder: Place(domain, "", held.split) for held in node.held}
        for label, child in node.children.items():
            places |= {held.folder: Place(domain, clean(label), held.split) for held in child.below()}
    return places


def _simplified(sizes: Mapping[str, int]) -> _Node:
    top = _Node("")
    for folder, size in sizes.items():
        node = top
        for name in folder.split("/") if folder else ():
            node = node.children.setdefault(name, _Node(f"{node.path}/{name}".lstrip("/")))
        node.held.append(_Held(folder, size))
    _drop_levels(top, set(_class_names(top)))
    return top


def _class_names(node: _Node) -> Iterator[str]:
    """Names that are certainly classes somewhere. DomainNet and others have a class called `train`."""
    if not all(map(part_of, node.children)):
        yield from (name for name, child in node.children.items() if child.held and not child.children)
    for child in node.children.values():
        yield from _class_names(child)


def _drop_levels(node: _Node, classes: set[str]) -> None:
    if node.path and _holds_groups(node):
        node.held, node.children = list(node.below()), {}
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


def _holds_groups(node: _Node) -> bool:
    """Whether the subfolders are patients or clips, with no class folders in them."""
    inner = (name for child in node.children.values() for name in child.children)
    return all(map(_GROUP.match, node.children)) and all(map(_VISIT.match, inner))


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
    into.held += [held._replace(split=held.split or part) for held in node.held]
    for name, child in node.children.items():
        _merge(into.children.setdefault(name, _Node(child.path)), child, part)


def _agreeing(node: _Node, key: Key) -> dict[str, _Node]:
    """The subfolders that have a subfolder's name in common with a sibling."""
    keys = {name: set(map(key, child.children)) for name, child in node.children.items()}
    seen = collections.Counter(each for own in keys.values() for each in own)
    return {name: node.children[name] for name, own in keys.items() if any(seen[each] > 1 for each in own)}


def _data_sets(node: _Node, key: Key) -> list[_Node]:
    """The topmost folders that hold domains. Classes that each have an `old/` beside their images do not."""
    if (agreeing := _agreeing(node, key)) and _mostly_nested(list(agreeing.values())):
        return [node]
    return [found for child in node.children.values() for found in _data_sets(child, key)]


def _find_domains(top: _Node, root: str, key: Key) -> dict[str, _Node]:
    found = _data_sets(top, key)
    if len(found) > 1:
        raise LayoutError(
            f"{root} holds several data sets: {listed(node.path for node in found)}. Give the path of one."
        )
    if not found:
        return {}
    domains = _agreeing(found[0], key)
    classes = [child for domain in domains.values() for child in domain.children.values()]
    if any(_agreeing(domain, key) for domain in domains.values()) and _mostly_nested(classes):
        example = next(child.path for node in classes for child in node.children.values())
        raise LayoutError(
            f"{root} has more levels of folders than domain and class, as in {example}, and any pair could "
            f"be meant. Give the path of one data set. Otherwise: {_EXPECTED}"
        )
    names = {name for domain in domains.values() for name in domain.children}
    rest = {name: node for name, node in found[0].children.items() if name not in domains}
    # Most classes of another domain may have other names, for the class map to mend.
    alike = {
        name: [bool(similar(each, names)) for each in [*node.children][:20]] for name, node in rest.items()
    }
    return domains | {name: node for name, node in rest.items() if 2 * sum(alike[name]) > len(alike[name])}


def _find_classes(node: _Node, root: str) -> _Node:
    """The folder that holds the classes, in data with one domain or no domain labels."""
    children = list(node.children.values())
    if not children:
        raise NoLabels(f"The images in {root} are not in class folders, so they have no labels. {_EXPECTED}")
    if not _mostly_nested(children):
        return node
    if len(children) == 1:
        return _find_classes(children[0], root)
    content = (f"{name} ({listed(child.children, 3)})" for name, child in node.children.items())
    names = [name for child in children[1:] for name in child.children]
    renames = {name: meant for name in names[:100] if (meant := similar(name, children[0].children))}
    raise LayoutError(
        f"Cannot tell domains from classes in {os.path.join(root, node.path)}: its folders have no subfolder "
        f"name in common: {listed(content)}. If they are domains, give each class one name with "
        f"{class_map.flag(renames or {'OLD': 'NEW'})}. Otherwise: {_EXPECTED}"
    )


def _mostly_nested(nodes: Sequence[_Node]) -> bool:
    direct = sum(held.images for node in nodes for held in node.held)
    return 2 * direct <= sum(held.images for node in nodes for held in node.below())


def _pattern(folder: str, place: Place) -> str:
    """An image's path with the role of each level in place of its name."""
    levels = [clean(name) for name in folder.split("/")]
    for name, role in ((place.label, "<class>"), (clean(place.domain), "<domain>")):
        if name in levels:
            levels[len(levels) - 1 - levels[::-1].index(name)] = role
    return "/".join([*("<split>" if place.split and part_of(name) else name for name in levels), "<image>"])
