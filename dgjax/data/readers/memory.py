"""Lists the images that a program gives: arrays, PIL images, files, or other manifests."""

import functools
import os
import pathlib
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dgjax.data import arrays
from dgjax.data.manifest import Manifest, Store, first_filled, strings
from dgjax.data.names import clean, guarded, spellings
from dgjax.data.readers.walk import find_images
from dgjax.errors import DataError
from dgjax.runtime.words import listed


def store_of(readers: Mapping[str, Callable[[], bytes]]) -> Store:
    return Store("", read=lambda path: readers[path](), stamp=lambda path: "")


def read_given(
    images: Any, pixel_range: str | None, labels: Any, classes: Any = None, **others: Any
) -> Manifest:
    """A label that is a number is a place among `classes`. Without labels, folders give their files."""
    columns = {what[:-1]: _names(values, what) for what, values in others.items() if values is not None}
    if labels is not None:
        columns["label"] = _names(labels, "labels", classes)
    is_grey_batch = (
        len(getattr(images, "shape", ())) == 3 and len(images) == len(columns.get("label", "")) > 1
    )
    given = list(images if is_grey_batch else arrays.items(images))
    if labels is None:
        given = [each for item in given for each in (find_images(item) if arrays.is_path(item) else [item])]
    if not given:
        raise DataError("There are no images. Give files, folders that hold some, PIL images or arrays.")
    for role in (role for role in columns if len(columns[role]) != len(given)):
        raise DataError(
            f"There are {len(given)} images, {len(columns[role])} {role}s. Give the same number of each."
        )
    paths = [os.fspath(each) if arrays.is_path(each) else f"images[{i}]" for i, each in enumerate(given)]
    readers = {path: _reader(each, path, pixel_range) for path, each in zip(paths, given, strict=True)}
    manifest = Manifest.of("given in memory", store_of(readers), paths, keeps_order=True, **columns)
    return manifest.renaming("label", {name: guarded(name) for name in classes or ()})


def _reader(image: Any, name: str, pixel_range: str | None) -> Callable[[], bytes]:
    if arrays.is_path(image):
        return pathlib.Path(image).expanduser().absolute().read_bytes
    content = arrays.content(image, name, pixel_range)
    return lambda: content


def read_several(manifests: Sequence[Manifest]) -> Manifest:
    """Each keeps its domains, or else is one."""
    readers: dict[str, Callable[[], bytes]] = {}
    parts = []
    for each in manifests:
        shown = {path: each.store.shown(path) for path in strings(each["path"])}
        readers |= {shown[path]: functools.partial(each.store.read, path) for path in shown}
        parts.append(each.renaming("path", shown).replace(domain=first_filled(each["domain"], each.holder)))
    layout = "; ".join(each.layout[0] for each in manifests)
    tables = tuple(file for each in manifests for file in each.tables)
    return Manifest.of(layout, store_of(readers), [], tables=tables).plus(*parts)


def class_table(classes: Any, labels: Any) -> tuple[str, ...]:
    """The user's classes, checked so that `labels` mean the same to the model as they do here."""
    table = tuple(clean(str(name)) for name in _values(classes))
    missing = not all(isinstance(name, str | int) for name in _values(classes))
    if missing or not table or "" in table or len(set(spellings([table]).values())) < len(table):
        raise DataError(f"classes must name each class once, and they are: {listed(table, 20)}.")
    are_places = table == tuple(map(str, range(len(table))))
    if _are_numbers(_values(labels)) and all(map(str.isdecimal, table)) and not are_places:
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
