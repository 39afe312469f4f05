"""Lists the images that a program gives: arrays, PIL images, files, or other manifests."""

import dataclasses
import functools
import os
import pathlib
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dgjax.data import arrays
from dgjax.data.images import hash_bytes
from dgjax.data.manifest import Manifest, first_filled, strings
from dgjax.data.names import clean, guarded, spellings
from dgjax.data.readers.walk import find_images
from dgjax.data.request import Request
from dgjax.errors import DataError
from dgjax.runtime.words import listed


@dataclasses.dataclass(frozen=True)
class Given:
    """The store of images that lie in no one folder."""

    readers: Mapping[str, Callable[[], bytes]]
    root: str = ""  # with one, the images are known by their bytes, and are opened only once

    def shown(self, path: str) -> str:
        return path

    def read(self, path: str) -> bytes:
        return self.readers[path]()

    def stamp(self, path: str) -> str:
        return str(hash_bytes(self.read(path))) if self.root else ""


def read_given(
    images: Any, request: Request, labels: Any, domains: Any, groups: Any, classes: Sequence[str] | None
) -> Manifest:
    """A label that is a number is a place among `classes`. Without labels, folders give their files."""
    names = None if labels is None else _names(labels, "labels", classes)
    is_grey_batch = len(getattr(images, "shape", ())) == 3 and len(images) == len(names or ()) > 1
    given = list(images if is_grey_batch else arrays.items(images))
    if names is None:
        given = [each for item in given for each in (find_images(item) if arrays.is_path(item) else [item])]
    if not given:
        raise DataError("There are no images. Give files, folders that hold some, PIL images or arrays.")
    paths = [os.fspath(each) if arrays.is_path(each) else f"images[{i}]" for i, each in enumerate(given)]
    readers = {
        path: _reader(each, path, request.pixel_range) for path, each in zip(paths, given, strict=True)
    }
    manifest = Manifest.of("given in memory", Given(readers), paths).replace(
        holder="images", keeps_order=True
    )
    for role, values in {"label": names, "domain": domains, "group": groups}.items():
        if values is not None:
            column = values if role == "label" else _names(values, f"{role}s")
            if len(column) != len(given):
                raise DataError(
                    f"There are {len(given)} images, {len(column)} {role}s. Give the same number of each."
                )
            manifest = manifest.replace(**{role: column})
    return manifest.renaming("label", lambda name: guarded(name) if name in (classes or ()) else name)


def _reader(image: Any, name: str, pixel_range: str | None) -> Callable[[], bytes]:
    if arrays.is_path(image):
        return pathlib.Path(image).expanduser().absolute().read_bytes
    content = arrays.content(image, name, pixel_range)
    return lambda: content


def read_several(manifests: Sequence[Manifest]) -> Manifest:
    """Each keeps its domains, or else is one."""
    readers: dict[str, Callable[[], bytes]] = {}
    parts = []
    for manifest in manifests:
        own = {
            manifest.store.shown(path): functools.partial(manifest.store.read, path)
            for path in strings(manifest["path"])
        }
        readers |= own
        manifest = manifest.renaming("path", manifest.store.shown)
        parts.append(manifest.replace(domain=first_filled(manifest["domain"], manifest.holder)))
    layout = "; ".join(manifest.layout[0] for manifest in manifests)
    return (
        Manifest.of(layout, Given(readers), [])
        .replace(tables=tuple(file for each in parts for file in each.tables))
        .plus(*parts)
    )


def class_table(classes: Any, labels: Any) -> tuple[str, ...]:
    """The user's classes, checked so that `labels` mean the same to the model as they do here."""
    table = tuple(clean(str(name)) for name in _values(classes))
    missing = not all(isinstance(name, str | int) for name in _values(classes))
    if missing or not table or "" in table or len(set(spellings([table]).values())) < len(table):
        raise DataError(f"classes must name each class once, and they are: {listed(table, 20)}.")
    if (
        _are_numbers(_values(labels))
        and all(map(str.isdecimal, table))
        and table != tuple(map(str, range(len(table))))
    ):
        raise DataError(
            f"The classes are numbers ({listed(table)}), so a label such as 1 could be a class or a place "
            "among them. Give the classes themselves as labels, np.array(classes)[labels], and no classes."
        )
    return table


def _values(given: Any) -> list[Any]:
    """Python's own values, each of the type that it had: NumPy would turn a NaN among names into "nan"."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]


def _are_numbers(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(each, int) for each in values)


def _names(given: Any, what: str, classes: Sequence[str] | None = None) -> list[str]:
    values = _values(given)
    for i, value in enumerate(values):
        # An array of texts holds a NaN as "nan", which is a name only if the classes say so.
        is_nan = isinstance(value, str) and value == "nan" and value not in (classes or ())
        if not isinstance(value, str | int) or is_nan or not clean(str(value)):
            raise DataError(
                f"{what} must hold one name or whole number for each image, with none missing, and "
                f"{what}[{i}] is {reprlib.repr(value)}."
            )
    if classes is None or not _are_numbers(values):
        return [clean(str(value)) for value in values]
    if min(values) < 0 or max(values) >= len(classes):
        raise DataError(
            f"{what} run from {min(values)} to {max(values)}, but there are {len(classes)} classes."
        )
    return [clean(str(classes[number])) for number in values]
