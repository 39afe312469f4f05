"""The images of a new site, with their labels if they have any. No label is passed over in silence."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dgjax.data import Images, arrays, load_images, sheet
from dgjax.data.checking import catalog, checks
from dgjax.data.images import hash_bytes, join, with_range
from dgjax.data.names import class_key, is_filler, loose_key, part_of
from dgjax.data.readers.columns import TableOptions
from dgjax.data.readers.mentions import Mentions
from dgjax.data.readers.site import image_names, read_labelled
from dgjax.data.readers.survey import neighbours, survey
from dgjax.data.readers.tables import TABLE_SUFFIXES
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import Tree, is_image, scan
from dgjax.data.splitting.groups import linked
from dgjax.errors import ConfigError, DataError
from dgjax.inference import evaluation, prediction
from dgjax.model import Model
from dgjax.runtime.console import log, progress
from dgjax.runtime.words import listed
from dgjax.site.classes import matched, similar_class

MOST_UNLABELLED = 2000
PICK_COLUMNS = ("number", "path", "label", "suggestion")
WITHOUT_LABELS = "To adapt without labels, pass --method=unlabelled."


class Site(NamedTuple):
    labelled: Images
    others: Images  # without labels, and at most `MOST_UNLABELLED` of them
    skipped: int = 0  # rows of pick's tables that have no label, before the last one that has
    weight: float = 1.0  # how many of the site's files each of the others stands for


def read_sites(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    labelled: bool = True,
    new_classes: Sequence[str] = (),
    skip_unreadable: bool = False,
    **options: Any,
) -> list[Site]:
    site = site_with_labels(model, images, labels, skip_unreadable, **options) if labelled else None
    if site is None:
        others = with_range(unlabelled(model, images, skip_unreadable), model.spec.pixel_range)
        return [Site(others.take([]), others)]
    every = with_range(site.labelled, model.spec.pixel_range)
    answered = matched(every, model.spec.classes, new_classes)
    if not len(answered):
        raise DataError(f"No image has a label. Fill in the label column, and save it. {WITHOUT_LABELS}")
    others = join([every.take(~np.isin(every.digests, answered.digests)), site.others])
    return [Site(answered, others)]


def site_with_labels(
    model: Model, site: Any, labels: Any, skip_unreadable: bool, **options: Any
) -> Site | None:
    """None if the site has no labels."""
    tables = table_paths(labels) if _are_tables(labels) else []
    if labels is None:
        tables = _picked_tables(site, options.get("lists"))
    elif tables and options.get("lists"):
        raise ConfigError("Give the labels either after the site's folder or as --lists, and not both.")
    if tables:
        options.pop("lists", None)
        return from_tables(model, site, tables, skip_unreadable, **options)
    found = _labelled(model, site, labels, skip_unreadable, **options)
    return None if found is None else Site(found, found.take([]))


def table_paths(given: Any) -> list[str]:
    paths = [given] if arrays.is_path(given) else given
    return list(dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths))


def _are_tables(labels: Any) -> bool:
    """As opposed to the class of each image."""
    if isinstance(labels, list | tuple):
        return bool(labels) and all(arrays.is_path(each) and _is_a_table(each) for each in labels)
    return arrays.is_path(labels) and _is_a_table(labels)


def _is_a_table(path: str | os.PathLike[str]) -> bool:
    return isinstance(path, os.PathLike) or path.lower().endswith(TABLE_SUFFIXES)


def is_from_pick(file: str) -> bool:
    try:
        header = loose_key(read_text(file, "", 2**12).partition("\n")[0])
    except DataError:
        return False
    return "label" in header and "suggestion" in header


def _picked_tables(site: Any, lists: Any) -> list[str]:
    """Tables from `pick` that were put in the site's folder, or given as `lists`. Theirs may be blanks."""
    if not arrays.is_path(site):
        return []
    (path,) = table_paths(site)
    if not os.path.isdir(path):
        if path.lower().endswith(TABLE_SUFFIXES) and is_from_pick(path):
            raise DataError(f"Give the site's folder first, and then the table: NEW_SITE {site}.")
        return []
    files = table_paths(lists) if lists else survey(Mentions(scan(path)), TableOptions()).lists
    return files if any(map(is_from_pick, files)) else []


