"""From a source of weights to named NumPy arrays."""

import contextlib
import json
import pathlib
import re

import safetensors

from dgjax.errors import WeightsError
from dgjax.runtime import storage
from dgjax.weights import pth, sources
from dgjax.weights.pth import Checkpoint

_FROM_PYTORCH = "Give the PyTorch weights of a timm, torchvision or transformers network"
# What else people take for weights, by how the file starts.
_OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the weights. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the file that the page links to",
    rb"\x89HDF": f"an HDF5 file, as Keras saves. {_FROM_PYTORCH}",
    rb"\x08[\x01-\x20]\x12.[ -~]{4}": f"an ONNX model. {_FROM_PYTORCH}",
    rb"\x1f\x8b\x08": "compressed with gzip. Unpack it",
}


def read(source: str) -> Checkpoint:
    """All that a hub id, a file, a folder or an https address holds."""
    whole = Checkpoint({}, {})
    for file in sources.weight_files(source):
        shard = read_file(file, source if sources.kind(source) == "url" else str(file))
        whole.tensors.update(shard.tensors)
        whole.notes.update(shard.notes)
    return whole


def read_file(path: pathlib.Path, name: str) -> Checkpoint:
    """Reads safetensors or what `torch.save` wrote, whichever the content is."""
    with storage.reading(path), path.open("rb") as file:
        start = file.read(64)
    try:
        if start[8:9] == b"{":
            return _read_safetensors(path)
        for pattern, what in _OTHER_FILES.items():
            if re.match(pattern, start, re.DOTALL):
                raise pth.Unreadable(what)
        return pth.read(path)
    except pth.Unreadable as error:
        raise WeightsError(f"{name} is {error}.") from error
    except (ValueError, safetensors.SafetensorError) as error:
        raise WeightsError(
            f"{name} is damaged, or is neither safetensors nor a file of torch.save ({error}). "
            "Copy or fetch it again."
        ) from error


def _read_safetensors(path: pathlib.Path) -> Checkpoint:
    found = Checkpoint({}, {})
    with safetensors.safe_open(path, "numpy") as file:
        try:
            found.tensors.update({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (TypeError, AttributeError) as error:
            raise pth.Unreadable("quantised. Save the network in 16 or 32 bits") from error
        for name, text in (file.metadata() or {}).items():
            with contextlib.suppress(ValueError):
                found.notes[name] = json.loads(text)
    return found
