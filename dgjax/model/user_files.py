"""The source files behind a user's code: those that define it, and all of the user's that they may import.

No import is run. An imported name counts in every folder that the code could put on `sys.path`: those
nearby, and those that its strings lead to.
"""

import ast
import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from dgjax.errors import ConfigError

COMPUTED_IMPORTS = frozenset({"import_module", "__import__", "spec_from_file_location", "run_path", "exec"})
_LIBRARIES = (sysconfig.get_path("stdlib"), Path(__file__).resolve().parents[1])
_first_read: dict[Path, tuple[object, set[bytes]]] = {}


class _File(NamedTuple):
    digest: str  # of all but its comments and layout
    modules: Set[str] = frozenset()  # the parts of the names that it imports
    strings: Set[str] = frozenset()
    late: Set[str] = frozenset()  # what a function imports as it changes `sys.path`
    computes_imports: bool = False


class Sources:
    def __init__(self) -> None:
        self.packages: set[Path] = set()  # the user's, although they are installed
        self.files: set[Path] = set()
        self.modules: set[str] = set()
        self.strings: set[str] = set()

    def add_package(self, name: str) -> None:
        self.packages.update(_places(name) or [Path(name)])

    def add_if_own(self, file: Path) -> bool:
        if own := self._is_own(file):
            self.files.add(file.absolute())
        return own

    def add_notebook(self, words: set[str]) -> None:
        """It has no file to read, so any of a function's words may be an import or a folder."""
        modules = {part for word in words for part in word.split(".")}
        self._add(_File("", modules, words, computes_imports=bool(words & COMPUTED_IMPORTS)), Path.cwd())

    def hashes(self) -> list[list[str]]:
        found: dict[Path, list[_File]] = {}
        while unread := self._reachable() - found.keys():
            for file in unread:
                found[file] = [_parse(text) for text in _running_texts(file)]
                for version in found[file]:
                    self._add(version, file.parent)
        known = {*sys.stdlib_module_names, *(part for file in found for part in file.with_suffix("").parts)}
        for file, (version, *_) in found.items():
            if missing := [module for module in version.late - known if not _places(module)]:
                raise ConfigError(
                    f"A function in {file} changes sys.path and imports {missing[0]}. dgjax cannot find that "
                    "module, so it would miss edits to it. Change sys.path at the top of the file."
                )
        return sorted(sorted({each.digest for each in versions}) for versions in found.values())

    def _add(self, file: _File, folder: Path) -> None:
        self.modules |= file.modules
        self.strings |= file.strings
        if file.computes_imports:
            self.files.update(folder.glob("*.py"), folder.glob("*/*.py"))
            self.modules.update(part for each in file.strings for part in os.path.basename(each).split("."))

    def _is_own(self, path: Path) -> bool:
        installed = "site-packages" in path.parts or "dist-packages" in path.parts
        library = installed or any(map(path.is_relative_to, _LIBRARIES))
        return not library or any(map(path.is_relative_to, self.packages))

    def _reachable(self) -> set[Path]:
        names = [module + ending for module in self.modules for ending in (".py", "/__init__.py")]
        candidates = (f"{folder}/{name}" for folder in self._folders() for name in names)
        imported = filter(self._is_own, map(Path, filter(os.path.isfile, candidates)))
        return {file.resolve() for file in (*self.files, *imported) if file.is_file()}

    def _folders(self) -> set[Path]:
        paths = {os.path.expanduser(os.environ.get(each, each)) for each in self.strings}
        steps = self.modules | paths | {each.lstrip("/") for each in paths} | {*map(os.path.dirname, paths)}
        imported = filter(self._is_own, (place for module in self.modules for place in _places(module)))
        starts = [*self.files, *imported, Path("notebook").absolute()]
        nearby = {folder for start in starts for folder in start.parents[:3]}
        folders: set[Path] = set()
        while new := {*filter(self._is_own, map(Path.resolve, nearby))} - folders:
            folders |= new
            below = (os.path.join(folder, step) for folder in new for step in steps)
            nearby = {*map(Path, filter(os.path.isdir, below))}
        return folders


@functools.cache
def _parse(text: bytes) -> _File:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # a compiled extension, or a file that is half written
        return _File(hashlib.sha256(text).hexdigest())
    dump = ast.dump(tree)
    nodes = list(ast.walk(tree))
    functions = [
        each for each in nodes if isinstance(each, ast.FunctionDef) and "sys.path" in ast.unparse(each)
    ]
    return _File(
        hashlib.sha256(dump.encode()).hexdigest(),
        modules={part for name in _imports(tree) for part in name.split(".")},
        strings={each.value for each in nodes if isinstance(each, ast.Constant) and type(each.value) is str},
        late={name.partition(".")[0] for function in functions for name in _imports(function)},
        computes_imports=any(f"'{name}'" in dump for name in COMPUTED_IMPORTS),
    )


def _imports(tree: ast.AST) -> Iterator[str]:
    """What follows `from module import` may be a module too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None)
            yield from (f"{package}.{each.name}" if package else each.name for each in node.names)


def _places(name: str) -> list[Path]:
    """The folders or the file in which Python finds a top-level module."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name not in sys.modules and name.isidentifier():
        spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        return [*map(Path, spec.submodule_search_locations)]
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


def _running_texts(file: Path) -> set[bytes]:
    """What the file held when its module was first seen, since an edit has no effect until a reload."""
    run = None  # stands for one run of the file as a module
    for scope in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
        if str(scope.get("__file__")).endswith(file.name) and Path(scope["__file__"]).resolve() == file:
            run = scope.get("__spec__") or scope
    earlier_run, earlier = _first_read.get(file, (None, set()))
    if run and run is earlier_run:
        return earlier
    imported_since = run and not earlier_run  # from either text
    _first_read[file] = run, {file.read_bytes(), *(earlier if imported_since else ())}
    return _first_read[file][1]
