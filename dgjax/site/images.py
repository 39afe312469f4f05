"""The images of a new site, with their labels if they have any."""

import os
import pathlib
from typing import Any

import numpy as np

from dgjax.data import Images, arrays, find_images, load_images
from dgjax.data.images import join
from dgjax.data.names import class_key
from dgjax.data.pixels import cache
from dgjax.errors import DataError
from dgjax.inference import evaluation, prediction
from dgjax.model import Model
from dgjax.runtime.console import log

MOST_UNLABELLED = 2000
TABLES = (".csv", ".tsv", ".parquet")


def labelled(model: Model, site: Any, labels: Any, skip_unreadable: bool, **tables: Any) -> Images | None:
    """The site's labelled images, or None if nothing gives them the model's classes."""
    spec = model.spec
    if labels is not None:
        return evaluation.with_labels(model, site, labels)
    if isinstance(site, Images):
        return site
    if not arrays.is_path(site) or not (any(tables.values()) or _has_labels(model, site)):
        return None
    return join(load_images(site, skip_unreadable=skip_unreadable, pixel_range=spec.pixel_range, **tables))


def _has_labels(model: Model, site: Any) -> bool:
    """A file is a table or an archive. A folder has a table, or images under the name of a class."""
    path = pathlib.Path(site).expanduser()
    if not path.is_dir():
        return path.suffix.lower() in (*TABLES, ".txt", ".zip", ".tar", ".gz", ".tgz")
    classes = set(map(class_key, model.spec.classes))
    folders = (pathlib.Path(file).relative_to(path).parts[:-1] for file in find_images(os.fspath(path)))
    in_a_class = any(class_key(name) in classes for names in folders for name in names)
    return in_a_class or any(file.suffix.lower() in TABLES for file in path.iterdir())


def unlabelled(model: Model, site: Any, skip_unreadable: bool) -> Images:
    """Whatever `predict` takes, as one set with a single class that means nothing."""
    spec, items = model.spec, list(prediction.items(site, model.spec.pixel_range, None))
    if len(items) > MOST_UNLABELLED:
        log.info("Adapting to %s of the %s images, drawn at random.", MOST_UNLABELLED, f"{len(items):,}")
        items = [items[i] for i in np.random.default_rng(0).permutation(len(items))[:MOST_UNLABELLED]]
    files = {}
    for path, read in items:
        try:
            cache.prepare(content := read(), path, spec.image_size, spec.resize, spec.pixel_range)
            files[path] = content
        except DataError as error:
            if not skip_unreadable:
                raise DataError(f"{error} To leave such files out, pass --skip-unreadable.") from error
            log.warning("Left out: %s", error)
    return Images.from_bytes("site", ["unknown"], [*files.values()], np.zeros(len(files)), [*files])
