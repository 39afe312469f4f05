"""Where weights come from: a file, a model's folder, a hub id or an address."""

import atexit
import functools
import hashlib
import json
import os
import pathlib
import re
import tempfile
import urllib.parse
from typing import Literal

from dgjax.errors import WeightsError
from dgjax.runtime import hub, storage, transfer
from dgjax.runtime.console import log
from dgjax.runtime.hub import ENDINGS, INDEX, WEIGHTS
from dgjax.runtime.words import listed

CACHE_VERSION = 1
# The default weights of backbones and presets, by the start of their SHA-256. In keys, these go by their ids.
_DEFAULTS = {
    "timm/resnet18.tv_in1k": "694f673df6520a31",
    "timm/resnet50.tv_in1k": "5d061a3c593d795b",
    "timm/resnet50.ram_in1k": "2bba9aa7bf8ba172",
    "microsoft/resnet-18": "1cf00ee468998c23",
    "facebook/dinov2-small": "ae1e99fcefd534ed",
    "facebook/dinov2-base": "d73036b56966966d",
    "facebook/dinov2-large": "399fba97a95f22c3",
    "google/vit-base-patch16-224": "1cea07110a4a47ed",
    "google/siglip-base-patch16-224": "2c63cb7d1f2e95ba",
}
_HASH_IN_NAME = re.compile(r"-([0-9a-f]{8,})\.pth$")  # torchvision ends a name with the start of its SHA-256


def split(source: str) -> tuple[str, str | None]:
    """`FILE#NAME` stands for one of the networks in a file."""
    file, mark, network = source.rpartition("#")
    return (file, network) if mark and not os.path.exists(os.path.expanduser(source)) else (source, None)


def kind(source: str) -> Literal["url", "file", "folder", "hub"]:
    path = os.path.expanduser(source)
    if "://" in source:
        return "url"
    if os.path.exists(path):
        return "folder" if os.path.isdir(path) else "file"
    if hub.is_id(source):
        return "hub"
    raise WeightsError(
        f"There is no weights file {source!r}. Give the path of a .safetensors or .pth file, a model's "
        "folder, a hub id such as timm/resnet18.a1_in1k, or an https address."
    )


def find(source: str, *names: str) -> pathlib.Path | None:
    """The first of these files that the model has. Those of a file of weights lie beside it."""
    if kind(source) == "url":
        return None
    if kind(source) == "hub":
        return hub.find(source, *names)
    path = pathlib.Path(source).expanduser()
    folder = path if path.is_dir() else path.parent
    return next((folder / name for name in names if (folder / name).is_file()), None)


def weight_files(source: str) -> list[pathlib.Path]:
    """The source's one file, or all its shards."""
    if kind(source) == "url":
        return [_download(source)]
    file = pathlib.Path(source).expanduser() if kind(source) == "file" else find(source, *WEIGHTS)
    if file is None:
        raise _no_weights(source)
    if not file.name.endswith(INDEX):
        return [file]
    try:
        names = sorted(
            {os.path.basename(name) for name in json.loads(file.read_bytes())["weight_map"].values()}
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{file} is no index of shards ({error!r}). Copy the model again.") from error
    shards = {name: find(source, name) for name in names}
    missing = [name for name, shard in shards.items() if shard is None]
    if missing:
        raise WeightsError(f"{source} lacks {listed(missing)}, which its index lists. Copy the model again.")
    return [shard for shard in shards.values() if shard]


def _no_weights(source: str) -> WeightsError:
    lack = f"{source} has no model.safetensors or pytorch_model.bin, whole or in shards."
    if kind(source) == "hub":
        return WeightsError(f"{lack} It is no folder here, so the hub was asked (HTTP 404). Check the name.")
    folder = pathlib.Path(source).expanduser()
    files = [file for depth in ("*", "*/*", "*/*/*") for file in sorted(folder.glob(depth))]
    models = [file.parent for file in files if file.name in WEIGHTS]
    inside = models or [file for file in files if file.name.endswith(ENDINGS)]
    if not inside:
        return WeightsError(f"{lack} Give a folder that transformers or timm saved, or a file of weights.")
    return WeightsError(f"{lack} Give one of these: {listed(dict.fromkeys(map(str, inside)), 10)}.")


@functools.cache
def _download(url: str) -> pathlib.Path:
    """The file lasts as long as the process."""
    folder = tempfile.TemporaryDirectory(dir=storage.cache_dir("downloads"))
    atexit.register(folder.cleanup)
    path = pathlib.Path(folder.name, "weights")
    try:
        address = urllib.parse.urlsplit(url)
        local = address.scheme == "http" and address.hostname in ("localhost", "127.0.0.1", "::1")
        if address.scheme != "https" and not local:
            raise WeightsError(f"A weights address must start with https://, and {url} does not.")
        promised = _HASH_IN_NAME.search(address.path)
        log.info("Downloading %s", url)
        transfer.fetch(transfer.Remote(url, promised[1] if promised else ""), path)
    except transfer.ERRORS as error:
        raise WeightsError(
            f"Cannot download {url} ({error}). Check the address and the connection, or download the file "
            "on another machine and give its path as the weights."
        ) from error
    return path


def identity(source: str) -> str:
    """What names these weights in a key: their hash, or a name that can stand for no others."""
    place, network = split(source)
    if kind(place) == "url":
        return source if _HASH_IN_NAME.search(place) else _last_ported(source) or _hash(place, network)
    if kind(place) != "hub":
        return _hash(place, network)
    if source in _DEFAULTS and _is_the_default(source):
        return source
    hub.refresh_once(place)
    try:
        return _hash(place, network)
    except WeightsError:  # offline, where the ported weights are enough
        if known := _last_ported(source):
            return known
        raise


def _is_the_default(model: str) -> bool:
    """Whether its weights are, or once fetched will be, those that the id has always stood for."""
    if any(storage.cache_dir("weights").glob(ported("*", model).name)):
        return True
    file = hub.cached(model, WEIGHTS[0])
    checksum = _cached_checksum(file) if file else hub.checksum(model, WEIGHTS[0])
    return checksum.startswith(_DEFAULTS[model]) if checksum else not _last_ported(model)


def ported(backbone: str, identity: str) -> pathlib.Path:
    """The folder for these weights in the cache."""
    return storage.cache_dir("weights") / f"{backbone}-{storage.digest([CACHE_VERSION, identity])}"


def _last_ported(source: str) -> str | None:
    files = sorted(storage.cache_dir("weights").glob("*/weights.json"), key=os.path.getmtime, reverse=True)
    records = (storage.sound_record(file, "weights", CACHE_VERSION) or {} for file in files)
    return next((each.get("identity", source) for each in records if each.get("source") == source), None)


def _hash(place: str, network: str | None) -> str:
    checksum = _cached_checksum if kind(place) == "hub" else _checksum
    hashes = [f"sha256:{checksum(file)}" for file in weight_files(place)]
    return ",".join(hashes) + (f"#{network}" if network else "")


def _checksum(path: pathlib.Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise WeightsError(f"Cannot read the weights file {path}: {error.strerror}.") from error


_cached_checksum = functools.cache(_checksum)  # a file of one revision never changes
