"""Reads what `torch.save` wrote without PyTorch, and without unpickling it.

Unpickling calls whatever functions a file names. Here `pickletools` only lists the opcodes, and a name stays
a string: nothing is imported or called. Tensors and plain values are understood. Any other object becomes an
inert placeholder.
"""

import dataclasses
import functools
import mmap
import pathlib
import pickletools
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "torch FloatStorage": np.dtype("<f4"),
    "torch DoubleStorage": np.dtype("<f8"),
    "torch HalfStorage": np.dtype("<f2"),
    "torch BFloat16Storage": np.dtype(jnp.bfloat16),
    "torch ComplexFloatStorage": np.dtype("<c8"),
    "torch LongStorage": np.dtype("<i8"),
    "torch IntStorage": np.dtype("<i4"),
    "torch ShortStorage": np.dtype("<i2"),
    "torch CharStorage": np.dtype("i1"),
    "torch ByteStorage": np.dtype("u1"),
    "torch BoolStorage": np.dtype("?"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_PARTS_OF_A_MODULE = ("_parameters", "_buffers", "_modules")


class Checkpoint(NamedTuple):
    """What a file holds, each thing under the dotted path of keys that leads to it."""

    tensors: dict[str, np.ndarray]
    notes: dict[str, Any]  # whole numbers and texts, their lists and dicts, and each module's `__class__`


class Unreadable(Exception):
    """A sound file of a kind that is not read. The text says which kind, and what to do."""


@dataclasses.dataclass(eq=False)
class _Storage:
    key: str
    dtype: np.dtype


@dataclasses.dataclass(eq=False)
class _Tensor:
    """A view of a flat storage. The offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Placeholder(dict[Any, Any]):
    """Stands for an object that was never built. Its items and attributes are its keys."""

    def __init__(self, maker: Any, arguments: Any) -> None:
        self.maker = maker
        self.arguments = arguments
        self.state: Any = None


def read(path: pathlib.Path) -> Checkpoint:
    """Raises ValueError for a damaged file."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        return _read_zip(path) if zipped else _read_legacy(path)
    except Unreadable:
        raise
    except Exception as error:  # Damage shows as anything from a KeyError to an error of zlib's.
        raise ValueError(str(error) or type(error).__name__) from error


def _read_zip(path: pathlib.Path) -> Checkpoint:
    """The layout since PyTorch 1.6: `name/data.pkl`, and each storage as `name/data/key`."""
    with zipfile.ZipFile(path) as archive:
        files = archive.namelist()
        root = files[0].partition("/")[0]
        if f"{root}/constants.pkl" in files:
            raise Unreadable("a TorchScript program. Save its state_dict() with torch.save")
        if f"{root}/data.pkl" not in files:
            raise Unreadable(
                f"a zip archive that torch.save did not write, of files such as {files[0]}. "
                "If the weights are among them, unpack it"
            )
        if f"{root}/byteorder" in files and archive.read(f"{root}/byteorder") != b"little":
            raise Unreadable("from a big-endian machine. Save it again as safetensors")
        saved = _parse(archive.read(f"{root}/data.pkl"), {})
        return _checkpoint(saved, functools.cache(lambda key: archive.read(f"{root}/data/{key}")))


def _read_legacy(path: pathlib.Path) -> Checkpoint:
    """Five pickles (magic number, version, system, the object, storage keys), then each storage."""
    # A map never reads past the end, whatever length a damaged file claims.
    with path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as file:
        if file[:1] != b"\x80":
            raise ValueError("it does not start as either does")
        storages: dict[str, _Storage] = {}
        if _parse(file, storages) != _LEGACY_MAGIC:
            raise Unreadable("a pickle that torch.save did not write. Save the state_dict() with torch.save")
        _version, _system, saved, keys = (_parse(file, storages) for _ in range(4))
        contents = {}
        for key in keys:
            size = int.from_bytes(file.read(8), "little") * storages[key].dtype.itemsize
            contents[key] = file.read(size)
            if len(contents[key]) < size:
                raise ValueError("it ends too early")
        return _checkpoint(saved, contents.__getitem__)


def _checkpoint(saved: Any, content: Callable[[str], bytes]) -> Checkpoint:
    found = Checkpoint({}, {})
    for name, value in _walk("", saved, set()):
        if not isinstance(value, _Tensor):
            found.notes[name] = value
            continue
        tensor = _view(value, content(value.storage.key))
        if tensor.nbytes <= len(content(value.storage.key)):  # no weight repeats its numbers by a stride of 0
            found.tensors[name] = tensor
    return found


def _walk(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The tensors and notes inside `value`. An optimiser's tensors are passed over."""
    value = _plain(value)
    if isinstance(value, _Tensor | str | int):
        yield name, value
    if isinstance(value, _Placeholder) and "_modules" in value:
        yield f"{name}.__class__", str(value.maker).rpartition(" ")[2]
    if not isinstance(value, dict | list | tuple) or id(value) in seen:
        return
    if isinstance(value, dict) and "param_groups" in value:
        return
    items = value.items() if isinstance(value, dict) else enumerate(value)
    children = {key: _plain(child) for key, child in items}
    if all(isinstance(child, str | int) for child in children.values()):
        yield name, children if isinstance(value, dict) else list(children.values())
        if not isinstance(value, dict):
            return
    seen.add(id(value))
    for key, child in children.items():
        if isinstance(child, _Tensor) and not isinstance(key, str):  # a bare list of tensors is no network
            continue
        path = [name] if key in _PARTS_OF_A_MODULE else [name, str(key)]
        yield from _walk(".".join(filter(None, path)), child, seen)


def _plain(value: Any) -> Any:
    """NumPy's texts and whole numbers as Python's, since classes are often kept in them."""
    if not isinstance(value, _Placeholder) or not str(value.maker).startswith("numpy"):
        return value
    match value.arguments, value.state:
        # A scalar, an array of texts, the same in protocol 5, and an array of objects.
        case (_Placeholder(arguments=(str(code), *_)), bytes(content)), None if code[0] in "Uiu":
            return np.frombuffer(content, code)[0].item() if content else ""
        case _, (_, (_,), _Placeholder(arguments=(str(code), *_)), _, bytes(content)) if code[0] == "U":
            return np.frombuffer(content, code).tolist()
        case (bytes(content) | bytearray(content), _Placeholder(arguments=(str(code), *_)), (_,), _), None:
            return np.frombuffer(content, code).tolist() if code[0] == "U" else value
        case _, (_, (_,), _, _, list(objects)):
            return objects
    return value


def _view(tensor: _Tensor, content: bytes) -> np.ndarray:
    """NumPy checks that the view lies inside the storage."""
    dtype = tensor.storage.dtype
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    if min([tensor.offset, *strides]) < 0 or (not content and 0 not in tensor.shape):
        raise ValueError("a tensor lies outside its storage")
    return np.ndarray(tensor.shape, dtype, content, tensor.offset * dtype.itemsize, strides)


def _parse(stream: Any, storages: dict[str, _Storage]) -> Any:
    """The value of one pickle, of protocol 2 or later. It adds the storages that it names to `storages`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        """The top `count` items, or those since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(stream):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                marks.append(len(stack))
            case "POP" | "POP_MARK":
                pop(1 if opcode.name == "POP" else None)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_SET" | "FROZENSET":
                stack.append(_Placeholder("set", pop(0 if opcode.name == "EMPTY_SET" else None)))
            case "TUPLE":
                stack.append(tuple(pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(int(opcode.name[-1]))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop(1 if opcode.name == "APPEND" else None)
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(2 if opcode.name == "SETITEM" else None)
                stack[-1].update(_entries(zip(items[::2], items[1::2], strict=True)))
            case "STACK_GLOBAL":  # as GLOBAL's argument, "module name"
                stack.append(" ".join(pop(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments, *_keywords = pop(3 if opcode.name == "NEWOBJ_EX" else 2)
                stack.append(_describe(maker, arguments))
            case "BUILD":
                _set_state(*stack[-2:])
                stack.pop()
            case "BINPERSID":
                stack.append(_storage(stack.pop(), storages))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if opcode.arg and not opcode.stack_before:  # a number, a text, bytes or a name
                stack.append(argument)
            case name:
                raise ValueError(f"it uses the pickle opcode {name}")
    return stack.pop()


def _entries(pairs: Any) -> dict[str | int, Any]:
    plain = ((_plain(key), value) for key, value in pairs)
    return {key: value for key, value in plain if isinstance(key, str | int)}


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, _Placeholder):
        target.state = state
        if isinstance(state, dict):
            target.update(state)


def _storage(description: Any, storages: dict[str, _Storage]) -> Any:
    match description:
        case "storage", str(kind), str(key), _device, _count, *part_of_another if kind in _DTYPES:
            if any(part_of_another):
                raise ValueError("it uses views of storages")
            return storages.setdefault(key, _Storage(key, _DTYPES[kind]))
    return _Placeholder("storage", description)


def _describe(maker: Any, arguments: Any) -> Any:
    """Plain data in place of a call."""
    match maker, arguments:
        case "collections OrderedDict", _:
            return _entries(arguments[0] if arguments else ())
        case "torch Size", (sides,):
            return sides
        case "_codecs encode", (str(text), "latin1"):  # how protocol 2 writes bytes
            return text.encode("latin1")
        case "torch._utils _rebuild_parameter" | "torch._utils _rebuild_parameter_with_state", (tensor, *_):
            return tensor
        case "torch._tensor _rebuild_from_type_v2", (inner_maker, _subclass, inner_arguments, _):
            return _describe(inner_maker, inner_arguments)
        case "torch._utils _rebuild_tensor" | "torch._utils _rebuild_tensor_v2", (_Storage(), *_):
            return _Tensor(*arguments[:4])
    return _Placeholder(maker if isinstance(maker, str) else "", arguments)
