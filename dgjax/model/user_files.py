"""The source files behind a user's code: those that define it, and all of the user's that they may import."""

import ast
import functools
import hashlib
import importlib.util
import modulefinder
import pathlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from types import CodeType
from typing import Any, NamedTuple

Scope = Mapping[str, Any]  # a module's globals

FRAMEWORKS = frozenset({"dgjax", "flax", "jax"})
COMPUTED_IMPORTS = frozenset({"import_module", "__import__", "spec_from_file_location", "run_path", "exec"})


class Sources:
    """Collects a hash of each file, whole but for comments and layout. Its name plays no part."""

    def __init__(self) -> None:
        self.packages: set[str] = set()  # the user's, although they are installed
        self.hashes: dict[pathlib.Path, list[str]] = {}

    def is_own(self, module: str, file: str | None) -> bool:
        """Code with no file, such as a notebook's, is the user's too."""
        package = module.partition(".")[0]
        if package in FRAMEWORKS or package in sys.builtin_module_names:
            return False
        return package in self.packages or not _is_installed(file)

    def add_module(self, scope: Scope) -> None:
        if file := scope.get("__file__"):
            self._add_file(pathlib.Path(file), scope.get("__package__") or "", scope)

    def add_imports(self, code: CodeType, folder: pathlib.Path, package: str = "") -> None:
        """Follows import statements without running them, so those inside functions count too."""
        for name in _imported_names(code, package):
            self._add_name(name, folder)
        if names_in(code) & COMPUTED_IMPORTS:
            for file in [*folder.glob("*.py"), *folder.glob("*/*.py")]:
                name = ".".join(filter(None, [package, *file.relative_to(folder).with_suffix("").parts]))
                self._add_file(file, name.rpartition(".")[0], _loaded(name, str(file)))

    def _add_name(self, name: str, folder: pathlib.Path) -> None:
        """Adds the module, and the `__init__.py` of each package above it."""
        parts = name.split(".")
        spec = PathFinder.find_spec(parts[0], [str(folder)])
        if not (spec and spec.origin):
            spec = _find_spec(parts[0]) or spec
        for depth in range(1, len(parts) + 1):
            if spec is None or not self.is_own(name, spec.origin):
                return
            module = ".".join(parts[:depth])
            below = list(spec.submodule_search_locations or ())
            if spec.origin and spec.has_location:
                package = module if below else module.rpartition(".")[0]
                self._add_file(pathlib.Path(spec.origin), package, _loaded(module, spec.origin))
            spec = PathFinder.find_spec(parts[depth], below) if depth < len(parts) else None

    def _add_file(self, file: pathlib.Path, package: str, scope: Scope | None) -> None:
        file = file.resolve()
        if file in self.hashes or not file.is_file():
            return
        versions = [_parse(text) for text in _running_texts(file, scope)]
        self.hashes[file] = sorted({digest for digest, _ in versions})
        for _, code in versions:
            self.add_imports(code, file.parent, package)


class _Reading(NamedTuple):
    run: object  # stands for one run of the file as a module, or is None before it is imported
    texts: frozenset[bytes]


_readings: dict[pathlib.Path, _Reading] = {}


def _running_texts(file: pathlib.Path, scope: Scope | None) -> frozenset[bytes]:
    """What the file held when its module was first seen, since an edit has no effect until a reload."""
    run = scope and (scope.get("__spec__") or scope)
    earlier = _readings.get(file)
    if run and earlier and earlier.run is run:
        return earlier.texts
    texts = frozenset({file.read_bytes()})
    if run and earlier and earlier.run is None:  # it was imported since, from either text
        texts |= earlier.texts
    _readings[file] = _Reading(run, texts)
    return texts


@functools.cache
def _parse(text: bytes) -> tuple[str, CodeType]:
    try:
        tree = ast.parse(text)
        code = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # a compiled extension, or a file that is half written
        return hashlib.sha256(text).hexdigest(), compile("", "", "exec")
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), code


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it names."""
    return {name for each in nested_code(code) for name in each.co_names}


def _imported_names(code: CodeType, package: str) -> Iterator[str]:
    """Absolute names. What follows `from module import` may be a module too."""
    for each in nested_code(code):
        for kind, arguments in modulefinder.ModuleFinder().scan_opcodes(each):
            if kind == "absolute_import":
                members, name = arguments
            elif kind == "relative_import" and package and package.count(".") >= arguments[0] - 1:
                level, members, relative = arguments
                name = importlib.util.resolve_name("." * level + relative, package)
            else:
                continue
            yield name
            yield from (f"{name}.{member}" for member in members or ())


def _find_spec(package: str) -> Any:
    module = sys.modules.get(package)
    return getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)


def _loaded(module: str, file: str) -> Scope | None:
    scope = getattr(sys.modules.get(module), "__dict__", {})
    same = pathlib.Path(scope.get("__file__") or "").resolve() == pathlib.Path(file).resolve()
    return scope if same else None


@functools.cache
def _is_installed(file: str | None) -> bool:
    path = pathlib.Path(file or "")
    in_python = file == "frozen" or path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
