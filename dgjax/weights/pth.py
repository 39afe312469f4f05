"""Reads a PyTorch state dict without PyTorch, and without unpickling it.

Unpickling calls whatever functions a file names. Here `pickletools` only lists the opcodes, and a name stays
a string: nothing is imported or called. The few that a state dict uses are understood, and any other refused.
"""

import mmap
import pathlib
import pickletools
import zipfile
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "torch FloatStorage": np.dtype("<f4"),
    "torch DoubleStorage": np.dtype("<f8"),
    "torch HalfStorage": np.dtype("<f2"),
    "torch BFloat16Storage": np.dtype(jnp.bfloat16),
    "torch LongStorage": np.dtype("<i8"),
    "torch IntStorage": np.dtype("<i4"),
}
# Opcodes that push their own argument. GLOBAL's is the text "module name".
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINSTRING", "GLOBAL"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class _Tensor(NamedTuple):
    """A view of a flat storage. The offset and strides count elements."""

    storage: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read(path: pathlib.Path) -> dict[str, np.ndarray]:
    """The tensors by name. Raises ValueError for anything but a state dict, or a checkpoint around one."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        tensors, storages = _read_zip(path) if zipped else _read_legacy(path)
        return {name: _view(tensor, storages[tensor.storage]) for name, tensor in tensors.items()}
    except Exception as error:  # Damage shows as anything from a KeyError to an error of zlib's.
        raise ValueError(str(error) or type(error).__name__) from error


def _read_zip(path: pathlib.Path) -> tuple[dict[str, _Tensor], dict[str, bytes]]:
    """The layout since PyTorch 1.6: `name/data.pkl`, and each storage as `name/data/key`."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("it is big-endian")
        tensors = _state_dict(archive.read(f"{root}/data.pkl"))
        return tensors, {t.storage: archive.read(f"{root}/data/{t.storage}") for t in tensors.values()}


def _read_legacy(path: pathlib.Path) -> tuple[dict[str, _Tensor], dict[str, bytes]]:
    """Five pickles (magic number, version, system, the object, storage keys), then each storage."""
    # A map never reads past the end, whatever length a damaged file claims.
    with path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as file:
        if file[:2] != b"\x80\x02" or _parse(file) != _LEGACY_MAGIC:
            raise ValueError("it does not start as either does")
        _version, _system, tensors = _parse(file), _parse(file), _state_dict(file)
        sizes = {tensor.storage: tensor.dtype.itemsize for tensor in tensors.values()}
        keys = _parse(file)
        return tensors, {key: file.read(int.from_bytes(file.read(8), "little") * sizes[key]) for key in keys}


def _state_dict(stream: Any) -> dict[str, _Tensor]:
    found = _parse(stream)
    inside = [name for name in found if "state_dict" in str(name) or name in ("model", "model_ema", "net")]
    inside = [name for name in inside if _is_state_dict(found[name])]  # an optimiser's is not
    if len(inside) > 1:
        raise ValueError(f"it holds several networks: {', '.join(inside)}")
    if not inside and found and not _is_state_dict(found):
        raise ValueError("it holds more than named tensors")
    return found[inside[0]] if inside else found


def _is_state_dict(value: Any) -> bool:
    items = value.items() if isinstance(value, dict) else ()
    return bool(items) and all(isinstance(name, str) and isinstance(each, _Tensor) for name, each in items)


def _view(tensor: _Tensor, storage: bytes) -> np.ndarray:
    """NumPy checks that the view lies inside the storage."""
    size = tensor.dtype.itemsize
    strides = [stride * size for stride in tensor.strides]
    if min([tensor.offset, *strides]) < 0 or (not storage and 0 not in tensor.shape):
        raise ValueError("a tensor lies outside its storage")
    return np.ndarray(tensor.shape, tensor.dtype, storage, tensor.offset * size, strides)


def _parse(stream: Any) -> Any:
    """The value of one pickle (protocol 2) made of numbers, strings, containers and tensors."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(stream):
        match name := opcode.name:
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(None if name == "TUPLE" else int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = pop(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(2 if name == "SETITEM" else None)
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "REDUCE":
                stack.append(_describe(*pop(2)))
            case "BUILD":  # A state dict's attributes: its layers' version numbers.
                stack.pop()
            case "PROTO" | "STOP" | "BINPERSID":  # A persistent id stays the tuple that describes a storage.
                pass
            case _:
                raise ValueError(f"it uses the pickle opcode {name}")
    return stack.pop()


def _describe(function: str, arguments: tuple[Any, ...]) -> Any:
    """Plain data in place of a call."""
    match function, arguments:
        case "collections OrderedDict", _:
            return dict(*arguments)
        case "torch._utils _rebuild_parameter", (tensor, *_):
            return tensor
        case "torch._utils _rebuild_tensor" | "torch._utils _rebuild_tensor_v2", (storage, *view):
            _, kind, key, _device, _count, *part_of_another = storage
            if any(part_of_another):
                raise ValueError("it uses views of storages")
            return _Tensor(key, _DTYPES[kind], *view[:3])
    raise ValueError(f"it asks to call {str(function).replace(' ', '.')}")
