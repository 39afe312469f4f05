"""From a name, a path or images to the sources and targets of one run, or to whole sets of images."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dgjax.data import arrays, benchmarks
from dgjax.data.benchmarks import Benchmark
from dgjax.data.checking import blanks, catalog, checks, opening
from dgjax.data.checking import classes as class_rules
from dgjax.data.checking.catalog import Catalog
from dgjax.data.images import Data, Images, Sources, present_classes, relabel
from dgjax.data.manifest import Manifest
from dgjax.data.names import guarded, is_number, unguarded
from dgjax.data.readers import memory
from dgjax.data.request import Options, Request
from dgjax.data.splitting import copies, divide
from dgjax.data.splitting.domains import Names, choose, with_named_parts
from dgjax.data.splitting.splits import PROTOCOLS
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.runtime import resizing
from dgjax.runtime.storage import PathLike
from dgjax.runtime.words import listed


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
    class_map: Any = None,
    group_pattern: str = "",
    find_copies: bool = True,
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
        resize: How images become square: "squash", "crop" to keep the centre, or "pad" to keep the whole
            picture and its proportions, on black. docs/images.md has the rest.
        lists: A folder of split lists, or one list, that says which images to use.
        skip_unreadable: Leaves out and counts files that cannot be used, instead of stopping.
        path_column: A table's column of paths, or a pattern of columns such as "{site}/{number}.png".
        label_column: Its column of labels, or "none" if the folders give the classes.
        domain_column: Its column of domains, or "none" to ignore one that has a usual name.
        split_column: Its column of the data's own split, or "none".
        group_column: Its column of patients or objects, or "none". By default, one that is called patient,
            subject, lesion, video or the like. A pattern such as "{farm}_{animal}" joins columns.
        groups_per_domain: Each domain has its own ids: patient 1 of one is not patient 1 of another.
        split_names: What the split column's values mean, such as "0=train,1=val,2=test,3=skip".
        encoding: The encoding of tables and lists, such as "cp932". By default, UTF-8 or UTF-16.
        class_map: Renames, merges and drops classes: "Grass=grassland,Other=", a mapping, or a file of pairs.
            "x=x" keeps a label that would be questioned, and "none" keeps every label.
        group_pattern: A regular expression that captures the group in an image's name or path, or "none".
            By default, the patients, clips, slides and photos that the names plainly state.
        find_copies: Looks for pictures that were saved again, resized, flipped or turned.
        pixel_range: Black and white in images of more than 8 bits, such as "0,4095", or "image".
            By default it is taken from the sources.
    """
    given = locals()
    options = {field.name: given[field.name] for field in dataclasses.fields(Options)}
    _check_options(protocol, seed, image_size, resize)
    request = Request.of(options, root=os.fspath(root or ""), official=protocol in ("official", "lrdg"))
    found = _open(source, labels, domains, groups, classes, request)
    found = with_named_parts(found, sources, target)
    checks.say_how_it_was_read(found)
    if protocol == "lrdg":
        protocol = _official_if_possible(found)
    source_names, target_names = choose(found, sources, target)
    skipped = checks.require_usable(found, source_names + target_names, "--config.data.skip_unreadable")

    used, source_names = divide.without_test_parts(found, source_names, bool(sources))
    used = copies.linked(used, source_names)
    used, kept_out = divide.without_shared(used, source_names, target_names)
    used = _with_range(used, source_names, target_names)
    every = used.unified(source_names, target_names)
    seen, unseen = every[: len(source_names)], every[len(source_names) :]
    checks.check_labels(used, seen, unseen)
    train, validation = zip(*divide.split_sources(used, seen, protocol, seed), strict=True)
    _require_two_classes(used, seen)
    halves = divide.split(used, unseen, protocol, seed) if PROTOCOLS[protocol].splits_target else []
    classes = seen[0].classes
    shape = int(image_size), resize
    return Data(
        found.name,
        int(seed),
        Sources(classes, source_names, train, validation, protocol, found.labelled_domains, *shape),
        targets=tuple([kept for kept, _ in halves] or unseen),
        target_holdouts=tuple(held_out for _, held_out in halves),
        domains=tuple(found.domains),
        record=_record(found, benchmarks.named(source), protocol, skipped),
        kept_out=kept_out,
    )


