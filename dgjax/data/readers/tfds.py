"""Reads prepared TensorFlow Datasets folders, without TensorFlow.

Records are read directly. TFDS's own sources return palette and CMYK images in wrong colours, and cannot
index TFRecord files, its default format.
"""

import contextlib
import functools
import glob
import os
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from dgjax.data.manifest import Manifest, Store
from dgjax.data.names import clean, guarded, part_of
from dgjax.data.readers.unpack import cached, mirror
from dgjax.data.readers.walk import absolute
from dgjax.data.request import Request
from dgjax.errors import DataError
from dgjax.runtime import storage
from dgjax.runtime.console import progress
from dgjax.runtime.words import count, listed

VERSION = 1  # the major version of the sets that `prepare` writes
NAME = "dgjax_images"
INFO_FILE = "dataset_info.json"


@contextlib.contextmanager
def offline_tfds() -> Iterator[Any]:
    """The library, kept from looking each builder up in a public bucket. That has no public switch."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    before, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
    try:
        yield tfds
    finally:
        gcs_utils._is_gcs_disabled = before


def folders_named(path: str, root: str) -> list[str]:
    """The sets that a TFDS name or a pattern stands for, such as `domainnet/*`. None for any other path."""
    name = path.removeprefix("tfds:")
    home = root or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    in_home = name if storage.is_remote(name) else os.path.join(home, name)
    if name == path and ("*" not in path or os.path.exists(path)):
        return [] if os.path.exists(path) or os.path.isabs(path) else prepared_folders(absolute(in_home))
    for pattern in [in_home] if name != path else [name, in_home]:
        matches = (
            [mirror(pattern.removesuffix("/*"))]
            if storage.is_remote(pattern)
            else glob.glob(absolute(pattern))
        )
        if folders := {folder for match in matches for folder in prepared_folders(match)}:
            return sorted(folders)
    raise DataError(
        f"No prepared TensorFlow Datasets set matches {name}, here or in {home}. Set data.root or "
        "TFDS_DATA_DIR to the folder that holds it. For ordinary folders, give the one above the domains."
    )


def prepared_folders(path: str) -> list[str]:
    """The newest version of each prepared set at `path`, which may also hold its versions or configs."""
    for pattern in ("", "[0-9]*.*.*", "*/[0-9]*.*.*"):
        infos = glob.glob(os.path.join(glob.escape(path), pattern, INFO_FILE))
        folders = [
            os.path.dirname(info) for info in infos if _is_prepared(os.path.dirname(info), bool(pattern))
        ]
        if folders:
            folders.sort(key=lambda folder: [int(n) for n in re.findall(r"\d+", os.path.basename(folder))])
            return sorted({os.path.dirname(folder): folder for folder in folders}.values())
    return []


def _is_prepared(folder: str, versioned: bool) -> bool:
    """Hugging Face's folders have a file of the same name, but no `features.json`."""
    finished = not versioned or re.fullmatch(r"\d+\.\d+\.\d+", os.path.basename(folder))
    return bool(finished) and os.path.isfile(os.path.join(folder, "features.json"))


def read_prepared(folders: Sequence[str], request: Request) -> Manifest:
    """Each set is a domain. Within one set, a `domain` feature or else the splits' names give domains."""
    if request.for_tables:
        raise DataError(
            f"{folders[0]} is a prepared set. Give {listed(request.for_tables)} when preparing it."
        )
    files = sorted(entry.path for folder in folders for entry in os.scandir(folder) if entry.is_file())
    folder, rows = cached(files, lambda _: _scan(folders))
    if not rows:
        raise DataError(f"{listed(folders)} holds no image.")
    root = os.path.commonpath(folders)
    names, labels, domains, splits, groups, places = zip(*rows, strict=True)
    paths = [f"{root}/{name}" for name in names]
    place_of = dict(zip(paths, places, strict=True))
    shard = functools.cache(_Shard)

    def read(path: str) -> bytes:
        file, position, image = place_of[path]
        return b"".join(shard(file).features(position)[image].bytes_list.value)

    store = Store(root, read=read, stamp=lambda path: folder)
    layout = f"TensorFlow Datasets, {count(len(folders), 'prepared set')}"
    manifest = Manifest.of(layout, store, paths, label=labels, domain=domains, split=splits, group=groups)
    return manifest.replace(fault=["" if label else "no label" for label in labels], has_final_groups=True)


def _scan(folders: Sequence[str]) -> list[tuple[Any, ...]]:
    """Reads every record once, for its label and position."""
    infos = [_info(folder) for folder in folders]
    rows: list[tuple[Any, ...]] = []
    for folder, info, name in zip(folders, infos, _set_names(folders, infos), strict=True):
        by_split = not name and len(info.splits) > 1 and not any(map(part_of, info.splits))
        for split in info.splits.values():
            prefix = f"{name}/{split.name}".lstrip("/")
            own = list(_scan_split(folder, info, split, split.name if by_split else name, prefix))
            if len(own) != split.num_examples:
                raise DataError(
                    f"{folder} has {len(own):,} of the {split.num_examples:,} records of {split.name}. Copy "
                    "it again."
                )
            rows += own
    return rows


