"""The images of a new site, with their labels if they have any. No label is passed over in silence."""

import difflib
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import Images, arrays, load_images
from dgjax.data.images import hash_bytes, join
from dgjax.data.names import class_key, is_filler, loose_key, part_of
from dgjax.data.pixels import cache
from dgjax.data.readers.columns import TableOptions
from dgjax.data.readers.mentions import Mentions
from dgjax.data.readers.survey import neighbours, survey
from dgjax.data.readers.walk import Tree, is_image, scan
from dgjax.errors import DataError
from dgjax.inference import evaluation, prediction
from dgjax.model import Model
from dgjax.runtime.console import log
from dgjax.runtime.words import listed

MOST_UNLABELLED = 2000
SIMILAR = 0.8  # difflib's ratio, above which a folder's name is taken for a misspelt class
WITHOUT_LABELS = "To adapt without labels, pass --method=unlabelled."


def labelled(model: Model, site: Any, labels: Any, skip_unreadable: bool, **tables: Any) -> Images | None:
    """The site's labelled images, or None if it has no labels."""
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


def similar_class(name: str, classes: Sequence[str]) -> str | None:
    """The class that a name such as `cats`, `Cat images` or `0_cat` is likely to mean."""
    keys = {loose_key(each): each for each in classes}
    within = [key for key in keys if len(key) > 2 and key in loose_key(name)]
    close = difflib.get_close_matches(loose_key(name), keys, 1, SIMILAR) or sorted(within, key=len)
    return keys[close[-1]] if close else None


def unlabelled(model: Model, site: Any, skip_unreadable: bool) -> Images:
    """Whatever `predict` takes, as one set. Each file is checked now, and read again when it is needed."""
    spec = model.spec
    items = list(prediction.items(site, spec.pixel_range, None))
    if len(items) > MOST_UNLABELLED:
        log.info("Adapting to %s of the %s images, drawn at random.", MOST_UNLABELLED, f"{len(items):,}")
        items = [items[i] for i in np.random.default_rng(0).permutation(len(items))[:MOST_UNLABELLED]]
    readers = {}
    digests = {}
    for path, read in items:
        try:
            content = read()
            cache.prepare(content, path, spec.image_size, spec.resize, spec.pixel_range)
        except DataError as error:
            if not skip_unreadable:
                raise DataError(f"{error} To leave such files out, pass --skip-unreadable.") from error
            log.warning("Left out: %s", error)
        else:
            readers[path] = read
            digests[path] = hash_bytes(content)
    return Images.unlabelled("site", [*readers], [*readers.values()], [*digests.values()])
