"""The values that the rest of dgjax sees: a set of images, the sources, and the data of one run."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from dgjax.errors import DataError
from dgjax.runtime.storage import digest

Reader = Callable[[int], bytes]
Namer = Callable[[int], str]
_COLUMNS = ("labels", "digests", "groups", "pictures", "hashes", "rows")


def hash_bytes(content: bytes) -> int:
    """64 bits of SHA-256, which processors compute faster than disks read."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def range_mark(pixel_range: str | None) -> np.uint64:
    """What a range changes in every digest, so that no cache or stage serves another range."""
    return np.uint64(hash_bytes(pixel_range.encode()) if pixel_range else 0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Images:
    """An ordered set of labelled image files, read on demand from wherever they are kept."""

    name: str  # the domain, or several joined by "+"
    classes: tuple[str, ...]
    labels: np.ndarray  # int32 indices into `classes`
    digests: np.ndarray  # uint64 hash of each file's bytes, and of `pixel_range`
    groups: np.ndarray  # uint64, equal for images that stay on one side of any split and count once
    pictures: np.ndarray  # uint64, equal for copies of one picture
    hashes: np.ndarray  # uint64 perceptual hash, or 0 if it is blank or has not been checked
    rows: np.ndarray  # where each image is in its catalog
    _read: Reader
    _path: Namer
    pixel_range: str | None = None  # change it through `with_range`
    group_names: Mapping[int, str] = dataclasses.field(default_factory=dict)  # by value in `groups`

    @classmethod
    def of(
        cls,
        name: str,
        classes: Sequence[str],
        labels: np.ndarray,
        digests: np.ndarray,
        read: Reader,
        path: Namer,
    ) -> "Images":
        """Each image is a picture and a group of its own."""
        columns = labels, digests, digests, digests, np.zeros_like(digests), np.arange(len(labels))
        return cls(name, tuple(classes), *columns, read, path)

    @classmethod
    def from_bytes(
        cls, name: str, classes: Sequence[str], blobs: Sequence[bytes], labels: Any, paths: Sequence[str] = ()
    ) -> "Images":
        """A set held in memory. `blobs` are the contents of image files."""
        labels = np.array(labels, np.int32)
        if labels.shape != (len(blobs),) or np.any((labels < 0) | (labels >= len(classes))):
            raise DataError(f"{name} needs one label from 0 to {len(classes) - 1} for each of its images.")
        digests = np.array([hash_bytes(blob) for blob in blobs], np.uint64)
        path = paths.__getitem__ if paths else lambda i: f"{name}/{i}"
        return cls.of(name, classes, labels, digests, tuple(blobs).__getitem__, path)

    def named(self, name: str) -> "Images":
        return dataclasses.replace(self, name=name)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Images({self.name!r}, {len(self)} images, {len(self.classes)} classes)"

    def path(self, i: int) -> str:
        """Where image `i` comes from, for display."""
        return self._path(int(self.rows[i]))

    def group_name(self, i: int) -> str:
        """The patient, slide or clip of image `i`, or "" if its group is only a picture."""
        return self.group_names.get(int(self.groups[i]), "")

    def read(self, i: int) -> bytes:
        """The file of image `i`. Any thread may call this."""
        return self._read(int(self.rows[i]))

    def take(self, indices: npt.ArrayLike | slice) -> "Images":
        """The images at `indices` (or under a mask), in that order, with the same table of classes."""
        at: Any = indices if isinstance(indices, slice) else np.asarray(indices)
        at = at if isinstance(at, slice) or at.size else slice(0)
        return dataclasses.replace(self, **{name: getattr(self, name)[at] for name in _COLUMNS})

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the files' bytes and class names, in order. Paths and times play no part."""
        names = np.array([hash_bytes(name.encode(errors="replace")) for name in self.classes], "<u8")
        content = self.digests.astype("<u8").tobytes() + names[self.labels].tobytes()
        return hashlib.sha256(content).hexdigest()[:16]


def present_classes(images: Images) -> list[str]:
    return [images.classes[label] for label in np.unique(images.labels)]


def relabel(images: Images, classes: Sequence[str], spelling: Mapping[str, str] | None = None) -> Images:
    """The same images indexed into `classes`, which holds every class present, as `spelling` renames it."""
    position = {name: i for i, name in enumerate(classes)}
    moved = np.array([position.get((spelling or {}).get(c, c), -1) for c in images.classes], np.int32)
    return dataclasses.replace(images, classes=tuple(classes), labels=moved[images.labels])


def with_range(images: Images, pixel_range: str | None) -> Images:
    """The same files, with another range from black to white for those of more than 8 bits."""
    if pixel_range == images.pixel_range:
        return images
    digests = images.digests ^ range_mark(images.pixel_range) ^ range_mark(pixel_range)
    return dataclasses.replace(images, digests=digests, pixel_range=pixel_range)


def join(sets: Sequence[Images]) -> Images:
    """Several sets as one, in order, with classes matched by name. The first set's keep their places."""
    if len(sets) == 1:
        return sets[0]
    classes = tuple(dict.fromkeys(name for images in sets for name in images.classes))
    sets = [relabel(with_range(images, sets[0].pixel_range), classes) for images in sets]
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(images, name) for images in sets]) for name in _COLUMNS
    }
    joined = dataclasses.replace(sets[0], name="+".join(images.name for images in sets), **columns)
    if all(images._read is joined._read for images in sets):  # of one catalog
        return joined
    owner = np.repeat(np.arange(len(sets)), [len(images) for images in sets])
    return dataclasses.replace(
        joined,
        rows=np.arange(len(owner)),
        _read=lambda i: sets[owner[i]]._read(int(joined.rows[i])),
        _path=lambda i: sets[owner[i]]._path(int(joined.rows[i])),
        group_names={value: name for images in sets for value, name in images.group_names.items()},
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Sources:
    """All that training may see. Nothing in it depends on the target's images."""

    classes: tuple[str, ...]  # every label in `train` and `validation` indexes this
    names: tuple[str, ...]
    train: tuple[Images, ...]  # one per source
    validation: tuple[Images, ...]
    protocol: str = "domainbed"
    labelled_domains: bool = True  # if not, there is one source that holds everything
    image_size: int = 224
    resize: str = "squash"  # or "crop": the shorter side to `image_size`, then the centre
    soft_labels: Mapping[int, np.ndarray] | None = None  # a probability for each class, by the image's digest

    @property
    def pixel_range(self) -> str | None:
        return self.train[0].pixel_range

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the images, their labels and their split. It leaves out `image_size` and `resize`."""
        # Without domain labels, the one source is named after its folder, and a path must not count.
        names = self.names if self.labelled_domains else None
        parts = [[images.fingerprint for images in part] for part in (self.train, self.validation)]
        if self.soft_labels:
            parts.append([str(hash_bytes(np.stack([*self.soft_labels.values()]).tobytes()))])
        return digest([self.classes, names, self.protocol, parts])


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """A data set divided for one run."""

    name: str
    seed: int
    sources: Sources
    targets: tuple[Images, ...]  # the part of each target domain that the protocol scores
    target_holdouts: tuple[Images, ...]  # the rest of each; no entries if targets are scored whole
    domains: tuple[str, ...]  # all that were found, chosen or not
    record: dict[str, Any]  # what a result says about its data, as JSON
    # By target, its images that share a picture or a patient with the sources, and so are not scored.
    kept_out: dict[str, int] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def target(self) -> Images | None:
        """All targets as one set, or None when every domain is a source."""
        return join(self.targets) if self.targets else None