def _set_names(folders: Sequence[str], infos: Sequence[Any]) -> list[str]:
    """What tells several sets apart: their configs, their names, or else their folders."""
    if len(folders) == 1:
        return [""]
    places = [os.path.relpath(folder, os.path.commonpath(folders)) for folder in folders]
    choices = ([info.config_name for info in infos], [info.name for info in infos], places)
    return next(names for names in choices if all(names) and len(set(names)) == len(names))


def _info(folder: str) -> Any:
    try:
        with offline_tfds() as tfds:
            info = tfds.builder_from_directory(folder).info
    except Exception as error:  # TFDS passes on whatever its parsers raise
        raise DataError(f"Cannot open the prepared set {folder}: {error}. Prepare it again.") from error
    if info.name == NAME and info.version.major > VERSION:
        raise DataError(
            f"{folder} has format version {info.version}, from a later dgjax. Upgrade dgjax to read it."
        )
    if info.file_format and info.file_format.value not in ("array_record", "tfrecord"):
        raise DataError(
            f"{folder} holds {info.file_format.value} files. Prepare it as array_record or tfrecord."
        )
    return info


def _feature(info: Any, kind: str, usual: str, folder: str) -> str:
    features = info.features.items() if hasattr(info.features, "items") else ()
    names = [name for name, feature in features if type(feature).__name__ == kind and name != "domain"]
    if usual not in names and len(names) != 1:
        raise DataError(
            f"{folder} needs one {kind} feature, or one called {usual!r}. It has {listed(names) or 'none'}."
        )
    return usual if usual in names else names[0]


def _scan_split(folder: str, info: Any, split: Any, domain: str, prefix: str) -> Iterator[tuple[Any, ...]]:
    image, label = _feature(info, "Image", "image", folder), _feature(info, "ClassLabel", "label", folder)
    names = {name: getattr(feature, "names", None) for name, feature in info.features.items()}
    files = (os.path.join(folder, name) for name in split.filenames)
    records = ((file, *example) for file in files for example in _Shard(file).examples())
    bar = progress(records, desc=f"Reading labels of {prefix}", total=split.num_examples)
    for number, (file, position, features) in enumerate(bar):
        text = functools.partial(_text, features, names)
        name = f"{prefix}/{number:08d} {os.path.basename(text('file_name'))}".rstrip()
        place = file, position, image
        if info.name == NAME:
            yield name, guarded(text(label)), text("domain") or domain, text("part"), text("group"), place
        else:
            yield name, text(label), text("domain") or domain, part_of(split.name), "", place


def _text(features: Any, names: dict[str, Any], key: str) -> str:
    if key not in features:
        return ""
    if not features[key].int64_list.value:
        return clean(b"".join(features[key].bytes_list.value).decode(errors="replace"))
    number = features[key].int64_list.value[0]
    return "" if number < 0 else clean(names[key][number]) if number < len(names[key] or ()) else str(number)


class _Shard:
    """One file of records. A position is an index in ArrayRecord, and a byte offset in TFRecord."""

    def __init__(self, file: str) -> None:
        self.file, self._lock = file, threading.Lock()
        self._indexed = ".array_record" in os.path.basename(file)

    @functools.cached_property
    def _reader(self) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        os.stat(self.file)  # the reader would take a missing file for an empty one
        return ArrayRecordReader(self.file, options="readahead_buffer_size:0", file_reader_buffer_size=32768)

    def examples(self) -> Iterator[tuple[int, Any]]:
        try:
            for position in range(self._reader.num_records()) if self._indexed else self._offsets():
                yield position, self.features(position)
        except OSError as error:
            raise DataError(
                f"Cannot read {self.file}: {error.strerror or error}. Copy or prepare it again."
            ) from error

    def _offsets(self) -> Iterator[int]:
        """A TFRecord is 8 bytes of length, a 4-byte checksum, the content and another checksum."""
        with open(self.file, "rb") as file:
            while len(header := file.read(8)) == 8:
                yield file.tell() - 8
                file.seek(struct.unpack("<Q", header)[0] + 8, os.SEEK_CUR)

    def features(self, position: int) -> Any:
        from tensorflow_datasets.proto import tf_example_pb2

        try:
            return tf_example_pb2.Example.FromString(self._record(position)).features.feature
        except OSError:
            raise
        except Exception as error:  # from protobuf or ArrayRecord's C++
            raise OSError(f"a record is damaged ({error})") from error

    def _record(self, position: int) -> bytes:
        if self._indexed:
            with self._lock:
                return bytes(self._reader.read([position])[0])
        with open(self.file, "rb") as file:
            file.seek(position)
            (length,) = struct.unpack("<Q4x", file.read(12))
            return file.read(min(length, os.path.getsize(self.file)))
