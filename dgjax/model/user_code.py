"""Hashes of a user's algorithm or backbone, so that an edit gets a new stage and a new feature cache.

A hash errs towards training again. It covers the user's source files, and a cloudpickle of the class or
function, which adds what no file shows: a notebook's code, and values from flags or loops.
"""

import dis
import hashlib
import io
import numbers
import re
import sys
import types
import weakref
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import flax.linen as nn
import jax

from dgjax.model.user_files import Sources
from dgjax.nets import backbones
from dgjax.runtime import storage

Scope = dict[str, Any]  # a module's globals
FRAMEWORKS = frozenset({"dgjax", "flax", "jax", *sys.stdlib_module_names})
# With these, code can reach a name that it does not spell out.
READS_GLOBALS = frozenset({"globals", "eval", "modules"})
READS_ATTRIBUTES = READS_GLOBALS | {"getattr", "vars", "__dict__", "attrgetter"}
_last_seen: dict[str, str] = {}


def of_algorithm(algorithm: object) -> str | None:
    """None for a built-in one, whose `revision` stands for its code."""
    cls = type(algorithm)
    return None if cls.__module__.partition(".")[0] == "dgjax" else _digest(cls)


def of_backbone(name: str) -> str | None:
    """None for a built-in one."""
    if name not in backbones._registered:
        return None
    backbone = backbones.get_backbone(name)
    code = _digest([backbone.module, backbone.mean, backbone.std])
    if _last_seen.get(name, code) != code:
        jax.clear_caches()  # compiled functions know a backbone only by its name
    _last_seen[name] = code
    return code


def _digest(value: Any) -> str:
    pickled = io.BytesIO()
    sources = Sources()
    _Pickler(pickled, sources).dump(value)
    return storage.digest([hashlib.sha256(pickled.getbuffer()).hexdigest(), sources.hashes()])


class _Pickler(cloudpickle.Pickler):
    """Writes the same bytes in every process, and notes the user's files on the way. Nothing reads it back.

    cloudpickle alone would add a random id to each class, and a path to each function.
    """

    def __init__(self, file: io.BytesIO, sources: Sources) -> None:
        super().__init__(file, protocol=4)
        self.sources = sources

    def persistent_id(self, value: Any) -> Any:
        """What stands for a value whose own pickle would differ between processes, or None."""
        if type(value) is str:  # equal texts may or may not be one object
            return value.encode(errors="backslashreplace")
        if type(value) in (set, frozenset):
            return sorted(value, key=_without_address)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, type) and not self._is_own_class(value):
            return [value.__module__.partition(".")[0], value.__qualname__]
        if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakSet | io.IOBase):  # caches and logs
            return [type(value)]
        return None

    def reducer_override(self, value: Any) -> Any:
        """Code becomes the state of an empty dict, since a state may refer to its own object."""
        if isinstance(value, type):
            members = {name: each for name, each in vars(value).items() if _can_matter(name, each)}
            return dict, (), [value.__bases__, members]
        if isinstance(value, types.FunctionType):
            return dict, (), self._function(value)
        if "__wrapped__" in getattr(value, "__dict__", {}):  # such as jax.jit and jax.custom_vjp
            public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            return dict, (), [type(value), value.__wrapped__, public]
        if type(value) in self.dispatch_table:
            return NotImplemented
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # a lock or a device, say
            reduced = _without_address(value)
        return (dict, (), [reduced]) if isinstance(reduced, str) else reduced

    def _function(self, function: types.FunctionType) -> list[Any]:
        """One that a library has made to order, such as a schedule, keeps its arguments in its closure."""
        code = function.__code__
        scope = function.__globals__
        arguments = [function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)]
        if not self.sources.packages:  # the first function, such as a backbone's factory
            self._adopt(scope.get("__name__") or "")
        if not self._is_own_module(scope):
            return [scope.get("__name__"), code.co_qualname, arguments if function.__closure__ else None]
        used = self._used(scope, code, READS_GLOBALS, ())
        if "__file__" not in scope:
            paths = {str(each) for each in used[0].values() if isinstance(each, str | Path)}
            self.sources.add_notebook(_imports(code), _names(code), _strings(code) | paths)
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return [code, arguments, used, self._attributes(cells, code, ())]

    def _used(self, scope: Scope, code: CodeType, computed: frozenset[str], above: tuple[int, ...]) -> Any:
        """The values in a module of the user's that `code` may read."""
        names = _names(code)
        if names & computed:
            names |= _strings(code)
            names |= {name for name, value in scope.items() if self._is_definition(name, value)}
        values = {name: scope[name] for name in sorted(names & scope.keys()) if not name.startswith("__")}
        return [values, self._attributes(values.values(), code, (*above, id(scope)))]

    def _attributes(self, values: Iterable[Any], code: CodeType, above: tuple[int, ...]) -> list[Any]:
        """The same for each module among `values`. Modules may import each other."""
        scopes = [vars(each) for each in values if isinstance(each, types.ModuleType)]
        scopes = [each for each in scopes if id(each) not in above and self._is_own_module(each)]
        return [self._used(each, code, READS_ATTRIBUTES, above) for each in scopes]

    def _is_definition(self, name: str, value: Any) -> bool:
        """Not a notebook's history, data or results."""
        if isinstance(value, numbers.Number | str | tuple):
            return not name.startswith("_")
        return callable(value) and self._is_own_module(_home(value))

    def _is_own_class(self, cls: type) -> bool:
        is_an_algorithm = any(base.__module__.startswith("dgjax.algorithms.") for base in cls.__mro__)
        if is_an_algorithm or issubclass(cls, nn.Module):
            self._adopt(cls.__module__)
        return self._is_own_module(_home(cls))

    def _adopt(self, module: str) -> None:
        """The package of an algorithm or a network is the user's, even if it is installed."""
        if (package := module.partition(".")[0]) not in FRAMEWORKS:
            self.sources.add_package(package)

    def _is_own_module(self, scope: Scope) -> bool:
        """Code with no file, such as a notebook's, is the user's too. A file of the user's is noted."""
        if str(scope.get("__name__")).partition(".")[0] in FRAMEWORKS:
            return False
        file = scope.get("__file__")
        return not file or self.sources.add_if_own(Path(file))


def _nested(code: CodeType) -> list[CodeType]:
    return [
        code,
        *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each)),
    ]


def _names(code: CodeType) -> set[str]:
    return {name for each in _nested(code) for name in each.co_names}


def _strings(code: CodeType) -> set[str]:
    return {text for each in _nested(code) for text in each.co_consts if isinstance(text, str)}


def _imports(code: CodeType) -> set[str]:
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname == "IMPORT_NAME"}


def _home(value: Any) -> Scope:
    module = getattr(value, "__module__", None) or "builtins"
    return getattr(sys.modules.get(module), "__dict__", {"__name__": module})


def _can_matter(name: str, member: Any) -> bool:
    """Special attributes that are not methods come from Python or dataclasses, and hold names and lines."""
    return callable(member) or not name.startswith("__")


def _without_address(value: Any) -> str:
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
