"""Synthetic JPEG files of PACS's size, for the rows that read from a disk."""

import io
import pathlib

import numpy as np
from PIL import Image

from dgjax.runtime import storage

DOMAINS = "a", "b", "c"
CLASSES = 7
SIDE = 227


def photos(count: int) -> pathlib.Path:
    """A folder of `count` images as <domain>/<class>/<n>.jpg. They are written once."""
    root = storage.cache_dir("benchmarks") / f"photos-{count}"
    for n in range(count):
        path = root / DOMAINS[n % len(DOMAINS)] / str(n % CLASSES) / f"{n}.jpg"
        if not path.exists():
            blobs = np.random.default_rng(n).integers(0, 256, (40, 40, 3), np.uint8)
            picture = Image.fromarray(blobs).resize((SIDE, SIDE))
            content = io.BytesIO()
            picture.save(content, "JPEG")
            storage.write_bytes(path, content.getvalue())
    return root
