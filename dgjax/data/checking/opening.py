"""From a name, a path or arrays to a checked catalog."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

from dgjax.data import arrays, benchmarks
from dgjax.data.benchmarks import Benchmark
from dgjax.data.checking import catalog
from dgjax.data.checking.catalog import Catalog
from dgjax.data.names import clean
from dgjax.data.readers.columns import TableOptions
from dgjax.data.readers.find import Request, find
from dgjax.errors import ConfigError
from dgjax.runtime import ranges
from dgjax.runtime.storage import PathLike
from dgjax.runtime.words import listed


def open_catalog(
    source: PathLike | None,
    *,
    root: PathLike | None = None,
    lists: PathLike | None = None,
    official: bool = False,
    table: TableOptions | None = None,
    pixel_range: str | tuple[float, float] | None = None,
    groups_per_domain: bool = False,
    unlabelled: bool = False,
) -> tuple[Catalog, Benchmark | None]:
    """The checked data set, and the benchmark that it was asked for as, if any.

    If `unlabelled` images will do, their one class is "".
    """
    table = table or TableOptions()
    pixel_range = ranges.parse(pixel_range)
    if source == "demo":
        if table.given:
            raise ConfigError(f"The demo has no table, so {listed(table.given)} would do nothing.")
        if pixel_range:
            raise ConfigError("The demo's images have 8 bits, so data.pixel_range would do nothing.")
        return _demo(root or lists), None
    benchmark = benchmarks.named(source) if isinstance(source, str) else None
    path, image_root = _where(os.fspath(source or ""), os.fspath(root or ""), benchmark)
    listing = find(path, Request(benchmark, os.fspath(lists or ""), image_root, official, table, unlabelled))
    known = benchmark or benchmarks.recognise({row.domain for row in listing.rows})
    if known:
        listing = benchmarks.standardise(listing, known)
    name = benchmark.name if benchmark else _name_of(path)
    found = catalog.from_listing(name, listing, bool(known and known.keep_truncated), groups_per_domain)
    found = dataclasses.replace(found, published=known is not None and not found.patients)
    return found.with_range(pixel_range), benchmark


def open_arrays(
    images: Any,
    labels: Any,
    domains: Any,
    groups: Any,
    classes: Sequence[str] | None,
    pixel_range: str | None,
    groups_per_domain: bool,
) -> Catalog:
    given_classes = () if classes is None else arrays.class_table(classes, labels)
    (every,) = arrays.labelled(images, labels, None, given_classes or None, pixel_range)
    domain_of = ["images"] * len(every) if domains is None else arrays.column(domains, "domains", len(every))
    patient_of = [""] * len(every) if groups is None else arrays.column(groups, "groups", len(every))
    found = catalog.from_memory(every, domain_of, patient_of, groups_per_domain)
    found = dataclasses.replace(found, labelled_domains=domains is not None, given_classes=given_classes)
    return found.with_range(pixel_range)


def _demo(path: PathLike | None) -> Catalog:
    from dgjax.data.demo import demo_domains

    if path:
        raise ConfigError(f"The demo draws its own images. To train on {path}, use configs/folder.py.")
    return catalog.from_drawn("demo", demo_domains())


def _where(source: str, root: str, benchmark: Benchmark | None) -> tuple[str, str]:
    """The path to read, and the separate folder that it refers to, if any."""
    if benchmark and not root and not os.path.isdir(source):  # a folder called PACS, here, is that benchmark
        from dgjax.data.benchmarks.download import download

        return download(benchmark.name), ""
    if not source and not root:
        raise ConfigError("No data was given. Set data.root to a folder of <domain>/<class>/<image>.")
    return (source, root) if source and not benchmark else (root or source, "")


def _name_of(path: str) -> str:
    """The name of a folder or file, without a pattern, a version or a file type."""
    levels = os.path.abspath(path.removeprefix("tfds:")).split(os.sep)
    name = next(
        (n for n in reversed(levels) if n and "*" not in n and not re.fullmatch(r"\d+\.\d+\.\d+", n)), "data"
    )
    return clean(name if os.path.isdir(path) else re.sub(r"(\.tar)?\.\w+$", "", name))
