"""Builds Terra Incognita from the annotation files of Caltech Camera Traps, as DomainBed does."""

import json
import os
from collections.abc import Iterator

from dgjax.data.benchmarks import TERRA_INCOGNITA
from dgjax.data.listing import Files, Listing, Row
from dgjax.data.readers.walk import Tree
from dgjax.errors import DataError
from dgjax.runtime.words import listed

_FILES = [f"{part}_annotations.json" for part in ("train", "cis_val", "cis_test", "trans_val", "trans_test")]


def has_annotations(tree: Tree) -> bool:
    """Other data sets have a `train_annotations.json` too, so that one does not count."""
    return any(os.path.basename(path) in _FILES[1:] for path in tree.others)


def read_terra(tree: Tree) -> Listing:
    """An image that shows two species is in both classes. One that shows the same twice is there once."""
    files = {os.path.basename(path): os.path.join(tree.root, path) for path in tree.others}
    if missing := [name for name in _FILES if name not in files]:
        raise DataError(
            f"{tree.root} lacks {listed(missing)}. Unpack all of eccv_18_annotations.tar.gz there."
        )
    if not tree.images:
        raise DataError(
            f"{tree.root} has annotations and no images. Put eccv_18_all_images_sm.tar.gz there too."
        )
    folder = max(tree.images, key=lambda folder: len(tree.images[folder]))
    labelled = {found for name in _FILES for found in _labelled(files[name])}
    rows = [Row(domain, label, f"{folder}/{name}".lstrip("/")) for domain, label, name in labelled]
    if not rows:
        raise DataError(
            f"The annotations in {tree.root} hold none of Terra Incognita's locations and species."
        )
    listing = Listing("Caltech Camera Traps annotations", Files(tree.root), rows, tree.problems)
    return listing.noting("Left out: the locations and species that are not Terra Incognita's")


def _labelled(file: str) -> Iterator[tuple[str, str, str]]:
    try:
        with open(file, "rb") as opened:
            content = json.load(opened)
        images = {image["id"]: image for image in content["images"]}
        species = {category["id"]: category["name"] for category in content["categories"]}
        for annotation in content["annotations"]:
            image, label = images[annotation["image_id"]], species[annotation["category_id"]]
            domain = f"location_{image['location']}"
            if domain in TERRA_INCOGNITA.counts and label in TERRA_INCOGNITA.classes:
                yield domain, label, image["file_name"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{file} is not a whole COCO annotation file ({error!r}). Fetch it again.") from error
