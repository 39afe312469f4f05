"""From a hub id, an address or a path to named NumPy arrays."""

import contextlib
import os
import pathlib
import re
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from dgjax.errors import WeightsError
from dgjax.runtime import hub, storage, transfer
from dgjax.runtime.console import log
from dgjax.weights import pth

_BY_HAND = "download the file on another machine and give its path as the weights."


@contextlib.contextmanager
def fetched(kind: str, source: str) -> Iterator[pathlib.Path]:
    """A local file that holds the weights, for as long as the context lasts."""
    if kind == "url":
        with tempfile.TemporaryDirectory(dir=storage.cache_dir("weights"), prefix=".") as folder:
            yield _from_url(source, pathlib.Path(folder, "download"))
    else:
        yield pathlib.Path(_from_hub(source) if kind == "hub" else os.path.expanduser(source))


def _from_hub(name: str) -> pathlib.Path:
    if path := hub.cached(name, "model.safetensors") or hub.cached(name, "pytorch_model.bin"):
        return path
    log.info("Downloading %s from the Hugging Face hub", name)
    other = name.removesuffix(".tv_in1k") + ".a1_in1k"
    hint = f" The same network with newer ImageNet weights is {other}." if name.endswith(".tv_in1k") else ""
    try:
        return hub.download(name, "model.safetensors", _BY_HAND + hint)
    except WeightsError as error:
        if "HTTP 404" not in str(error):
            raise
    return hub.download(name, "pytorch_model.bin", _BY_HAND + hint)  # older models, such as OpenAI's CLIP


def _from_url(url: str, path: pathlib.Path) -> pathlib.Path:
    try:
        address = urllib.parse.urlsplit(url)
        local = address.scheme == "http" and address.hostname in ("localhost", "127.0.0.1", "::1")
        if address.scheme != "https" and not local:
            raise WeightsError(f"A weights address must start with https://, and {url} does not.")
        # torchvision ends a file's name with the start of its SHA-256.
        promised = re.search(r"-([0-9a-f]{8,})\.pth$", address.path)
        log.info("Downloading %s", url)
        transfer.fetch(transfer.Remote(url, promised[1] if promised else ""), path)
    except transfer.ERRORS as error:
        raise WeightsError(
            f"Cannot download {url} ({hub.reason(error)}). Check the address and connection, or {_BY_HAND}"
        ) from error
    return path


def read_tensors(path: pathlib.Path, source: str) -> dict[str, np.ndarray]:
    """Reads safetensors or a PyTorch state dict, whichever the content is."""
    with path.open("rb") as file:
        start = file.read(9)
    try:
        return safetensors.numpy.load_file(path) if start[8:] == b"{" else pth.read(path)
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise WeightsError(
            f"{source} is damaged, or is neither safetensors nor a plain PyTorch state dict ({error}). "
            "Fetch it again, or convert a model that you trust in PyTorch: "
            "safetensors.torch.save_model(model, 'weights.safetensors')."
        ) from error
