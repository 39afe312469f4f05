"""Hashes of a user's algorithm or backbone, so that an edit gets a new stage and a new feature cache.

They hash the bytecode that will run, not its file: that may have been edited since it was imported, and a
notebook has none. Comments, docstrings, layout and the file's name play no part.
"""

import dataclasses
import dis
import functools
import hashlib
import logging
import pathlib
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from dgjax.algorithms.core.interface import Algorithm
from dgjax.nets import backbones
from dgjax.runtime import storage

FRAMEWORKS = ("dgjax", "flax", "jax")
# The special methods that can change a result. The others are written by Python, dataclasses or Flax.
SPECIAL = ("__call__", "__getitem__", "__init__", "__post_init__")
_last_seen: dict[str, str] = {}


def of_algorithm(algorithm: Algorithm) -> str | None:
    """None for a built-in one, whose `revision` stands for its code."""
    cls = type(algorithm)
    return None if _package(cls.__module__) == "dgjax" else storage.digest(_Reader().read(cls))


def of_backbone(name: str) -> str | None:
    """None for a built-in one."""
    if name not in backbones._registered:
        return None
    backbone = backbones.get_backbone(name)
    code = storage.digest(_Reader().read([backbone.module, backbone.mean, backbone.std]))
    if _last_seen.get(name, code) != code:
        jax.clear_caches()  # compiled functions know a backbone only by its name
    _last_seen[name] = code
    return code


class _Reader:
    """Turns code, and all that it refers to, into JSON. Of a library's code it keeps only the name."""

    def __init__(self) -> None:
        self.packages: set[str] = set()  # the user's, even if they are installed
        self.seen: dict[int, tuple[int, Any]] = {}  # by id. Holding a value keeps its id from being reused

    def read(self, value: Any) -> Any:
        """Each thing is read once, since code can refer to itself. Constants may or may not be shared."""
        if not isinstance(value, int | float | str | bytes | tuple | frozenset | None):
            if id(value) in self.seen:
                return ["again", self.seen[id(value)][0]]
            self.seen[id(value)] = len(self.seen), value
        return self._read(value)

    def _read(self, value: Any) -> Any:
        match value:
            case type():
                return self._class(value)
            case types.FunctionType():
                return self._function(value)
            case types.MethodType():
                return self.read([value.__func__, value.__self__])
            case functools.partial():
                return self.read([value.func, value.args, value.keywords])
            case property():
                return self.read(value.fget)
            case functools.cached_property():
                return self.read(value.func)
            case types.ModuleType():
                return value.__name__
            case list() | tuple():
                return [self.read(item) for item in value]
            case set() | frozenset():
                return sorted(storage.digest(self.read(item)) for item in value)
            case Mapping():
                return self.read(list(value.items()))
            case np.ndarray() | jax.Array() if not isinstance(value, jax.core.Tracer):
                return _array(value)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        fields = getattr(value, "__dict__", {})
        if "__wrapped__" in fields or isinstance(value, staticmethod | classmethod):  # jit, custom_vjp, …
            return self.read([type(value), value.__wrapped__, *map(fields.get, ("fwd", "bwd", "jvp"))])
        if dataclasses.is_dataclass(value):
            settings = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
            return self.read([type(value), settings])
        if self._is_own(type(value).__module__):
            return self.read([type(value), fields])
        return "a log" if isinstance(value, logging.Logger) else re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))

    def _class(self, cls: type) -> Any:
        self._adopt(cls.__module__, issubclass(cls, Algorithm | nn.Module))
        if not self._is_own(cls.__module__):
            return f"{_package(cls.__module__)} {cls.__qualname__}"
        return self.read([cls.__bases__, dict(_members(cls))])

    def _function(self, function: types.FunctionType) -> Any:
        module, cells = function.__globals__.get("__name__", ""), _captured(function)
        self._adopt(module, False)
        if self._is_own(module):
            defaults = [function.__defaults__, function.__kwdefaults__]
            return [self._code(function.__code__, function.__globals__, cells), self.read([defaults, cells])]
        if hasattr(function, "__wrapped__"):  # as Flax wraps every method
            return self.read(function.__wrapped__)
        # One that a library has made to order, such as a schedule, keeps its arguments in its closure.
        return [f"{_package(module)} {function.__qualname__}", self.read(cells)]

    def _code(self, code: types.CodeType, scope: Mapping[str, Any], cells: Mapping[str, Any]) -> list[Any]:
        found: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        loaded = None
        for step in dis.get_instructions(code):
            argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                loaded = (scope if step.opname == "LOAD_GLOBAL" else cells).get(argument)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and self._is_own_module(loaded):
                loaded = getattr(loaded, argument, None)
            else:
                loaded = None
            inner = isinstance(argument, types.CodeType)
            operand = self._code(argument, scope, cells) if inner else self.read(argument)
            found.append([step.opname, operand, storage.digest(self.read(loaded))])
        return found

    def _adopt(self, module: str, certainly: bool) -> None:
        """Algorithms, networks and the first code that is met are the user's, wherever they are kept."""
        package = _package(module)
        if (certainly or not self.packages) and package not in (*FRAMEWORKS, *sys.stdlib_module_names):
            self.packages.add(package)

    def _is_own_module(self, value: Any) -> bool:
        return isinstance(value, types.ModuleType) and self._is_own(value.__name__)

    def _is_own(self, module: str) -> bool:
        package = _package(module)
        if package in self.packages:
            return True
        if package in FRAMEWORKS or package in sys.builtin_module_names:
            return False
        return not _is_installed(getattr(sys.modules.get(module), "__file__", None))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.cache
def _is_installed(file: str | None) -> bool:
    path = pathlib.Path(file or "")
    in_python = path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """What the class's own body defines, short of what has no bearing on a result."""
    skipped = {"_abc_impl", "_state", "parent", "scope"} if issubclass(cls, nn.Module) else {"_abc_impl"}
    skipped |= {"__init__"} if dataclasses.is_dataclass(cls) else set()
    skipped |= {"search"} if issubclass(cls, Algorithm) else set()
    for name, member in sorted(vars(cls).items()):
        if name not in skipped and (name in SPECIAL or not name.startswith("__")):
            yield name, member


def _captured(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _array(value: Any) -> list[Any]:
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
