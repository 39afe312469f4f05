"""Small data sets on disk, in which every image differs from every other."""

import io
import itertools
import logging
import zlib

import numpy as np
import pytest
from PIL import Image

from dgjax.data.checking import catalog, checks, opening
from dgjax.data.request import Request
from dgjax.runtime.console import log


def open_catalog(path, **options):
    request = Request(**options)
    return catalog.check(opening.read(path, request), request)


class Disk:
    def __init__(self, root):
        self.root = root

    @staticmethod
    def picture(key, kind="PNG", side=6):
        """The same bytes for the same key."""
        pixels = np.random.default_rng(zlib.crc32(repr(key).encode())).integers(
            0, 256, (side, side, 3), np.uint8
        )
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, kind)
        return buffer.getvalue()

    def write(self, path, content=None):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        content = self.picture(str(path)) if content is None else content
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def fill(self, pattern="set/{d}/{c}/{i}.png", domains="abc", classes=("cat", "dog"), each=5):
        """Writes `each` images of every class in every domain. Their content does not depend on `pattern`."""
        names = {}
        for d, c, i in itertools.product(domains, classes, range(each)):
            names[d, c, i] = pattern.format(d=d, c=c, i=i, part="train" if i < each - 2 else "val")
            self.write(names[d, c, i], self.picture((d, c, i)))
        return names

    @staticmethod
    def labelled(sets):
        """(domain, class, bytes) of every image that was loaded."""
        return sorted((s.name, s.classes[s.labels[i]], s.read(i)) for s in sets for i in range(len(s)))

    def expected(self, names):
        return sorted((d, c, self.picture((d, c, i))) for d, c, i in names)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tensorflow_datasets"))
    monkeypatch.setattr(checks, "_said", set())
    (tmp_path / "disk").mkdir()
    return Disk(tmp_path / "disk")


@pytest.fixture
def new_disk(disk):
    """A fresh folder for each example of a property test."""
    numbers = itertools.count()
    return lambda: Disk(disk.root / str(next(numbers)) / "own")


@pytest.fixture
def warned():
    """The warnings that dgjax logs."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)


@pytest.fixture
def cameras(disk):
    """Twelve images in folders that are no classes."""
    for i in range(12):
        disk.write(f"set/images/cam_{'ab'[i % 2]}/img{i}.png")
    return disk.root / "set"
