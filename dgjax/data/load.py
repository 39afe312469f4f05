"""From a name or a path to the sources and targets of one run."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import arrays
from dgjax.data.benchmarks import Benchmark
from dgjax.data.checking import blanks, checks
from dgjax.data.checking.catalog import Catalog
from dgjax.data.checking.classes import unify
from dgjax.data.checking.opening import open_arrays, open_catalog
from dgjax.data.images import Data, Images, Sources, present_classes
from dgjax.data.readers.columns import TableOptions
from dgjax.data.splitting import divide
from dgjax.data.splitting.domains import Names, choose, with_named_parts
from dgjax.data.splitting.groups import linked
from dgjax.data.splitting.splits import PROTOCOLS
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.runtime import ranges, resizing
from dgjax.runtime.storage import PathLike


def load_data(
    source: Any = None,
    labels: Any = None,
    domains: Any = None,
    *,
    classes: Sequence[str] | None = None,
    groups: Any = None,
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
    groups_per_domain: bool = False,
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
        classes: The names that numbers in `labels` stand for. The model keeps their order.
        groups: The patient or object of each image. Each stays on one side of every split.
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
        group_column: Its column of patients or objects, or "none". By default, one that is called patient,
            subject, case, lesion or slide.
        groups_per_domain: Each domain has its own ids: patient 1 of one is not patient 1 of another.
        split_names: What the split column's values mean, such as "0=train,1=val,2=test,3=skip".
        encoding: The encoding of tables and lists, such as "cp932". By default, UTF-8 or UTF-16.
        pixel_range: Black and white in images of more than 8 bits, such as "0,4095", or "image".
            By default it is taken from the sources.
    """
    _check_options(protocol, seed, image_size, resize)
    _check_switches(skip_unreadable=skip_unreadable, groups_per_domain=groups_per_domain)
    pixel_range = ranges.parse(pixel_range)
    table = TableOptions(
        path_column, label_column, domain_column, split_column, group_column, split_names, encoding
    )
    is_path = source is None or arrays.is_path(source)
    if is_path and all(each is None for each in (labels, domains, classes, groups)):
        found, benchmark = open_catalog(
            source,
            root=root,
            lists=lists,
            official=protocol in ("official", "lrdg"),
            table=table,
            pixel_range=pixel_range,
            groups_per_domain=groups_per_domain,
        )
    elif is_path or labels is None or root or lists or table.given:
        raise ConfigError(
            "Give either a path, or images in memory with their labels: load_data(images, labels, domains). "
            "Those take no root, lists or columns, and a path takes no classes or groups."
        )
    else:
        found = open_arrays(source, labels, domains, groups, classes, pixel_range, groups_per_domain)
        benchmark = None
    found = with_named_parts(found, sources, target)
    checks.say_how_it_was_read(found)
    if protocol == "lrdg":
        protocol = _official_if_possible(found)
    source_names, target_names = choose(found, benchmark, sources, target)
    skipped = checks.require_usable(
        found, source_names + target_names, skip_unreadable, "--config.data.skip_unreadable"
    )

    used, source_names = divide.without_test_parts(found, source_names, protocol, bool(sources))
    used = linked(used, source_names)
    used, kept_out = divide.without_shared(used, source_names, target_names)
    used = _with_range(used, source_names, target_names, pixel_range)
    seen, unseen = _with_one_class_table(used, source_names, target_names)
    train, validation = zip(*divide.split_sources(used, seen, protocol, seed), strict=True)
    _require_two_classes(used, seen)
    checks.warn_of_labels(used, seen, unseen)
    halves = divide.split(used, unseen, protocol, seed) if PROTOCOLS[protocol].splits_target else []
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
        kept_out=kept_out,
    )


