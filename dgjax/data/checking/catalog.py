"""A whole data set after checking: its domains, and the files that cannot be used."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from dgjax.data.checking import index
from dgjax.data.images import Images, has_changed, hash_bytes, range_mark, with_range
from dgjax.data.listing import Listing, Problem, Row
from dgjax.data.pixels.decode import END_OF_JPEG
from dgjax.errors import DataError
from dgjax.runtime.console import progress
from dgjax.runtime.storage import digest


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    name: str
    layout: str
    domains: dict[str, Images]  # usable images, by sorted domain, each with its own classes
    parts: dict[str, np.ndarray]  # per domain, the part of the data's own split that each image is in
    problems: list[Problem]
    traits: np.ndarray  # a row of `index.TRAITS` for each file, in no order
    labelled_domains: bool = True
    # The groups that the data names, such as patients, by their value in `Images.groups`.
    patients: dict[int, str] = dataclasses.field(default_factory=dict)
    given_classes: tuple[str, ...] = ()  # in the user's order
    published: bool = False  # a benchmark, which is split as its papers split it

    def traits_of(self, images: Images) -> np.ndarray:
        """A row of `index.TRAITS` for each of some of these images."""
        known = self.traits["digest"] ^ range_mark(images.pixel_range)
        order = np.argsort(known)
        return self.traits[order[np.searchsorted(known[order], images.digests)]]

    def replacing(self, domains: Sequence[Images]) -> "Catalog":
        """With these in place of the domains of the same names."""
        return dataclasses.replace(self, domains=self.domains | {images.name: images for images in domains})

    def keeping(self, masks: Mapping[str, np.ndarray]) -> "Catalog":
        """With only some images of the named domains."""
        kept = self.replacing([self.domains[name].take(mask) for name, mask in masks.items()])
        parts = {name: self.parts[name][mask] for name, mask in masks.items()}
        return dataclasses.replace(kept, parts=self.parts | parts)

    def with_range(self, pixel_range: str | None) -> "Catalog":
        return self.replacing([with_range(images, pixel_range) for images in self.domains.values()])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every usable image with its class, and its domain unless that is only a path."""
        named = self.labelled_domains
        return digest([[name if named else "", images.fingerprint] for name, images in self.domains.items()])


def from_listing(
    name: str, listing: Listing, keep_truncated: bool = False, groups_per_domain: bool = False
) -> Catalog:
    """Checks every file, and orders each domain as DomainBed does: by class, folder and file name."""
    rows = _in_order(listing.rows)
    store = listing.store
    names = [row.name for row in rows]
    traits, reasons = index.check(store, names)
    digests = traits["digest"]
    mended = {i for i, reason in reasons.items() if keep_truncated and reason == index.TRUNCATED}

    def read(i: int) -> bytes:
        try:
            content = store.read(names[i])
        except OSError as error:
            raise DataError(f"Cannot read {path(i)} any more: {error}. Restore it and run again.") from error
        if hash_bytes(content) != int(digests[i]):
            index.distrust(store, names[i])
            raise has_changed(path(i))
        return content + END_OF_JPEG if i in mended else content

    def path(i: int) -> str:
        return store.path(names[i])

    problems = listing.problems + [
        Problem(path(i), f"{reason}; kept, with the missing part grey")
        if i in mended
        else Problem(path(i), reason, "unusable", rows[i].domain)
        for i, reason in sorted(reasons.items())
    ]
    domains = {}
    parts = {}
    patients: dict[int, str] = {}
    for domain, usable in _by_domain(rows, set(reasons) - mended).items():
        shown = domain or listing.holder or name
        classes, labels = _number([rows[i].label for i in usable])
        own = digests[usable]
        images = Images(shown, classes, labels, own, own, own, np.array(usable, np.int64), read, path)
        domains[shown], named = _with_patients(images, [rows[i].group for i in usable], groups_per_domain)
        patients |= named
        parts[shown] = np.array([rows[i].part for i in usable], object)
    labelled_domains = any(row.domain for row in rows)
    return Catalog(name, listing.layout, domains, parts, problems, traits, labelled_domains, patients)


def from_memory(
    images: Images, domain_of: Sequence[str], patient_of: Sequence[str], groups_per_domain: bool = False
) -> Catalog:
    """Checks every image as a file is checked. Each domain keeps the order in which its images came."""
    traits = np.zeros(len(images), index.TRAITS)
    usable = np.ones(len(images), bool)
    problems = []
    for i in progress(range(len(images)), desc="Checking images", unit=" images"):
        traits[i], reason = index.inspect(images.read(i))
        if reason:
            usable[i] = False
            problems.append(Problem(images.path(i), reason, "unusable", domain_of[i]))
    domains = {}
    patients: dict[int, str] = {}
    where = np.array(domain_of)
    for name in sorted(set(domain_of)):
        own = np.flatnonzero(usable & (where == name))
        names = [patient_of[i] for i in own.tolist()]
        domains[name], named = _with_patients(images.take(own).named(name), names, groups_per_domain)
        patients |= named
    parts = _no_parts(domains)
    return Catalog("images", "given in memory", domains, parts, problems, traits, patients=patients)


def from_drawn(name: str, sets: Sequence[Images]) -> Catalog:
    """Images that dgjax drew itself, which need no checks."""
    domains = {images.name: images for images in sorted(sets, key=lambda images: images.name)}
    traits = np.zeros(sum(map(len, sets)), index.TRAITS)
    traits["digest"] = np.concatenate([images.digests for images in sets])
    traits["high"] = 255
    return Catalog(name, "drawn in memory", domains, _no_parts(domains), [], traits)


def _no_parts(domains: Mapping[str, Images]) -> dict[str, np.ndarray]:
    return {name: np.full(len(images), "", object) for name, images in domains.items()}


def _with_patients(images: Images, names: Sequence[str], per_domain: bool) -> tuple[Images, dict[int, str]]:
    """Puts each image that has a name in that group. Also returns each such group's name, by its value."""
    prefix = f"{images.name}/" if per_domain else ""
    value_of = {name: hash_bytes((prefix + name).encode(errors="backslashreplace")) for name in set(names)}
    value_of.pop("", None)
    if not value_of:
        return images, {}
    values = [value_of.get(name, own) for name, own in zip(names, images.groups.tolist(), strict=True)]
    patients = {value: prefix + name for name, value in value_of.items()}
    return dataclasses.replace(images, groups=np.array(values, np.uint64), group_names=patients), patients


def _in_order(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.domain, row.label, row.name.rpartition("/")))


def _by_domain(rows: list[Row], unusable: set[int]) -> dict[str, list[int]]:
    """A domain stays even if nothing in it is usable, so that the others keep their places and splits."""
    positions = collections.defaultdict(list)
    for i, row in enumerate(rows):
        positions[row.domain].append(i)
    return {domain: [i for i in own if i not in unusable] for domain, own in positions.items()}


def _number(names: list[str]) -> tuple[tuple[str, ...], np.ndarray]:
    position = {name: i for i, name in enumerate(sorted(set(names)))}
    return tuple(position), np.array([position[name] for name in names], np.int32)
