"""Reads COCO files, and builds Terra Incognita from Caltech Camera Traps as DomainBed does."""

import json
import os
from typing import Any

from dgjax.data.benchmarks import TERRA_INCOGNITA
from dgjax.data.manifest import Manifest, Store
from dgjax.data.readers.text import read_text
from dgjax.data.readers.walk import Tree
from dgjax.errors import DataError
from dgjax.runtime.words import listed

_COLUMNS = {"location": "domain", "seq_id": "seq_id"}
_FILES = [f"{part}_annotations.json" for part in ("train", "cis_val", "cis_test", "trans_val", "trans_test")]


def records(text: str, file: str) -> list[dict[str, Any]]:
    """A table's row for each image: its categories and, from a camera trap, its location and its burst."""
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


def read_terra(tree: Tree, is_named: bool) -> Manifest | None:
    """None for other data, which may have files of the same names. An image of two species is in both."""
    files = {os.path.basename(file): file for file in tree.other_files if os.path.basename(file) in _FILES}
    missing = [name for name in _FILES if name not in files]
    if is_named and files and (missing or not tree.images):
        raise DataError(
            f"{tree.root} lacks {listed(missing) or 'the images'}. Unpack all of eccv_18_annotations.tar.gz "
            "and eccv_18_all_images_sm.tar.gz there."
        )
    if missing or not tree.images:
        return None
    folder = os.path.join(tree.root, max(tree.images, key=lambda folder: len(tree.images[folder])))
    images = [image for file in files.values() for image in records(read_text(file, ""), file)]
    rows = {
        (os.path.join(folder, image["path"]), label, f"location_{image.get('domain')}")
        for image in images
        for label in image["label"]
    }
    if not {domain for _, _, domain in rows} >= TERRA_INCOGNITA.counts.keys():
        return None
    paths, labels, domains = zip(*sorted(rows), strict=True)
    manifest = Manifest.of(
        "Caltech Camera Traps annotations", Store(tree.root), paths, label=labels, domain=domains
    )
    kept = manifest.among("domain", TERRA_INCOGNITA.counts) & manifest.among("label", TERRA_INCOGNITA.classes)
    line = "Left out: the locations and species that are not Terra Incognita's"
    return manifest.where(kept).noting(line, problems=tree.problems) if kept.any() else None
