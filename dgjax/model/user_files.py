"""The source files behind a user's code: those that define it, and all of the user's that they may import.

No import is run. If a function changes `sys.path`, we also look wherever its file's strings lead.
"""

import ast
import functools
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from dgjax.errors import ConfigError

COMPUTED_IMPORTS = frozenset({"import_module", "__import__", "spec_from_file_location", "run_path", "exec"})
CHANGES_PATH = re.compile(r"sys\.path|path\.insert|addsitedir")
_LIBRARIES = (sysconfig.get_path("stdlib"), Path(__file__).resolve().parents[1])
_first_read: dict[Path, tuple[object, set[bytes]]] = {}


class _File(NamedTuple):
    digest: str  # of all but its comments and layout
    imports: Set[str] = frozenset()
    paths: Set[str] = frozenset()  # its strings, if it finds modules as it runs
    late: Set[str] = frozenset()  # what a function imports as it changes `sys.path`
    computes_imports: bool = False


class Sources:
    def __init__(self) -> None:
        self.packages: set[Path] = set()  # the user's, although they are installed
        self.files: set[Path] = set()
        self.imports: set[str] = set()
        self.folders: set[Path] = set()  # where they are looked for, beside `sys.path`

    def add_package(self, name: str) -> None:
        self.packages.update(_places(name) or [Path(name)])

    def add_if_own(self, file: Path) -> bool:
        if own := self._is_own(file):
            self.files.add(file)
        return own

    def add_notebook(self, imports: set[str], names: set[str], strings: set[str]) -> None:
        computes = bool(names & COMPUTED_IMPORTS)
        paths = {"", *strings} if computes or {"sys", "path"} <= names else set()
        members = {f"{module}.{name}" for module in imports for name in names}
        self._add(_File("", members, paths, computes_imports=computes), Path.cwd())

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
        spelled = set(filter(self._is_own, _spelled_paths(file.paths, folder)))
        self.folders |= {folder, *filter(os.path.isdir, spelled)}
        for name in file.imports:
            relative = name.lstrip(".")
            if dots := len(name) - len(relative):
                package = folder.joinpath(*[".."] * (dots - 1))
                self.files.update([package / "__init__.py", *_files_of(relative, package)])
            else:
                self.imports.add(name)
        if file.computes_imports:
            self.imports |= {each for each in file.paths if each.replace(".", "").isidentifier()}
            self.files.update(folder.glob("*.py"), folder.glob("*/*.py"))
            self.files.update(each for each in spelled if each.suffix == ".py" and each.is_file())

    def _is_own(self, path: Path) -> bool:
        installed = "site-packages" in path.parts or "dist-packages" in path.parts
        library = installed or any(path.is_relative_to(folder) for folder in _LIBRARIES)
        return not library or any(path.is_relative_to(folder) for folder in self.packages)

    def _reachable(self) -> set[Path]:
        files = set(self.files)
        for name in self.imports:
            homes = {place.parent for place in _places(name.partition(".")[0]) if self._is_own(place)}
            files.update(file for home in homes | self.folders for file in _files_of(name, home))
        return {file.resolve() for file in filter(self._is_own, filter(os.path.isfile, files))}


@functools.cache
def _parse(text: bytes) -> _File:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # a compiled extension, or a file that is half written
        return _File(hashlib.sha256(text).hexdigest())
    dump = ast.dump(tree)
    functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
    changing = [each for each in functions if CHANGES_PATH.search(ast.unparse(each))]
    computes = any(f"'{name}'" in dump for name in COMPUTED_IMPORTS)
    constants = [each.value for each in ast.walk(tree) if isinstance(each, ast.Constant)]
    return _File(
        hashlib.sha256(dump.encode()).hexdigest(),
        imports=set(_imports(tree)),
        paths={"", *(each for each in constants if isinstance(each, str))} if changing or computes else set(),
        late={name.partition(".")[0] for function in changing for name in _imports(function)} - {""},
        computes_imports=computes,
    )


def _imports(tree: ast.AST) -> Iterator[str]:
    """What follows `from module import` may be a module too. A relative import keeps its dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (package + each.name for each in node.names)


def _files_of(name: str, folder: Path) -> Iterator[Path]:
    """Those of a module and of the packages above it."""
    stem = str(folder)
    for part in name.split("."):
        stem = f"{stem}/{part}"
        yield from map(Path, filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py")))
        if not os.path.isdir(stem):
            return


def _spelled_paths(strings: Set[str], folder: Path) -> set[Path]:
    """Up to three strings, joined below a nearby folder. A string may name an environment variable."""
    steps = {os.path.expanduser(os.environ.get(each, each)) for each in strings}
    steps |= {each.lstrip("/") for each in steps}
    nearby = {folder, *folder.parents[:2], Path.cwd(), Path.cwd().parent}
    found = newest = set(map(str, nearby)) if strings else set()
    for _ in range(3):
        joined = {os.path.normpath(os.path.join(path, step)) for path in newest for step in steps}
        newest = set(filter(os.path.exists, joined)) - found
        found = found | newest
    return set(map(Path, found))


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