def _open(source: Any, labels: Any, domains: Any, groups: Any, classes: Any, request: Request) -> Catalog:
    is_path = source is None or arrays.is_path(source)
    is_described = any(each is not None for each in (labels, domains, groups, classes))
    if (is_path and is_described) or (not is_path and (labels is None or request.root)):
        raise ConfigError(
            "Give either a path, or images in memory with their labels: load_data(images, labels, domains). "
            "Those take no root, lists or columns, and a path takes no classes or groups."
        )
    if is_path:
        return catalog.check(opening.read(source, request), request)
    table = () if classes is None else memory.class_table(classes, labels)
    manifest = opening.read_given(
        source, request, labels, domains=domains, groups=groups, classes=table or None
    )
    table = tuple(dict.fromkeys(filter(None, (request.renames.get(name, name) for name in table))))
    if table and (strangers := sorted(set(manifest.distinct("label")) - set(table))):
        raise DataError(f"labels has {listed(strangers)}, which classes lacks: {listed(table, 20)}.")
    return dataclasses.replace(catalog.check(manifest, request), given_classes=table)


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
    **options: Any,
) -> tuple[Images, ...]:
    """Images, checked and whole: one set for each domain, all with one table of classes.

    `path` is one or more data sets, or the images themselves. The labels must suit `classes`, which are a
    model's, and are ignored unless `labelled`. The rest is as in `load_data`.
    """
    options |= {"skip_unreadable": skip_unreadable, "lists": lists, "pixel_range": pixel_range}
    options |= {"groups_per_domain": groups_per_domain}
    request = Request.of(options, labels="needed" if labelled else "ignored", classes=tuple(classes or ()))
    if loaded := already_loaded(path):
        return tuple(with_classes(loaded, request) if labelled else loaded)
    return tuple(whole(read(path, request, labels, domains=domains, groups=groups), request))


def already_loaded(given: Any) -> list[Images]:
    sets = given if isinstance(given, list | tuple) else [given]
    return list(sets) if all(isinstance(each, Images) for each in sets) else []


def with_classes(sets: Sequence[Images], request: Request) -> list[Images]:
    """Applies the class map and a model's check to sets that have been loaded."""
    labels = {guarded(name) for each in sets for name in present_classes(each)}
    names = class_rules.new_names(sorted(labels), request)
    spelling = {unguarded(old): new for old, new in names.items() if new}
    class_rules.require_the_models(set(spelling.values()), request)
    if not request.renames:
        return list(sets)
    sets = [relabel(each, sorted(set(spelling.values())), spelling) for each in sets]
    return [each.take(each.labels >= 0) for each in sets]


def read(source: Any, request: Request, labels: Any = None, **columns: Any) -> Manifest:
    """For a model: a label that is a number is a place among its classes, unless those are numbers."""
    if all(each is None for each in (labels, *columns.values())):
        manifest = opening.read(source, request)
    else:
        places = None if all(map(is_number, request.classes)) else request.classes
        manifest = opening.read_given(source, request, labels, classes=places, **columns)
    class_rules.require_the_models(manifest.distinct("label"), request)
    return manifest


def whole(manifest: Manifest, request: Request) -> list[Images]:
    found = catalog.check(manifest, request)
    checks.say_how_it_was_read(found)
    checks.require_usable(found)
    usable = checks.require_images(found)
    checks.warn(found, "", list(blanks.problems(found.traits, usable)))
    if request.labels == "ignored":  # batches, in the table's order
        usable.sort(key=lambda images: images.rows[0])
    names = [images.name for images in usable]
    return copies.linked(found, names).unified(names)


def group_names(paths: Any, classes: Sequence[str] = (), **options: Any) -> dict[str, str]:
    """The patient, slide or clip of each image that has one, by its path. No image is opened."""
    if loaded := already_loaded(paths):
        return {
            each.path(i): name for each in loaded for i in range(len(each)) if (name := each.group_name(i))
        }
    given = [each for each in arrays.items(paths) if arrays.is_path(each)]
    if not given:
        return {}
    manifest = opening.read(given, Request.of(options, labels="ignored", classes=tuple(classes)))
    return {manifest.store.shown(path): group for path, group in manifest.rows("path", "group") if group}


def _check_options(protocol: str, seed: int, image_size: int, resize: str) -> None:
    protocols = [*PROTOCOLS, "lrdg"]
    if protocol not in protocols:
        raise ConfigError(unknown("protocol", protocol, protocols))
    resizing.parse(resize)
    for name, value, low, high in (("seed", seed, 0, 2**32 - 1), ("data.image_size", image_size, 1, 4096)):
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
            raise ConfigError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")


def _official_if_possible(found: Catalog) -> str:
    if np.any(found.splits != ""):
        return "official"
    checks.say(
        found,
        "it came with no split, so a random tenth of each class validates: the official sizes, with other "
        "images. Results say official_sizes. For the official split, set data.lists.",
    )
    return "official_sizes"


def _with_range(found: Catalog, sources: Sequence[str], targets: Sequence[str]) -> Catalog:
    """Unless a range was given, the sources alone choose it."""
    if found.request.pixel_range is None:
        chosen = blanks.fitting_range(found.traits, [found.domains[name] for name in sources])
        found = found.with_range(chosen)
        if chosen:
            checks.inform(found, f"data.pixel_range is {chosen}, taken from the sources.")
        for name in targets:
            blanks.require_visible(found.traits, found.domains[name])
    used = [found.domains[name] for name in sorted([*sources, *targets])]
    checks.warn(found, "", list(blanks.problems(found.traits, used)))
    return found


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
    if found.group_names:
        record["groups"] = len(found.group_names)
    unused = divide.unused_test_images(found)
    if unused:
        record["test_images"] = unused
    return record