def from_tables(
    model: Model, folder: Any, tables: Sequence[str], skip_unreadable: bool, **options: str
) -> Site:
    """A folder's images, of which the tables label some. Its subfolders say nothing."""
    if not arrays.is_path(folder) or not os.path.isdir(os.path.expanduser(folder)):
        given = f"{folder} is no folder" if arrays.is_path(folder) else "these images are in no one folder"
        raise DataError(f"A table labels the images in the site's folder, and {given}. Give that first.")
    tree = scan(table_paths(folder)[0])
    listing = read_labelled(tree, tables, TableOptions(**options))
    named = {row.name for row in listing.rows}
    rest = [os.path.join(folder, name) for name in image_names(tree) if name not in named]
    if not named:
        others = unlabelled(model, rest, skip_unreadable)
        return Site(others.take([]), others)

    found = catalog.from_listing(os.path.basename(tree.root), listing).with_range(model.spec.pixel_range)
    checks.say_how_it_was_read(found)
    checks.require_usable(found, (), skip_unreadable, "--skip-unreadable")
    checks.require_images(found)
    (labelled,) = linked(found, list(found.domains)).domains.values()
    others = with_range(unlabelled(model, rest, skip_unreadable), model.spec.pixel_range)
    return Site(labelled, others.take(~np.isin(others.digests, labelled.digests)))


def _labelled(model: Model, site: Any, labels: Any, skip_unreadable: bool, **tables: Any) -> Images | None:
    if labels is not None:
        return evaluation.with_labels(model, site, labels)
    given = site if isinstance(site, list | tuple) else [site]
    has_labels = [_has_labels(model, each, any(tables.values())) for each in given]
    if not any(has_labels):
        return None
    if not all(has_labels):
        raise DataError(f"Only some of these images have labels. Give those alone. {WITHOUT_LABELS}")
    options: dict[str, Any] = tables | {
        "skip_unreadable": skip_unreadable,
        "pixel_range": model.spec.pixel_range,
    }
    return join([each if isinstance(each, Images) else join(load_images(each, **options)) for each in given])


def _has_labels(model: Model, given: Any, names_a_table: bool) -> bool:
    """A file that is no image is a table or an archive. A folder may have class folders or a table."""
    if not arrays.is_path(given):
        return isinstance(given, Images)
    path = pathlib.Path(given).expanduser()
    if names_a_table or not path.is_dir():
        return names_a_table or (bool(path.suffix) and not is_image(path.name))
    tree = scan(os.path.abspath(path))
    classes = set(map(class_key, model.spec.classes))
    if any(class_key(name) in classes for folder in tree.images for name in folder.split("/")):
        return True
    tables = survey(Mentions(tree), TableOptions(), near=neighbours(tree.root))
    if tables.lists or tables.unclear or tables.unread or not tree.images:
        return True  # reading it gives the labels, or says what is missing
    _check_folders(tree, model.spec.classes)
    for problem in tables.unused:
        log.warning("%s: %s", problem.path, problem.reason)
    for table in tables.beside:
        log.warning("%s lies outside the folder, and is not used. To use its labels, give its path.", table)
    return False


def _check_folders(tree: Tree, classes: Sequence[str]) -> None:
    """Refuses folders that look like labels, though none is a class. Others, such as days, are named."""
    names = sorted({folder.rpartition("/")[2] for folder in tree.images} - {""})
    names = [name for name in names if not is_filler(name) and not part_of(name)]
    renames = [f"{name} to {meant}" for name in names if (meant := similar_class(name, classes))]
    numbered = any(not name.isdecimal() and any(map(str.isdecimal, name)) for name in names)  # as day1 is
    if renames or (len(names) == len(classes) and not numbered):
        raise DataError(
            f"The folders in {tree.root} ({listed(names)}) look like labels, but the model's classes are "
            f"{listed(classes)}. Rename {listed(renames) or 'them after those'}. {WITHOUT_LABELS}"
        )
    if names:
        log.warning(
            "The folders %s are not read as labels, since the model's classes are %s.",
            listed(names),
            listed(classes),
        )


def unlabelled(model: Model, site: Any, skip_unreadable: bool) -> Images:
    """Whatever `predict` takes, as one set. Each file is checked now, and read again when it is needed."""
    items = list(prediction.items(site, model.spec.pixel_range, None))
    if len(items) > MOST_UNLABELLED:
        log.info("Using %s of the %s images, drawn at random.", MOST_UNLABELLED, f"{len(items):,}")
        items = [items[i] for i in np.random.default_rng(0).permutation(len(items))[:MOST_UNLABELLED]]
    readers = {}
    digests = {}
    for path, read in progress(items, desc="Checking images", unit=" images"):
        try:
            content = read()
            prediction.pixels(model, content, path)
        except DataError as error:
            if not skip_unreadable:
                raise DataError(f"{error} To leave such files out, pass --skip-unreadable.") from error
            log.warning("Left out: %s", error)
            continue
        if not sheet.has_mark(content):  # `pick` may have drawn its sheet in the site's folder
            readers[path] = read
            digests[path] = hash_bytes(content)
    return Images.unlabelled("site", [*readers], [*readers.values()], [*digests.values()])
