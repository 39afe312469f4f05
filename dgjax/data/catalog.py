"""A whole data set after checking: its domains, and everything that is wrong with it."""

import collections
import dataclasses
import difflib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from dgjax.data import blanks, index
from dgjax.data.images import Images, hash_bytes, join, present_classes, range_mark, relabel, with_range
from dgjax.data.listing import Listing, Problem, Row
from dgjax.data.names import class_key, spellings
from dgjax.data.pixels.decode import END_OF_JPEG
from dgjax.errors import DataError
from dgjax.runtime.storage import digest
from dgjax.runtime.words import listed


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    name: str
    layout: str
    domains: dict[str, Images]  # usable images, by sorted domain, each with its own classes
    parts: dict[str, np.ndarray]  # per domain, the part of the data's own split that each image is in
    problems: list[Problem]
    labelled_domains: bool = True
    # A row of `index.TRAITS` for each file. Images that were never files have none.
    traits: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, index.TRAITS))

    def looks(self, images: Images) -> np.ndarray:
        """The perceptual hash of each of some of these images."""
        known = self.traits["digest"] ^ range_mark(images.pixel_range)
        order = np.argsort(known)
        return self.traits["phash"][order[np.searchsorted(known[order], images.digests)]]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every usable image with its class, and its domain unless that is only a path."""
        named = self.labelled_domains
        return digest([[name if named else "", images.fingerprint] for name, images in self.domains.items()])


def build(
    name: str, listing: Listing, keep_truncated: bool = False, pixel_range: str | None = None
) -> Catalog:
    """Checks every file, and orders each domain as DomainBed does: by class, folder and file name."""
    rows, store = _in_order(listing.rows), listing.store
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
            raise DataError(
                f"{path(i)} has changed since the data was checked. Run the command again, and leave the "
                "images as they are while it runs."
            )
        return content + END_OF_JPEG if i in mended else content

    def path(i: int) -> str:
        return store.path(names[i])

    problems = listing.problems + [
        Problem(path(i), f"{reason}; kept, with the missing part grey")
        if i in mended
        else Problem(path(i), reason, "unusable", rows[i].domain)
        for i, reason in sorted(reasons.items())
    ]
    domains, parts = {}, {}
    for domain, usable in _by_domain(rows, set(reasons) - mended).items():
        shown = domain or listing.holder or name
        classes, labels = _number([rows[i].label for i in usable])
        own = digests[usable]
        images = Images(shown, classes, labels, own, own, np.array(usable, np.int64), read, path)
        domains[shown] = with_range(images, pixel_range)
        parts[shown] = np.array([rows[i].part for i in usable], object)
    readable = np.delete(np.arange(len(rows)), list(reasons))
    problems += blanks.problems(traits[readable], lambda i: path(readable[i]), pixel_range)
    return Catalog(name, listing.layout, domains, parts, problems, any(row.domain for row in rows), traits)


def from_sets(name: str, layout: str, sets: Sequence[Images]) -> Catalog:
    domains = {images.name: images for images in sorted(sets, key=lambda images: images.name)}
    return Catalog(
        name, layout, domains, {d: np.full(len(images), "", object) for d, images in domains.items()}, []
    )


def _in_order(rows: list[Row]) -> list[Row]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.domain, row.label].append(row)
    return [
        row for key in sorted(groups) for row in sorted(groups[key], key=lambda row: row.name.rpartition("/"))
    ]


def _by_domain(rows: list[Row], unusable: set[int]) -> dict[str, list[int]]:
    """A domain stays even if nothing in it is usable, so that the others keep their places and splits."""
    positions = collections.defaultdict(list)
    for i, row in enumerate(rows):
        positions[row.domain].append(i)
    return {domain: [i for i in own if i not in unusable] for domain, own in positions.items()}


def _number(names: list[str]) -> tuple[tuple[str, ...], np.ndarray]:
    position = {name: i for i, name in enumerate(sorted(set(names)))}
    return tuple(position), np.array([position[name] for name in names], np.int32)


def unify(deciding: Sequence[Images], others: Sequence[Images] = ()) -> list[Images]:
    """Gives `deciding` one table of classes, and `others` that table plus any classes of their own."""
    spelling = spellings(map(present_classes, deciding), map(present_classes, others))
    shared = {spelling[name] for images in deciding for name in present_classes(images)}
    return [
        relabel(images, sorted(shared | {spelling[name] for name in present_classes(images)}), spelling)
        for images in (*deciding, *others)
    ]


def class_problems(domains: Sequence[Images]) -> Iterator[Problem]:
    """Classes that some domains spell differently or lack."""
    present = {images.name: present_classes(images) for images in domains}
    spelling = spellings(present.values())
    holders = collections.Counter(name for own in present.values() for name in {spelling[n] for n in own})
    for domain, names in present.items():
        for name in (name for name in names if spelling[name] != name):
            yield Problem(f"{domain}/{name}", f"taken as another spelling of class {spelling[name]!r}")
        own = {spelling[name] for name in names}
        if missing := sorted(holders.keys() - own):
            only_here = {name for name in own if holders[name] == 1}
            hints = [_with_hint(name, only_here) for name in missing[:5]]
            yield Problem(domain, f"has no images of {listed(hints + missing[5:])}")


def _with_hint(missing: str, only_here: set[str]) -> str:
    keys = {class_key(name): name for name in only_here}
    close = difflib.get_close_matches(class_key(missing), keys, n=1, cutoff=0.7)
    return repr(missing) + (f" (rename {keys[close[0]]!r} if it is the same class)" if close else "")


@dataclasses.dataclass(frozen=True, eq=False)
class Copies:
    """The files with identical bytes among some domains that share a spelling of classes."""

    domains: Sequence[Images]

    @functools.cached_property
    def _all(self) -> Images:
        return join(self.domains)

    @functools.cached_property
    def _first(self) -> np.ndarray:
        """For each image, the position of the first one with the same bytes."""
        _, first, group = np.unique(self._all.digests, return_index=True, return_inverse=True)
        return first[group]

    def every(self) -> list[Problem]:
        return self._report(self._first != np.arange(len(self._all)))

    def with_two_labels(self) -> list[Problem]:
        return self._report(self._all.labels != self._all.labels[self._first])

    def crossing(self, boundary: int) -> list[Problem]:
        """Images from position `boundary` on that repeat one before it."""
        return self._report((self._first < boundary) & (np.arange(len(self._all)) >= boundary))

    def _report(self, chosen: np.ndarray) -> list[Problem]:
        return [self._problem(i, self._first[i]) for i in np.flatnonzero(chosen).tolist()]

    def _problem(self, i: int, first: int) -> Problem:
        images = self._all
        label, other = images.classes[images.labels[i]], images.classes[images.labels[first]]
        reason = (
            "duplicate: listed twice"
            if images.path(i) == images.path(first)
            else f"duplicate of {images.path(first)}"
        )
        labels = f", with two labels: {label!r} and {other!r}" if label != other else ""
        return Problem(images.path(i), reason + labels, "duplicate")
