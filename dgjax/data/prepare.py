"""Writes a data set out: as a manifest, or as a TensorFlow Datasets folder of ArrayRecord files."""

import contextlib
import functools
import os
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from dgjax.data.checking.catalog import Catalog
from dgjax.data.images import Images
from dgjax.data.manifest import first_filled, read_file, strings, write_csv
from dgjax.data.names import clean
from dgjax.data.readers.tfds import INFO_FILE, NAME, VERSION, offline_tfds
from dgjax.data.readers.walk import absolute
from dgjax.data.request import ROLES
from dgjax.errors import DataError
from dgjax.runtime import storage
from dgjax.runtime.console import progress

_SHARD_BYTES = 2**28  # TFDS holds a shard in memory while it writes it

_Shard = Callable[[], Iterator[tuple[int, dict[str, Any]]]]


def write_manifest(found: Catalog, file: str) -> None:
    """Paths are relative where the images lie below the file. Records are first copied out to the cache."""
    manifest = found.manifest
    if not found.labelled_domains:
        manifest = manifest.replace(domain=first_filled(manifest["domain"], manifest.holder))
    paths = strings(manifest["path"])
    if manifest.store.read is not read_file:
        folder = storage.cache_dir("unpacked") / found.fingerprint
        copies = [str(folder / f"{place:08d}") for place in range(len(paths))]
        for path, copy in zip(progress(paths, desc="Copying out"), copies, strict=True):
            storage.write_bytes(copy, manifest.store.read(path))
        paths = copies
    start = os.path.dirname(absolute(file)) + "/"
    columns = [[path.removeprefix(start) for path in paths], *(strings(manifest[role]) for role in ROLES[1:])]
    write_csv(file, ROLES, zip(*columns, strict=True))


def prepare(found: Catalog, destination: str) -> None:
    """Writes the usable images, their bytes and order unchanged, with one TFDS split per domain."""
    target = storage.resolve(destination)
    remote = storage.is_remote(destination)
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise DataError(f"{target} already exists. Give a new or empty folder to prepare the data in.")
        near = storage.cache_dir("unpacked") if remote else pathlib.Path(target.parent)
        near.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".preparing-", dir=near) as scratch:
            built = _build(found, scratch)
            if remote:
                _upload(built, target)
            else:
                built.replace(target)
    except (OSError, RuntimeError) as error:  # ArrayRecord reports a full disk as the latter
        raise storage.cannot_write(target, error) from error


def _upload(built: pathlib.Path, target: epath.Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in sorted(built.iterdir(), key=lambda file: file.name == INFO_FILE):  # which marks it as whole
        epath.Path(file).copy(target / file.name)


def _build(found: Catalog, data_dir: str) -> pathlib.Path:
    domains = found.unified([name for name, images in found.domains.items() if len(images)])
    with (
        progress(desc="Preparing", total=sum(map(len, domains)), unit=" images") as bar,
        _quiet(),
        offline_tfds() as tfds,
    ):
        shards = [_shards(found, images, bar.update) for images in domains]
        splits = dict(zip(_split_names(domains), shards, strict=True))
        builder = _builder(tfds, found, domains[0].classes, splits)(
            data_dir=data_dir, file_format="array_record"
        )
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return pathlib.Path(builder.data_dir)


def _builder(tfds: Any, found: Catalog, classes: Sequence[str], splits: dict[str, list[_Shard]]) -> Any:
    """Not a GeneratorBasedBuilder: past a gigabyte, that one spills to disk through TensorFlow."""
    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(names=classes),
        **{text: tfds.features.Text() for text in ("domain", "part", "file_name")},
    }
    if found.group_names:
        features["group"] = tfds.features.Text()

    class Builder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name = NAME
        VERSION = tfds.core.Version(f"{VERSION}.0.0")
        code_path = None  # looking for it imports a package that TFDS does not install

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(
                builder=self,
                description=f"{found.name}, prepared by dgjax.",
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[_Shard]]:
            return splits

    return Builder


def _shards(found: Catalog, images: Images, tick: Callable[[], object]) -> list[_Shard]:
    shared = {"domain": images.name if found.labelled_domains else ""}

    def examples(positions: range) -> Iterator[tuple[int, dict[str, Any]]]:
        for i in positions:
            texts = {
                "part": found.splits[images.rows[i]],
                "file_name": clean(os.path.basename(images.path(i))),
            }
            if found.group_names:
                texts["group"] = images.group_name(i)
            yield i, {"image": images.read(i), "label": images.labels[i], **texts, **shared}
            tick()

    every = range(len(images))
    sizes = [len(images.read(i)) for i in every[:: len(images) // 32 + 1]]
    length = max(1, _SHARD_BYTES * len(sizes) // sum(sizes))
    return [functools.partial(examples, every[start : start + length]) for start in every[::length]]


def _split_names(domains: Sequence[Images]) -> list[str]:
    """TFDS allows only plain words, and keeps `all` for itself. The `domain` feature has the real name."""
    names = [re.sub(r"\W+", "_", images.name, flags=re.ASCII).strip("_") for images in domains]
    fits = all(names) and len({name.lower() for name in names} - {"all"}) == len(names)
    return names if fits else [f"domain_{i}" for i in range(len(names))]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """TFDS prints to stdout, which is for results."""
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        yield
