"""From a hub id, an address or a path to named NumPy arrays."""

import contextlib
import hashlib
import http.client
import os
import pathlib
import re
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from dgjax import storage
from dgjax.console import log, progress
from dgjax.errors import WeightsError
from dgjax.weights import pth

_TIMEOUT = 10
_BY_HAND = "download the file on another machine and give its path as the weights."


@contextlib.contextmanager
def fetched(kind: str, source: str) -> Iterator[pathlib.Path]:
    """A local file that holds the weights, for as long as the context lasts."""
    if kind == "url":
        with tempfile.TemporaryDirectory(dir=storage.cache_dir("weights"), prefix=".") as folder:
            yield _from_url(source, pathlib.Path(folder, "download"))
    else:
        yield pathlib.Path(_from_hub(source) if kind == "hub" else os.path.expanduser(source))


def _from_hub(name: str) -> str:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(path := try_to_load_from_cache(name, "model.safetensors"), str):
        return path
    log.info("Downloading %s from the Hugging Face hub", name)
    try:
        # One request with no retries, so that being offline is an error in seconds.
        get_hf_file_metadata(hf_hub_url(name, "model.safetensors"), timeout=_TIMEOUT)
        return hf_hub_download(name, "model.safetensors")
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between its versions.
        other = name.removesuffix(".tv_in1k") + ".a1_in1k"
        hint = (
            f" The same network with newer ImageNet weights is {other}." if name.endswith(".tv_in1k") else ""
        )
        raise WeightsError(
            f"Cannot get model.safetensors of {name} from the Hugging Face hub ({_reason(error)}). "
            f"Check the name and the connection, or {_BY_HAND}{hint}"
        ) from error


def _reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__


def _from_url(url: str, path: pathlib.Path) -> pathlib.Path:
    try:
        address = urllib.parse.urlsplit(url)
        local = address.scheme == "http" and address.hostname in ("localhost", "127.0.0.1", "::1")
        if address.scheme != "https" and not local:
            raise WeightsError(f"A weights address must start with https://, and {url} does not.")
        checksum = _download(url, path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise WeightsError(
            f"Cannot download {url} ({_reason(error)}). Check the address and the connection, or {_BY_HAND}"
        ) from error
    # torchvision ends a file's name with the start of its SHA-256.
    promised = re.search(r"-([0-9a-f]{8,})\.pth$", address.path)
    if promised and not checksum.startswith(promised[1]):
        raise WeightsError(f"The download of {url} does not match the checksum in its name. Try again.")
    return path


def _download(url: str, path: pathlib.Path) -> str:
    """Saves the file and returns its SHA-256."""
    log.info("Downloading %s", url)
    checksum = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=_TIMEOUT) as response, path.open("wb") as file:
        with progress(desc="weights", total=response.length, unit="B", unit_scale=True) as bar:
            while chunk := response.read(1 << 20):
                checksum.update(chunk)
                bar.update(file.write(chunk))
        if response.length:
            raise OSError(f"the connection closed {response.length} bytes before the end")
    return checksum.hexdigest()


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
