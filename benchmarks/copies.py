"""Counts the copies that are found after 80 images of a folder are altered and saved as JPEG.

python benchmarks/copies.py DIR…
"""

import pathlib
import sys
import tempfile
from collections.abc import Callable

from PIL import Image

from dgjax.data import find_images, load_images
from dgjax.runtime.console import table

COUNT = 80
Change = Callable[[Image.Image], Image.Image]
CHANGES: dict[str, tuple[Change, int]] = {  # with the JPEG quality
    "quality 30": (lambda image: image, 30),
    "half size": (lambda image: image.resize((image.width // 2, image.height // 2)), 75),
    "four times": (lambda image: image.resize((image.width * 4, image.height * 4)), 75),
    "flipped": (lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 75),
    "turned": (lambda image: image.transpose(Image.Transpose.ROTATE_90), 75),
}


def found(files: list[str], change: Change, quality: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        copies = [pathlib.Path(folder, f"{i}.jpg") for i in range(len(files))]
        for file, copy in zip(files, copies, strict=True):
            change(Image.open(file).convert("RGB")).save(copy, quality=quality)
        domains = ["original"] * len(files) + ["altered"] * len(files)
        one, other = load_images([*files, *copies], domains=domains, labelled=False)
    return int((one.pictures == other.pictures).sum())


def row(folder: str) -> list[object]:
    files = list(find_images(folder))
    spaced = files[:: max(1, len(files) // COUNT)][:COUNT]
    return [folder, *(found(spaced, *each) for each in CHANGES.values())]


if __name__ == "__main__":
    print(table([["", *CHANGES], *map(row, sys.argv[1:])]))
