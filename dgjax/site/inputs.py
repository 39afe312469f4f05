"""The images of a new site, with their labels if they have any. No label is passed over in silence."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dgjax.data import Images, arrays, load
from dgjax.data.images import join, with_range
from dgjax.data.manifest import Manifest, first_filled, strings, texts
from dgjax.data.names import is_filler, loose_key, part_of, plain_value
from dgjax.data.readers.tables import TABLE_SUFFIXES, read_table
from dgjax.data.request import Request
from dgjax.errors import ConfigError, DataError
from dgjax.inference import prediction
from dgjax.model import Model
from dgjax.runtime.console import log
from dgjax.site import classes

MOST_UNLABELLED = 2000
MOST_SITES = 8  # more subfolders than these are days or cases
MOST_PICKED = 1000
WITHOUT_LABELS = "To adapt without labels, pass --method=unlabelled."


class Site(NamedTuple):
    labelled: Images
    others: Images  # without labels, and at most `MOST_UNLABELLED` of them
    skipped: int = 0  # rows of pick's tables that have no label, before the last one that has


def read_sites(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    labelled: bool = True,
    new_classes: Sequence[str] = (),
    **options: Any,
) -> list[Site]:
    """One for each domain. Their classes are the model's, and then any new ones.

    `labels` is tables that label some images of a folder, or the class of each image.
    """
    has_tables = _are_tables(labels)
    if has_tables and options.get("lists"):
        raise ConfigError("Give the labels either after the site's folder or as --lists, and not both.")
    options |= {"pixel_range": model.spec.pixel_range} | ({"lists": labels} if has_tables else {})
    request = Request.of(options, labels="site" if labelled else "ignored", classes=model.spec.classes)
    request = classes.allowing(request, [new_classes] if isinstance(new_classes, str) else new_classes)
    if loaded := load.already_loaded(images):
        sets = [with_range(each, model.spec.pixel_range) for each in loaded]
        return _sites(load.with_classes(sets, request) if labelled else sets, request)

    manifest = load.read(images, request, None if has_tables else labels)
    if request.lists and labelled and not manifest.has("label").any():
        raise DataError(
            f"No image has a label. Fill in the table's label column, and save it. {WITHOUT_LABELS}"
        )
    sets = load.whole(_sample(_with_sites(manifest) if labelled and manifest.tables else manifest), request)
    for each in sets:
        prediction.require_visible(model, each)
    first, *rest = _sites(sets, request)
    return [first._replace(skipped=sum(_skipped(file, request) for file in manifest.tables)), *rest]


def _are_tables(labels: Any) -> bool:
    """As opposed to the class of each image."""
    given = labels if isinstance(labels, list | tuple) else [labels]
    is_table = (isinstance(each, os.PathLike) or str(each).lower().endswith(TABLE_SUFFIXES) for each in given)
    return bool(given) and all(map(arrays.is_path, given)) and all(is_table)


def _with_sites(manifest: Manifest) -> Manifest:
    """An image with no domain has its top subfolder's. With no domains, a few subfolders are the sites."""
    start = f"{manifest.store.root}/"
    tops = [os.path.dirname(path.removeprefix(start)).partition("/")[0] for path in strings(manifest["path"])]
    site_of = {top: name for top, name in zip(tops, strings(manifest["domain"]), strict=True) if name}
    taken = set(map(loose_key, [*manifest.distinct("label"), *manifest.distinct("group"), ""]))
    are_sites = not any(loose_key(top) in taken or is_filler(top) or part_of(top) for top in set(tops))
    if not site_of and are_sites and 1 < len(set(tops)) <= MOST_SITES:
        return manifest.replace(domain=tops)
    otherwise = next(iter(site_of.values()), "")
    sites = texts([site_of.get(top, otherwise) for top in tops])
    return manifest.replace(domain=first_filled(manifest["domain"], sites))


def _sample(manifest: Manifest) -> Manifest:
    """All labelled rows and some others."""
    kept = manifest.has("label") | manifest.has("fault")
    others = np.flatnonzero(~kept)
    if len(others) > MOST_UNLABELLED:
        log.info("Using %d of the %d unlabelled images, drawn at random.", MOST_UNLABELLED, len(others))
    kept[np.random.default_rng(0).permutation(others)[:MOST_UNLABELLED]] = True
    return manifest.where(kept)


def _sites(sets: Sequence[Images], request: Request) -> list[Site]:
    every = join(sets)
    if request.labels == "ignored":
        return [Site(every.take([]), every)]
    has_label = np.array(list(map(bool, every.classes)))[every.labels]
    labelled = classes.matched(every.take(has_label), request.classes, request)
    others = dataclasses.replace(every, classes=labelled.classes, labels=np.zeros_like(every.labels))
    owners = np.repeat([each.name for each in sets], [len(each) for each in sets])
    names = dict.fromkeys(each.name for each in sets)
    halves = {
        name: (labelled.take(owners[has_label] == name), others.take(~has_label & (owners == name)))
        for name in names
    }
    return [Site(own.named(name), rest.named(name)) for name, (own, rest) in halves.items()]


def _skipped(file: str, request: Request) -> int:
    """The rows of a table from `pick` that are missing or have no answer, before the last one that has."""
    table = read_table(file, request)
    columns = {loose_key(name): cells for name, cells in table.columns.items()}
    if "label" not in table.roles or not ("suggestion" in columns or list(columns)[:2] == ["number", "path"]):
        return 0
    places = [str(place) for place in range(1, len(table.lines) + 1)]
    numbers = map(plain_value, strings(columns["number"])) if "number" in columns else places
    rows = zip(numbers, strings(table.cells("label")), strict=True)
    answered = {
        int(number) for number, cell in rows if number.isdecimal() and classes.is_answer(cell, request)
    }
    last = max(answered, default=0)
    return last - len(answered - {0}) if last <= MOST_PICKED else 0
