"""A manifest after its files have been opened: the usable images of each domain, and all that is wrong."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgjax.data.checking import classes, index
from dgjax.data.images import Images, hash_bytes, relabel, with_range
from dgjax.data.manifest import Manifest, Store, strings
from dgjax.data.pixels.decode import END_OF_JPEG
from dgjax.data.problems import Problem, bullets
from dgjax.data.request import Request
from dgjax.errors import DataError
from dgjax.runtime.storage import digest
from dgjax.runtime.words import count, listed


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    manifest: Manifest
    request: Request
    domains: dict[str, Images]  # in sorted order, with their labels as they were typed
    traits: np.ndarray  # by `Images.rows`: a row of `index.TRAITS`
    splits: np.ndarray  # likewise: the part of the data's own split
    labelled_domains: bool
    given_classes: tuple[str, ...] = ()  # in the user's order

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def layout(self) -> str:
        return "\n  ".join(self.manifest.layout)

    @property
    def group_names(self) -> Mapping[int, str]:
        """The groups that the data names, such as patients, by their value in `Images.groups`."""
        return next(iter(self.domains.values())).group_names

    @functools.cached_property
    def published(self) -> bool:
        """Whether it is a benchmark, which is split as its papers split it."""
        return self.manifest.benchmark is not None and not self.manifest.has("group").any()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every usable image with its class, and its domain unless that is only a path."""
        named = self.labelled_domains
        return digest([[name if named else "", images.fingerprint] for name, images in self.domains.items()])

    def names_of(self, groups: np.ndarray) -> list[str]:
        """Those of some groups that the data names, as opposed to being just a picture."""
        return sorted(filter(None, map(self.group_names.get, set(groups.tolist()))))

    def parts(self, name: str) -> np.ndarray:
        return self.splits[self.domains[name].rows]

    def replacing(self, domains: Sequence[Images]) -> "Catalog":
        """With these in place of the domains of the same names."""
        return dataclasses.replace(self, domains=self.domains | {images.name: images for images in domains})

    def with_range(self, pixel_range: str | None) -> "Catalog":
        return self.replacing([with_range(images, pixel_range) for images in self.domains.values()])

    def unified(self, deciding: Sequence[str], others: Sequence[str] = ()) -> list[Images]:
        """The named domains with one table of classes, which the `deciding` ones choose."""
        first, rest = ([self.domains[name] for name in names] for names in (deciding, others))
        if self.given_classes:  # whole, even if one has no image, so that each number keeps its meaning
            return [relabel(images, self.given_classes) for images in (*first, *rest)]
        return classes.unify(first, rest, self.published)


def check(manifest: Manifest, request: Request) -> Catalog:
    """Opens every file that has not been opened before."""
    rows = _in_order(_usable(manifest, request), request)
    paths = strings(rows["path"])
    traits, reasons = index.check(rows.store, paths)
    keeps_truncated = manifest.benchmark is not None and manifest.benchmark.keep_truncated
    mended = {i for i, reason in reasons.items() if keeps_truncated and reason == index.TRUNCATED}

    def read(i: int) -> bytes:
        content = _unchanged(rows.store, paths[i], int(traits["digest"][i]))
        return content + END_OF_JPEG if i in mended else content

    typed, labels = rows.numbered("label")
    every = Images.of("", typed, labels, traits["digest"], read, lambda i: rows.store.shown(paths[i]))
    every = _with_groups(dataclasses.replace(every, hashes=traits["phash"]), rows, request.groups_per_domain)
    names, domain_of = rows.numbered("domain")
    problems = list(rows.problems)
    for i, reason in sorted(reasons.items()):
        if i in mended:
            problems.append(Problem(every.path(i), f"{reason}; kept, with the missing part grey"))
        elif reason != index.SHEET:
            problems.append(
                Problem(every.path(i), reason, "unusable", names[domain_of[i]] or manifest.holder)
            )
    # A domain stays even if nothing in it is usable, so that the others keep their places and splits.
    usable = np.setdiff1d(every.rows, list(reasons.keys() - mended))
    usable = usable[np.argsort(domain_of[usable], kind="stable")]
    members = np.split(usable, np.searchsorted(domain_of[usable], range(1, len(names))))
    sets = [every.take(own).named(name or manifest.holder) for name, own in zip(names, members, strict=True)]
    parts, part_of = rows.numbered("split")
    splits = np.array(parts, object)[part_of]
    found = Catalog(manifest.noting(problems=problems), request, {}, traits, splits, any(names))
    return found.replacing(sets).with_range(request.pixel_range)


def _usable(manifest: Manifest, request: Request) -> Manifest:
    """Without the rows that have a fault or lack a needed label, which become problems."""
    shown = manifest.store.shown
    faulty = manifest.where(manifest.has("fault")).rows("path", "fault", "domain")
    problems = [Problem(shown(path), fault, "unusable", domain) for path, fault, domain in faulty]
    rows = manifest.where(~manifest.has("fault"))
    if not request.keeps_unlabelled and (request.labels == "needed" or problems or rows.has("label").any()):
        unlabelled = sorted(
            os.path.split(shown(path)) for path in strings(rows.where(~rows.has("label"))["path"])
        )
        for folder, own in itertools.groupby(unlabelled, lambda halves: halves[0]):
            names = [name for _, name in own]
            problems.append(
                Problem(folder, f"left out: {count(len(names), 'image')} with no label ({listed(names, 3)})")
            )
        rows = rows.where(rows.has("label"))
    if not len(rows):
        raise DataError(f"{manifest.name} holds no usable image:{bullets([*problems, *manifest.problems])}")
    return rows.noting(problems=problems)


def _in_order(rows: Manifest, request: Request) -> Manifest:
    """As DomainBed orders each domain: by class, folder and file name."""
    if rows.keeps_order or request.labels == "ignored":
        return rows
    keys = pa.table([rows.numbered("label")[1], *rows.folders_and_names()], ["label", "folder", "name"])
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
    return rows.replace(table=rows.table.take(order))


def _with_groups(images: Images, rows: Manifest, per_domain: bool) -> Images:
    """A named group's value is a hash of its name, and so is the same in every load."""
    if per_domain:
        pairs = rows.rows("domain", "group")
        rows = rows.replace(group=[group and f"{domain or rows.holder}/{group}" for domain, group in pairs])
    names, places = rows.numbered("group")
    values = [hash_bytes(name.encode(errors="backslashreplace")) for name in names]
    groups = np.where(rows.has("group"), np.array(values, np.uint64)[places], images.digests)
    named = {value: name for value, name in zip(values, names, strict=True) if name}
    return dataclasses.replace(images, groups=groups, group_names=named)


def _unchanged(store: Store, path: str, known: int) -> bytes:
    try:
        content = store.read(path)
    except OSError as error:
        raise DataError(
            f"Cannot read {store.shown(path)} any more: {error}. Restore it and run again."
        ) from error
    if hash_bytes(content) != known:
        index.distrust(store, path)
        raise DataError(
            f"{store.shown(path)} has changed since the data was checked. Run the command again, and leave "
            "the images as they are while it runs."
        )
    return content
