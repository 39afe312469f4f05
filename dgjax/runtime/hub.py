"""Files from the Hugging Face hub, which keeps its own cache of them."""

import pathlib
import re

from dgjax.errors import WeightsError

_TIMEOUT = 10
_FILES = (".safetensors", ".pth", ".pt", ".bin")


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not name.endswith(_FILES)


def cached(name: str, file: str) -> pathlib.Path | None:
    from huggingface_hub import try_to_load_from_cache

    return pathlib.Path(path) if isinstance(path := try_to_load_from_cache(name, file), str) else None


def download(name: str, file: str, otherwise: str) -> pathlib.Path:
    """`otherwise` ends the message of a failure."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    if path := cached(name, file):
        return path
    try:
        # One request with no retries, so that being offline is an error in seconds.
        get_hf_file_metadata(hf_hub_url(name, file), timeout=_TIMEOUT)
        return pathlib.Path(hf_hub_download(name, file))
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between its versions.
        raise WeightsError(
            f"Cannot get {file} of {name} from the Hugging Face hub ({reason(error)}). "
            f"Check the name and the connection, or {otherwise}"
        ) from error


def reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
