"""Domain generalization for image classifiers, in JAX.

Each name is imported when first used, so importing the package is quick and has no side effects.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dgjax.analysis.run import analyze
    from dgjax.data import load_data
    from dgjax.errors import DgjaxError
    from dgjax.evaluation import evaluate
    from dgjax.exporting import export
    from dgjax.model import Model
    from dgjax.nets.backbones import register_backbone
    from dgjax.prediction import predict
    from dgjax.saving import load, save
    from dgjax.training.stages import fit

__version__ = "0.1.0"
__all__ = [
    "DgjaxError",
    "Model",
    "analyze",
    "evaluate",
    "export",
    "fit",
    "load",
    "load_data",
    "predict",
    "register_backbone",
    "save",
]

_MODULES = {
    "DgjaxError": "errors",
    "Model": "model",
    "analyze": "analysis.run",
    "evaluate": "evaluation",
    "export": "exporting",
    "fit": "training.stages",
    "load": "saving",
    "load_data": "data",
    "predict": "prediction",
    "register_backbone": "nets.backbones",
    "save": "saving",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"dgjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
