"""From a name or a path to the sources and targets of one run."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import arrays, benchmarks, catalog, similar
from dgjax.data.benchmarks import Benchmark
from dgjax.data.catalog import Catalog, Copies
from dgjax.data.divide import remarks, split, split_sources
from dgjax.data.domains import Names, choose, with_named_parts
from dgjax.data.groups import GroupedCatalog, with_groups
from dgjax.data.images import Data, Images, Sources, with_range
from dgjax.data.listing import Problem, bullets
from dgjax.data.names import clean
from dgjax.data.readers.columns import TableOptions
from dgjax.data.readers.find import Request, find
from dgjax.data.splits import PROTOCOLS
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.runtime import ranges, resizing
from dgjax.runtime.console import log
from dgjax.runtime.storage import PathLike
from dgjax.runtime.words import count, listed

_said: set[str] = set()


def load_data(
    source: Any = None,
    labels: Any = None,
    domains: Any = None,
    *,
    classes: Sequence[str] | None = None,
    root: PathLike | None = None,
    target: Names = None,
    sources: Names = None,
    protocol: str = "domainbed",
    seed: int = 0,
    image_size: int = 224,
    resize: str = "squash",
    lists: PathLike | None = None,
    skip_unreadable: bool = False,
    path_column: str = "",
    label_column: str = "",
    domain_column: str = "",
    split_column: str = "",
    group_column: str = "",
    split_names: str = "",
    encoding: str = "",
    pixel_range: str | tuple[float, float] | None = None,
) -> Data:
    """Finds, checks and splits a data set.

    Args:
        source: A benchmark's name, "demo", or the path of a folder, archive, table, list or prepared set.
            With `labels`, it is the images themselves: an array, or a list of arrays, PIL images or files.
        labels: The class of each of those images, as names or numbers.
        domains: The domain of each. By default they all have one.
        classes: The names that numbers in `labels` stand for.
        root: Where the benchmark is; without it, one is downloaded. For a table or lists, where the images
            are. With no `source`, the path of the data.
        target: The unseen domains, as names or one text with commas. With none, all domains are trained on.
        sources: The domains to train on. By default, all but the targets.
        protocol: How domains are split: "domainbed", "deepdg", "official" or "official_sizes".
            "lrdg" is "official" for data that has a split of its own, and otherwise "official_sizes".
        seed: Seeds the split.
        image_size: The side of the square images that the network sees.
        resize: How images become square: "squash", or "crop" to keep the centre. "crop:0.875" keeps that
            share of the shorter side, and ":bicubic" after either replaces bilinear interpolation.
            docs/images.md has the rest.
        lists: A folder of split lists, or one list, that says which images to use.
        skip_unreadable: Leaves out and counts files that cannot be used, instead of stopping.
        path_column: A table's column of paths, or a pattern of columns such as "{site}/{number}.png".
        label_column: Its column of labels, or "none" if the folders give the classes.
        domain_column: Its column of domains, or "none" to ignore one that has a usual name.
        split_column: Its column of the data's own split, or "none".
        group_column: Its column of patients or objects. Each stays on one side of every split.
        split_names: What the split column's values mean, such as "0=train,1=val,2=test,3=skip".
        encoding: The encoding of tables and lists, such as "cp932". By default it is inferred.
        pixel_range: Black and white in images of more than 8 bits, such as "0,4095", or "image".
    """
    _check_options(protocol, seed, image_size, resize, skip_unreadable)
    table = TableOptions(
        path_column, label_column, domain_column, split_column, group_column, split_names, encoding
    )
    official = protocol in ("official", "lrdg")
    if labels is None and domains is None and classes is None and (source is None or arrays.is_path(source)):
        found, benchmark = open_catalog(
            source, root=root, lists=lists, official=official, table=table, pixel_range=pixel_range
        )
    elif labels is None or source is None or arrays.is_path(source) or root or lists or table.given:
        raise ConfigError(
            "Give either a path, or images in memory with their labels: load_data(images, labels, domains). "
            "Those take no root, lists or columns."
        )
    else:
        found, benchmark = _in_memory(source, labels, domains, classes, ranges.parse(pixel_range)), None
    found = with_named_parts(found, sources, target)
    _say_how_it_was_read(found)
    if protocol == "lrdg":
        protocol = _official_if_possible(found)
    source_names, target_names = choose(found, benchmark, sources, target)
    skipped = require_usable(
        found, source_names + target_names, skip_unreadable, "--config.data.skip_unreadable"
    )
    whole = catalog.unify([found.domains[n] for n in source_names], [found.domains[n] for n in target_names])
    seen, unseen = whole[: len(source_names)], whole[len(source_names) :]
    train, validation = zip(*split_sources(found, seen, protocol, seed), strict=True)
    if len(seen[0].classes) < 2:
        raise DataError(
            f"The sources of {found.name} hold one class, {seen[0].classes[0]!r}. Training needs two."
        )
    for remark in remarks(found, seen, unseen, protocol):
        _say_once(f"{found.name}: {remark.text}", remark.level)
    _warn_of_problems(found, seen, unseen)
    halves = split(found, unseen, protocol, seed) if PROTOCOLS[protocol].splits_target else []
    return Data(
        found.name,
        int(seed),
        Sources(
            seen[0].classes,
            source_names,
            train,
            validation,
            protocol,
            found.labelled_domains,
            int(image_size),
            resize,
        ),
        targets=tuple([kept for kept, _ in halves] or unseen),
        target_holdouts=tuple(held_out for _, held_out in halves),
        domains=tuple(found.domains),
        record=_record(found, benchmark, protocol, skipped),
    )


def load_images(
    path: PathLike,
    *,
    skip_unreadable: bool = False,
    lists: PathLike | None = None,
    pixel_range: str | None = None,
    **table_options: str,
) -> tuple[Images, ...]:
    """The labelled images at `path`, whole: one set per domain, all with one table of classes.

    The options, with those for tables from `path_column` to `encoding`, are as in `load_data`.
    """
    found, _ = open_catalog(path, lists=lists, table=TableOptions(**table_options), pixel_range=pixel_range)
    _say_how_it_was_read(found)
    require_usable(found, (), skip_unreadable, "--skip-unreadable")
    return tuple(catalog.unify(require_images(found)))


def open_catalog(
    source: PathLike | None,
    *,
    root: PathLike | None = None,
    lists: PathLike | None = None,
    official: bool = False,
    table: TableOptions | None = None,
    pixel_range: str | tuple[float, float] | None = None,
) -> tuple[Catalog, Benchmark | None]:
    """The checked data set, and the benchmark that it was asked for as, if any."""
    table, pixel_range = table or TableOptions(), ranges.parse(pixel_range)
    if source == "demo":
        if table.given:
            raise ConfigError(f"The demo has no table, so {listed(table.given)} would do nothing.")
        if pixel_range:
            raise ConfigError("The demo's images have 8 bits, so data.pixel_range would do nothing.")
        return _demo(root or lists), None
    benchmark = benchmarks.named(source) if isinstance(source, str) else None
    path, image_root = _where(os.fspath(source or ""), os.fspath(root or ""), benchmark)
    listing = find(path, Request(benchmark, os.fspath(lists or ""), image_root, official, table))
    known = benchmark or benchmarks.recognise({row.domain for row in listing.rows})
    if known:
        listing = benchmarks.standardise(listing, known)
    name = benchmark.name if benchmark else _name_of(path)
    found = catalog.build(name, listing, bool(known and known.keep_truncated), pixel_range)
    return with_groups(found, listing), benchmark


def _official_if_possible(found: Catalog) -> str:
    if any(np.any(parts != "") for parts in found.parts.values()):
        return "official"
    _say_once(
        f"{found.name} came with no split, so a random tenth of each class validates: the official sizes, "
        "with other images. Results say official_sizes. For the official split, set data.lists."
    )
    return "official_sizes"


def _demo(path: PathLike | None) -> Catalog:
    from dgjax.data.demo import demo_domains

    if path:
        raise ConfigError(f"The demo draws its own images. To train on {path}, use configs/folder.py.")
    return catalog.from_sets("demo", "drawn in memory", demo_domains())


def _in_memory(
    images: Any, labels: Any, domains: Any, classes: Sequence[str] | None, pixel_range: str | None
) -> Catalog:
    sets = [
        with_range(each, pixel_range)
        for each in arrays.labelled(images, labels, domains, classes, pixel_range)
    ]
    found = catalog.from_sets("images", "given in memory", sets)
    return dataclasses.replace(found, labelled_domains=domains is not None)


def _where(source: str, root: str, benchmark: Benchmark | None) -> tuple[str, str]:
    """The path to read, and the separate folder that it refers to, if any."""
    if benchmark and not root and not os.path.isdir(source):  # a folder called PACS, here, is that benchmark
        from dgjax.data.benchmarks.download import download

        return download(benchmark.name), ""
    if not source and not root:
        raise ConfigError("No data was given. Set data.root to a folder of <domain>/<class>/<image>.")
    return (source, root) if source and not benchmark else (root or source, "")


def all_problems(found: Catalog, benchmark: Benchmark | None) -> list[Problem]:
    """Everything that is wrong with a data set, whichever domains are chosen."""
    domains = list(found.domains.values())
    counts = [Problem(found.name, f"not as published: {text}") for text in _differences(found, benchmark)]
    return [
        *found.problems,
        *counts,
        *catalog.class_problems(domains),
        *Copies(catalog.unify(domains)).every(),
        *similar.across(found, [[images] for images in domains]),
    ]


def _differences(found: Catalog, benchmark: Benchmark | None) -> list[str]:
    counts = {name: len(images) for name, images in found.domains.items()}
    return benchmarks.differences(benchmark, counts, _class_count(found)) if benchmark else []


def _class_count(found: Catalog) -> int:
    return len(catalog.unify(list(found.domains.values()))[0].classes)


def _name_of(path: str) -> str:
    """The name of a folder or file, without a pattern, a version or a file type."""
    levels = os.path.abspath(path.removeprefix("tfds:")).split(os.sep)
    name = next(
        (n for n in reversed(levels) if n and "*" not in n and not re.fullmatch(r"\d+\.\d+\.\d+", n)), "data"
    )
    return clean(name if os.path.isdir(path) else re.sub(r"(\.tar)?\.\w+$", "", name))


def _check_options(protocol: str, seed: int, image_size: int, resize: str, skip_unreadable: bool) -> None:
    if protocol not in (protocols := [*PROTOCOLS, "lrdg"]):
        raise ConfigError(unknown("protocol", protocol, protocols))
    resizing.parse(resize)
    for name, value, low, high in (("seed", seed, 0, 2**32 - 1), ("data.image_size", image_size, 1, 4096)):
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
            raise ConfigError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    if not isinstance(skip_unreadable, bool):
        raise ConfigError(f"data.skip_unreadable must be True or False, not {skip_unreadable!r}.")


def require_usable(found: Catalog, chosen: Sequence[str], skip: bool, option: str) -> int:
    """Stops at unusable files, unless they are to be skipped or lie in a domain that is not `chosen`."""
    unused = set(found.domains) - set(chosen or found.domains)
    unusable = [p for p in found.problems if p.kind == "unusable" and p.domain not in unused]
    if unusable and not skip:
        raise DataError(
            f"{count(len(unusable), 'file')} of {found.name} cannot be used:{bullets(unusable, 20)}\n"
            f"Repair or remove them, or leave them out with {option}. `dgjax data PATH` lists every problem."
        )
    _warn(found, f"skipping {count(len(unusable), 'unusable file')}", unusable)
    for name in chosen:
        if not len(found.domains[name]):
            raise DataError(f"Domain {name!r} has no usable image. Repair it, or choose other domains.")
    return len(unusable)


def require_images(found: Catalog) -> list[Images]:
    """The domains that have a usable image, of which there must be one."""
    usable = [images for images in found.domains.values() if len(images)]
    if not usable:
        raise DataError(f"{found.name} holds no usable image:{bullets(found.problems)}")
    return usable


def _say_how_it_was_read(found: Catalog) -> None:
    _say_once(f"{found.name}: {found.layout}.", logging.INFO)
    _warn(found, "", [problem for problem in found.problems if problem.kind == "note"])


def _warn_of_problems(found: Catalog, sources: Sequence[Images], targets: Sequence[Images]) -> None:
    used = [found.domains[images.name] for images in (*sources, *targets)]
    _warn(
        found,
        "classes differ between domains",
        list(catalog.class_problems(sorted(used, key=lambda d: d.name))),
    )
    for images in targets:
        if new := sorted(set(images.classes) - set(sources[0].classes)):
            _say_once(
                f"{found.name}: target {images.name} has classes that no source has ({listed(new)}). "
                "Their images cannot be classified correctly."
            )
    copies = Copies([*sources, *targets])
    _warn(
        found,
        "the target repeats source images, which flatters its accuracy",
        copies.crossing(sum(map(len, sources))) + similar.across(found, [sources, targets]),
    )
    in_order = Copies(sorted([*sources, *targets], key=lambda images: images.name))
    _warn(found, "identical images carry two labels, and all are kept", in_order.with_two_labels())


def _warn(found: Catalog, summary: str, problems: Sequence[Problem]) -> None:
    if problems:
        _say_once(f"{found.name}: {summary or count(len(problems), 'problem')}:{bullets(problems)}")


def _say_once(message: str, level: int = logging.WARNING) -> None:
    """A sweep loads the same data for every target and seed."""
    if message not in _said:
        _said.add(message)
        log.log(level, "%s", message)


def _record(found: Catalog, benchmark: Benchmark | None, protocol: str, skipped: int) -> dict[str, Any]:
    if differences := _differences(found, benchmark):
        _say_once(
            f"This copy of {found.name} is not the published one, so its results are not comparable with "
            f"papers': {'; '.join(differences)}."
        )
    digests = np.concatenate([images.digests for images in found.domains.values()])
    return {
        "dataset": found.name,
        "protocol": protocol,
        "counts": {name: len(images) for name, images in found.domains.items()},
        "classes": _class_count(found),
        "skipped": skipped,
        "duplicates": len(digests) - len(np.unique(digests)),
        "differs_from_published": bool(differences) if benchmark else None,
        "fingerprint": found.fingerprint,
    } | ({"groups": len(set(found.group_of.values()))} if isinstance(found, GroupedCatalog) else {})
