"""Reads COCO Camera Traps files, and builds Terra Incognita from Caltech's as DomainBed does."""

import json
import os
from typing import Any

from dgjax.data.benchmarks import TERRA_INCOGNITA
from dgjax.data.listing import Files, Listing, Row
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import Tree
from dgjax.errors import DataError
from dgjax.runtime.words import listed

_COLUMNS = {"location": "domain", "seq_id": "seq_id"}
_FILES = [f"{part}_annotations.json" for part in ("train", "cis_val", "cis_test", "trans_val", "trans_test")]


def records(text: str, file: str) -> list[dict[str, Any]]:
    """A table's row for each image: its species, its location as the domain, and its burst as the group."""
    try:
        content = json.loads(text.removeprefix("\ufeff"))
        species = {category["id"]: category["name"] for category in content["categories"]}
        seen: dict[Any, set[str]] = {image["id"]: set() for image in content["images"]}
        for annotation in content["annotations"]:
            seen[annotation["image_id"]].add(species[annotation["category_id"]])
        return [
            {"path": image["file_name"], "label": sorted(seen[image["id"]])}
            | {column: image[key] for key, column in _COLUMNS.items() if key in image}
            for image in content["images"]
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(
            f"{file} is not a whole COCO annotation file ({error!r}), the only JSON that dgjax reads. List "
            "the images in a CSV of path and label."
        ) from error


def is_terra(tree: Tree) -> bool:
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
    labelled = {
        (f"location_{image.get('domain')}", label, image["path"])
        for name in _FILES
        for image in records(read_text(files[name], ""), files[name])
        for label in image["label"]
    }
    rows = [
        Row(domain, label, f"{folder}/{name}".lstrip("/"))
        for domain, label, name in labelled
        if domain in TERRA_INCOGNITA.counts and label in TERRA_INCOGNITA.classes
    ]
    if not rows:
        raise DataError(
            f"The annotations in {tree.root} hold none of Terra Incognita's locations and species."
        )
    listing = Listing("Caltech Camera Traps annotations", Files(tree.root), rows, tree.problems)
    return listing.noting("Left out: the locations and species that are not Terra Incognita's")
