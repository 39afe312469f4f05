"""Files from the Hugging Face hub, through its own client: its cache, retries and token."""

import contextlib
import functools
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from dgjax.errors import WeightsError

INDEX = ".index.json"  # ends the name of the file that lists a large model's shards
WEIGHTS = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
_TIMEOUT = 10  # seconds in which the hub must answer at all
ENDINGS = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar")  # of files of weights


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not name.endswith((*ENDINGS, ".json"))


def client(name: str, file: str, **where: Any) -> Any:
    """The hub's client, once the hub has given any answer. Offline, the client would retry for long."""
    from huggingface_hub import HfApi, errors, hf_hub_url

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    with contextlib.suppress(errors.HfHubHTTPError):
        api.get_hf_file_metadata(url=hf_hub_url(name, file, endpoint=api.endpoint, **where), timeout=_TIMEOUT)
    return api


def cached(name: str, file: str) -> pathlib.Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, file)
    return pathlib.Path(path) if isinstance(path, str) else None


def find(name: str, *files: str) -> pathlib.Path | None:
    """The first of `files` that the model has, or None. What the cache knows needs no network."""
    from huggingface_hub import try_to_load_from_cache

    for file in files:
        path = cached(name, file)
        if path and path.exists():
            return path
    for file in files:
        with _fetching(name, file):
            if try_to_load_from_cache(name, file) is None:  # otherwise it is known to be absent
                return pathlib.Path(client(name, file).hf_hub_download(name, file))
    return None


def refresh(name: str) -> None:
    """Moves the cache on to the model's latest revision, if the hub can be reached."""
    if file := next((file for file in ("config.json", *WEIGHTS) if cached(name, file)), None):
        with contextlib.suppress(WeightsError), _fetching(name, file):
            client(name, file).hf_hub_download(name, file)


refresh_once = functools.cache(refresh)  # so that a model does not change in the middle of a run


@functools.cache
def checksum(name: str, file: str) -> str | None:
    """The SHA-256 of a large file, without fetching it. None if the hub does not say."""
    from huggingface_hub import hf_hub_url

    with contextlib.suppress(WeightsError), _fetching(name, file):
        api = client(name, file)
        return api.get_hf_file_metadata(url=hf_hub_url(name, file, endpoint=api.endpoint)).etag
    return None


@contextlib.contextmanager
def _fetching(name: str, file: str) -> Iterator[None]:
    """A file that the model lacks is no error."""
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        yield
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between its versions.
        if _status(error) != 404 or isinstance(error, RepositoryNotFoundError):
            raise WeightsError(
                f"Cannot get {file} of {name} from the Hugging Face hub: {reason(error)} "
                "You can also download the model on another machine, and give its folder."
            ) from error


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def reason(error: Exception) -> str:
    """Why a request to the hub failed, in its client's words, and what to do."""
    from huggingface_hub.errors import GatedRepoError

    status = _status(error)
    cause = error.__cause__ if status and not hasattr(error, "response") else error
    said = " ".join(str(cause).split()).rstrip(".") or type(error).__name__
    if isinstance(error, GatedRepoError):
        return f"{said}. Accept its terms on its page of the hub, then set HF_TOKEN or run `hf auth login`."
    if status in (401, 403, 404):
        return f"{said}. Check the name. For a private repository, set HF_TOKEN or run `hf auth login`."
    if status:
        return f"{said}. Try again later. The hub allows more requests with HF_TOKEN set."
    return f"{said}. Check the connection and the space on the disk."
