"""Fetches a benchmark from its public source into the cache. A download that breaks off is resumed."""

import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from dgjax.errors import DataError
from dgjax.runtime import hub, storage, transfer
from dgjax.runtime.console import log
from dgjax.runtime.transfer import Remote

VERSION = 1
_PACS_SHA256 = "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5"
_TERRA = "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps"
_DOMAINNET = "http://csr.bu.edu/ftp/visda/2019/multi-source"


class Source(NamedTuple):
    fetch: Callable[[pathlib.Path], None] | None  # into a folder. None if no host is known to serve scripts
    by_hand: str


def _from_hub(name: str, revision: str, folder: pathlib.Path, checksums: dict[str, str] | None) -> None:
    """The files that have `checksums`, or else the parquet files that the hub lists with theirs."""
    where = {"repo_type": "dataset", "revision": revision}
    try:
        api = hub.client(name, "README.md", **where)
        if checksums is None:
            files = api.list_repo_tree(name, recursive=True, **where)
            checksums = {file.path: file.lfs.sha256 for file in files if file.path.endswith(".parquet")}
        for file, checksum in checksums.items():
            kept = folder / pathlib.PurePath(file).name
            if not kept.exists():
                with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                    fetched = api.hf_hub_download(name, file, local_dir=scratch, **where)
                    transfer.keep_if_sound(pathlib.Path(fetched), kept, checksum)
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between its versions.
        raise OSError(hub.reason(error)) from error


def _pacs(folder: pathlib.Path) -> None:
    checksums = {"data/train-00000-of-00001.parquet": _PACS_SHA256}
    _from_hub("flwrlabs/pacs", "394113073258ead631f617d2e13bb377c0715c4b", folder, checksums)


def _office_home(folder: pathlib.Path) -> None:
    _from_hub("flwrlabs/office-home", "2a083645e3177afbd91ba4fa2651238f8994d335", folder, None)


def _terra(folder: pathlib.Path) -> None:
    for file in ("eccv_18_annotations.tar.gz", "eccv_18_all_images_sm.tar.gz"):
        transfer.fetch(Remote(f"{_TERRA}/{file}"), folder / file)


def _domainnet(folder: pathlib.Path) -> None:
    for path, checksum in _DOMAINNET_FILES.items():
        transfer.fetch(Remote(f"{_DOMAINNET}/{path}", checksum), folder / pathlib.PurePath(path).name)


# The checksums are those that TensorFlow Datasets records for the same addresses.
_DOMAINNET_FILES = {
    "domainnet/txt/clipart_test.txt": "62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b",
    "domainnet/txt/clipart_train.txt": "affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312",
    "domainnet/txt/infograph_test.txt": "413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136",
    "domainnet/txt/infograph_train.txt": "36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda",
    "domainnet/txt/painting_test.txt": "11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97",
    "domainnet/txt/painting_train.txt": "f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b",
    "domainnet/txt/quickdraw_test.txt": "2a00a60650a453c65c356da748fec54084a197272137c440e7d52d08947357bf",
    "domainnet/txt/quickdraw_train.txt": "3a5edd3bc215772010eebc87f158707703dd7e48091d13b816af81326a9d1c0f",
    "domainnet/txt/real_test.txt": "2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c",
    "domainnet/txt/real_train.txt": "19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289",
    "domainnet/txt/sketch_test.txt": "3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840",
    "domainnet/txt/sketch_train.txt": "72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f",
    "groundtruth/clipart.zip": "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
    "groundtruth/painting.zip": "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
    "infograph.zip": "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
    "quickdraw.zip": "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
    "real.zip": "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
    "sketch.zip": "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
}
SOURCES = {
    "pacs": Source(
        _pacs, "the parquet file of https://huggingface.co/datasets/flwrlabs/pacs, or any copy of PACS"
    ),
    "vlcs": Source(
        None, "VLCS.tar.gz, whose address is in download.py of https://github.com/facebookresearch/DomainBed"
    ),
    "office_home": Source(_office_home, "the zip file from https://www.hemanthdv.org/officeHomeDataset.html"),
    "terra_incognita": Source(
        _terra,
        "eccv_18_all_images_sm.tar.gz and eccv_18_annotations.tar.gz from "
        "https://lila.science/datasets/caltech-camera-traps",
    ),
    "domainnet": Source(
        _domainnet, "the six cleaned zip files and twelve lists from http://ai.bu.edu/M3SDA/"
    ),
}


def download(name: str) -> str:
    """The folder with a benchmark's files. It exists only once all of them are whole."""
    import filelock

    folder = storage.cache_dir("downloads") / f"{name}-v{VERSION}"
    if not folder.is_dir():
        with filelock.FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                _download_all(name, folder)
    return str(folder)


def _download_all(name: str, folder: pathlib.Path) -> None:
    fetch, by_hand = SOURCES[name]
    advice = (
        f"Fetch {by_hand}. Put that in any folder, packed or not, and set --config.data.root to the folder."
    )
    if fetch is None:
        raise DataError(f"{name} has no source that dgjax can download from. {advice}")
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise DataError(f"{name} is not in the cache, and HF_HUB_OFFLINE forbids downloads. {advice}")
    partial = folder.with_name(f".{folder.name}.partial")
    log.info("Downloading %s to %s, once. To use a copy that you have, set data.root.", name, folder)
    try:
        partial.mkdir(exist_ok=True)
        fetch(partial)
        if not any(partial.iterdir()):
            raise OSError("its source lists no files")
        partial.rename(folder)
    except transfer.ERRORS as error:
        raise DataError(
            f"Cannot download {name}: {str(error).rstrip('.')}. Run the command again to resume, "
            f"or do it by hand. {advice}"
        ) from error
