"""Where weights come from: a file, a model's folder, a hub id or an address."""

import hashlib
import json
import os
import pathlib
from typing import Literal

from dgjax.errors import WeightsError
from dgjax.runtime import hub
from dgjax.runtime.words import listed

INDEX = ".index.json"  # ends the name of the file that lists a large model's shards
WEIGHTS = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
_ENDINGS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pkl", ".tar")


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
    """The one file of a source that is no address, or all its shards."""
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
    inside = models or [file for file in files if file.name.endswith(_ENDINGS)]
    if not inside:
        return WeightsError(f"{lack} Give a folder that transformers or timm saved, or a file of weights.")
    return WeightsError(f"{lack} Give one of these: {listed(dict.fromkeys(map(str, inside)), 10)}.")


def identity(source: str) -> str:
    """What names these weights in a cache key: the hub id or address itself, or the hash of each file."""
    place, network = split(source)
    if kind(place) in ("url", "hub"):
        return source
    hashes = []
    for path in weight_files(place):
        try:
            with path.open("rb") as file:
                hashes.append("sha256:" + hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise WeightsError(f"Cannot read the weights file {path}: {error.strerror}.") from error
    return ",".join(hashes) + (f"#{network}" if network else "")
