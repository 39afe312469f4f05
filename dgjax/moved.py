"""The first release's module paths, which still import."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old package, each package that took modules from it, and their names.
_MOVES = {
    "dgjax": {
        "config": "presets",
        "inference": "evaluation exporting prediction",
        "model": "importance saving",
        "runtime": "console devices settings storage",
    },
    "dgjax.algorithms": {"core": "gradient interface losses network optimizers search supervised wrapper"},
    "dgjax.data": {
        "benchmarks": "download",
        "pixels": "augment decode",
        "readers": "find folders lists locate parquet tables terra tfds unpack walk",
    },
    "dgjax.experiments": {"report": "document domainbed formats page published statistics summary"},
}
MOVED = {
    f"{old}.{name}": f"{old}.{package}.{name}"
    for old, packages in _MOVES.items()
    for package, names in packages.items()
    for name in names.split()
} | {"dgjax.algorithms.domain_specific": "dgjax.algorithms.lrdg"}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers for the names in `MOVED` alone, with the very module that took each one's place."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