def load_images(
    path: Any,
    labels: Any = None,
    *,
    domains: Any = None,
    groups: Any = None,
    classes: Sequence[str] | None = None,
    labelled: bool = True,
    skip_unreadable: bool = False,
    lists: PathLike | None = None,
    pixel_range: str | None = None,
    groups_per_domain: bool = False,
    **table_options: str,
) -> tuple[Images, ...]:
    """The labelled images at `path`, whole: one set per domain, all with one table of classes.

    The options, with those for tables from `path_column` to `encoding`, are as in `load_data`.
    """
    table = TableOptions(**table_options)
    given = [path] if isinstance(path, Images) else list(arrays.items(path))
    if given and all(isinstance(each, Images) for each in given):
        return tuple(given)
    if labels is not None:
        are_numbers = all(name.removeprefix("-").isdecimal() for name in classes or ())
        names = arrays.labelled(path, labels, None, None if are_numbers else classes, pixel_range)[0]
        labels = [names.classes[label] for label in names.labels]
        found = open_arrays(path, labels, domains, groups, None, pixel_range, groups_per_domain)
    else:
        found, _ = open_catalog(
            path,
            lists=lists,
            table=table,
            pixel_range=pixel_range,
            groups_per_domain=groups_per_domain,
            unlabelled=not labelled,
        )
    checks.say_how_it_was_read(found)
    checks.require_usable(found, (), skip_unreadable, "--skip-unreadable")
    checks.warn(found, "", list(blanks.problems(found, checks.require_images(found))))
    found = linked(found, list(found.domains))
    return tuple(unify(found, checks.require_images(found)))


def group_names(paths: Any, **options: Any) -> dict[str, str]:
    """The patient, slide or clip of each image that has one, by its path."""
    sets = [each for path in arrays.items(paths) for each in load_images(path, labelled=False, **options)]
    return {each.path(i): each.group_name(i) for each in sets for i in range(len(each)) if each.group_name(i)}


def _check_options(protocol: str, seed: int, image_size: int, resize: str) -> None:
    protocols = [*PROTOCOLS, "lrdg"]
    if protocol not in protocols:
        raise ConfigError(unknown("protocol", protocol, protocols))
    resizing.parse(resize)
    for name, value, low, high in (("seed", seed, 0, 2**32 - 1), ("data.image_size", image_size, 1, 4096)):
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
            raise ConfigError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")


def _check_switches(**switches: Any) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise ConfigError(f"data.{name} must be True or False, not {value!r}.")


def _official_if_possible(found: Catalog) -> str:
    if any(np.any(parts != "") for parts in found.parts.values()):
        return "official"
    checks.say(
        found,
        "it came with no split, so a random tenth of each class validates: the official sizes, with other "
        "images. Results say official_sizes. For the official split, set data.lists.",
    )
    return "official_sizes"


def _with_range(found: Catalog, sources: Sequence[str], targets: Sequence[str], given: str | None) -> Catalog:
    """Unless a range was given, the sources alone choose it."""
    if given is None:
        chosen = blanks.fitting_range(found, [found.domains[name] for name in sources])
        found = found.with_range(chosen)
        if chosen:
            checks.say(found, f"data.pixel_range is {chosen}, taken from the sources.", logging.INFO)
        for name in targets:
            blanks.require_visible(found, found.domains[name])
    used = [found.domains[name] for name in sorted([*sources, *targets])]
    checks.warn(found, "", list(blanks.problems(found, used)))
    return found


def _with_one_class_table(
    found: Catalog, sources: Sequence[str], targets: Sequence[str]
) -> tuple[list[Images], list[Images]]:
    every = unify(found, [found.domains[name] for name in sources], [found.domains[name] for name in targets])
    return every[: len(sources)], every[len(sources) :]


def _require_two_classes(found: Catalog, sources: Sequence[Images]) -> None:
    present = {name for images in sources for name in present_classes(images)}
    if len(present) < 2:
        raise DataError(f"The sources of {found.name} hold one class, {present.pop()!r}. Training needs two.")


def _record(found: Catalog, benchmark: Benchmark | None, protocol: str, skipped: int) -> dict[str, Any]:
    """It is the same for every target and seed."""
    differences = checks.differences(found, benchmark)
    if differences:
        checks.say(
            found,
            "this copy is not the published one, so its results are not comparable with papers': "
            f"{'; '.join(differences)}.",
        )
    digests = np.concatenate([images.digests for images in found.domains.values()])
    record = {
        "dataset": found.name,
        "protocol": protocol,
        "counts": {name: len(images) for name, images in found.domains.items()},
        "classes": checks.class_count(found),
        "skipped": skipped,
        "duplicates": len(digests) - len(np.unique(digests)),
        "differs_from_published": bool(differences) if benchmark else None,
        "fingerprint": found.fingerprint,
    }
    if found.patients:
        record["groups"] = len(found.patients)
    unused = divide.unused_test_images(found, protocol)
    if unused:
        record["test_images"] = unused
    return record
