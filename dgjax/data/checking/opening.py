"""From whatever the user gives to a manifest with its classes and groups. No image is opened."""

import dataclasses
import os
import re
from typing import Any

from dgjax.data import arrays, benchmarks
from dgjax.data.benchmarks import Benchmark
from dgjax.data.checking import classes, groups
from dgjax.data.images import hash_bytes, join
from dgjax.data.manifest import Manifest, Store
from dgjax.data.names import class_key, clean, spellings
from dgjax.data.problems import merges
from dgjax.data.readers import memory
from dgjax.data.readers.find import find
from dgjax.data.readers.walk import absolute, is_image
from dgjax.data.request import Request
from dgjax.errors import ConfigError, DataError
from dgjax.runtime.console import log
from dgjax.runtime.words import listed


def read(source: Any, request: Request) -> Manifest:
    """`source` is a name, a path, several paths, or images without labels."""
    given: list[Any] = [source] if source is None else list(arrays.items(source))
    if given and all(map(_is_a_data_set, given)):
        manifests = [_read_path(each, request) for each in given]
        return _with_rules(manifests[0] if len(given) == 1 else memory.read_several(manifests), request)
    if request.labels != "needed":
        return read_given(given, request)
    if not all(map(arrays.is_path, given)):
        raise DataError("Images in memory need their classes: evaluate(model, images, labels).")
    log.warning("No labels were given, so each file's class is the name of its folder.")
    return read_given(given, request, [os.path.basename(os.path.dirname(absolute(file))) for file in given])


def read_given(images: Any, request: Request, labels: Any = None, **columns: Any) -> Manifest:
    """Images that a program gives, with any of their `labels`, `domains`, `groups` and `classes`."""
    if request.for_tables:
        raise ConfigError(f"These images have no table, so {listed(request.for_tables)} would do nothing.")
    manifest = memory.read_given(images, request.pixel_range, labels, **columns)
    return _with_rules(manifest.replace(holder="images"), request)


def _is_a_data_set(given: Any) -> bool:
    """As opposed to an image, which may have no extension."""
    if not arrays.is_path(given):
        return given is None
    path = absolute(given)
    has_no_extension = os.path.isfile(path) and not os.path.splitext(path)[1]
    return os.path.isdir(path) or not (is_image(path) or has_no_extension)


def _read_path(source: Any, request: Request) -> Manifest:
    if source == "demo":
        return _demo(request)
    benchmark = benchmarks.named(source)
    path, root = _where(os.fspath(source or ""), request.root, benchmark)
    manifest = find(path, dataclasses.replace(request, root=root, benchmark=benchmark))
    known = benchmark or benchmarks.recognise(manifest.where(manifest.has("label")).distinct("domain"))
    name = benchmark.name if benchmark else _name_of(path)
    manifest = manifest.replace(name=name, holder=manifest.holder or name, benchmark=known)
    return _as_published(manifest, known) if known else manifest


def _demo(request: Request) -> Manifest:
    from dgjax.data.demo import demo_domains

    if request.root or request.pixel_range or request.for_tables:
        raise ConfigError(
            "The demo draws its own 8-bit images. For a root, a table or a pixel range, use "
            "configs/folder.py."
        )
    every = join(demo_domains())
    content = {every.path(i): every.read(i) for i in range(len(every))}
    store = Store("demo", read=content.__getitem__, stamp=lambda path: str(hash_bytes(content[path])))
    labels = [every.classes[label] for label in every.labels]
    domains = list(map(os.path.dirname, content))
    manifest = Manifest.of("drawn in memory", store, list(content), label=labels, domain=domains)
    return manifest.replace(name="demo", keeps_order=True)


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
        (each for each in reversed(levels) if not re.fullmatch(r"|.*\*.*|\d+\.\d+\.\d+", each)), "data"
    )
    return clean(name if os.path.isdir(path) else re.sub(r"(\.tar)?\.\w+$", "", name))


def _as_published(manifest: Manifest, benchmark: Benchmark) -> Manifest:
    """Gives domains and classes their usual names, so that every layout of a benchmark splits alike."""
    found = manifest.distinct("domain") or [""]
    domains = benchmark.usual_domains(found, manifest.holder)
    for name in (name for name in found if name not in domains):
        manifest = manifest.where(~manifest.among("domain", [name]))
        manifest = manifest.warning(name, f"left out: not a domain of {benchmark.name}")
    labels = benchmark.usual_classes(manifest.distinct("label"))
    pairs = [*domains.items(), *labels.items()]
    if renamed := [f"{old or manifest.holder} is {new}" for old, new in pairs if old != new]:
        manifest = manifest.noting(f"Names as in {benchmark.name}: {listed(renamed, 16)}")
    return manifest.renaming("domain", domains).renaming("label", labels)


def _with_rules(manifest: Manifest, request: Request) -> Manifest:
    typed = manifest.distinct("domain")
    spelling = spellings([[clean(name)] for name in typed])
    manifest = manifest.renaming("domain", {name: spelling[clean(name)] for name in typed})
    manifest = manifest.noting(problems=merges(manifest.name, "domain", typed, class_key))
    return groups.found(classes.mapped(manifest, request), request)
