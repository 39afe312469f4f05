"""From whatever the user gives to a manifest with its classes and groups. No image is opened."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from dgjax.data import arrays, benchmarks
from dgjax.data.benchmarks import Benchmark
from dgjax.data.checking import classes, groups
from dgjax.data.manifest import Manifest
from dgjax.data.names import class_key, clean, spellings
from dgjax.data.problems import Problem
from dgjax.data.readers import memory
from dgjax.data.readers.find import find
from dgjax.data.readers.walk import is_image
from dgjax.data.request import Request
from dgjax.errors import ConfigError, DataError
from dgjax.runtime.console import log
from dgjax.runtime.words import listed


def read(
    source: Any,
    request: Request,
    labels: Any = None,
    domains: Any = None,
    groups: Any = None,
    classes: Sequence[str] | None = None,
) -> Manifest:
    """`source` is a name, a path, several paths, or the images themselves. The last four describe those."""
    if all(each is None for each in (labels, domains, groups)):
        given = [source] if source is None or arrays.is_path(source) else source
        given = given if hasattr(given, "shape") else list(arrays.items(given))
        if isinstance(given, list) and given and all(map(_is_a_data_set, given)):
            manifests = [_read_path(each, request) for each in given]
            return _with_rules(manifests[0] if len(given) == 1 else memory.read_several(manifests), request)
        source = given
        labels = _folder_names(given) if request.labels == "needed" else None
    if unused := [*request.for_tables, *(["lists"] if request.lists else [])]:
        raise ConfigError(f"These images come with no table, so {listed(unused)} would do nothing.")
    manifest = memory.read_given(source, request, labels, domains, groups, classes)
    return _with_rules(manifest, request)


def _is_a_data_set(given: Any) -> bool:
    if not arrays.is_path(given):
        return given is None
    path = os.path.expanduser(given)
    return os.path.isdir(path) or not (
        is_image(path) or (os.path.isfile(path) and not os.path.splitext(path)[1])
    )


def _folder_names(files: Any) -> list[str]:
    if not all(map(arrays.is_path, files)):
        raise DataError("Images in memory need their classes: evaluate(model, images, labels).")
    log.warning("No labels were given, so each file's class is the name of its folder.")
    return [os.path.basename(os.path.dirname(os.path.abspath(file))) for file in files]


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

    if request.root or request.lists:
        raise ConfigError(
            f"The demo draws its own images. To train on {request.root or request.lists}, use "
            "configs/folder.py."
        )
    if unused := [*request.for_tables, *(["data.pixel_range"] if request.pixel_range else [])]:
        raise ConfigError(
            f"The demo has no table and its images have 8 bits, so {listed(unused)} would do nothing."
        )
    rows = [(each, i) for each in demo_domains() for i in range(len(each))]
    readers = {each.path(i): functools.partial(each.read, i) for each, i in rows}
    labels = [each.classes[each.labels[i]] for each, i in rows]
    manifest = Manifest.of("drawn in memory", memory.Given(readers, "demo"), list(readers), label=labels)
    return manifest.replace(domain=[each.name for each, _ in rows], name="demo", keeps_order=True)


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


def _as_published(manifest: Manifest, benchmark: Benchmark) -> Manifest:
    """Gives domains and classes their usual names, so that every layout of a benchmark splits alike."""
    found = manifest.distinct("domain") or [""]
    domains = benchmark.usual_domains(found, manifest.holder)
    strays = [name for name in found if name not in domains]
    manifest = manifest.where(~manifest.among("domain", strays))
    labels = benchmark.usual_classes(manifest.distinct("label"))
    manifest = manifest.renaming("domain", lambda name: domains.get(name, name))
    manifest = manifest.renaming("label", lambda name: labels.get(name, name))
    renamed = [
        f"{old or manifest.holder} is {new}" for old, new in (*domains.items(), *labels.items()) if old != new
    ]
    lines = [f"Names as in {benchmark.name}: {listed(renamed, 16)}"] if renamed else []
    return manifest.noting(
        *lines, problems=[Problem(name, f"left out: not a domain of {benchmark.name}") for name in strays]
    )


def _with_rules(manifest: Manifest, request: Request) -> Manifest:
    manifest = _with_one_spelling_of_domains(manifest)
    manifest = classes.mapped(manifest, request)
    return groups.found(manifest, request)


def _with_one_spelling_of_domains(manifest: Manifest) -> Manifest:
    spelling = spellings([[clean(name)] for name in manifest.distinct("domain")])
    typed = collections.defaultdict(list)
    for name in manifest.distinct("domain"):
        typed[class_key(name)].append(name)
    merges = [
        Problem(
            manifest.name,
            f"{listed(map(repr, names), 5, ' and ')} are taken as one domain. If they differ, rename one",
        )
        for names in typed.values()
        if len(names) > 1
    ]
    return manifest.renaming("domain", lambda name: spelling.get(clean(name), "")).noting(problems=merges)
