"""Chooses the reader for whatever a path holds."""

import os

from dgjax.data.benchmarks import Benchmark
from dgjax.data.folders import read_folders
from dgjax.data.listing import Listing
from dgjax.data.walk import scan
from dgjax.errors import DataError


def find(path: str, benchmark: Benchmark | None, lists: str, image_root: str, official: bool) -> Listing:
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(path):
        raise DataError(f"{path} does not exist.")
    return read_folders(scan(path))
