"""Domain generalization for image classifiers, in JAX.

Each name is imported when first used, so importing the package is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dgjax.analysis.run import analyze
    from dgjax.data import load_data
    from dgjax.distilling.distill import distill
    from dgjax.errors import DgjaxError
    from dgjax.inference.evaluation import evaluate
    from dgjax.inference.exporting import export
    from dgjax.inference.importing import import_model
    from dgjax.inference.prediction import embed, predict
    from dgjax.model import Model
    from dgjax.model.saving import load, save
    from dgjax.nets.backbones import register_backbone
    from dgjax.site.adapting import adapt
    from dgjax.site.monitoring import monitor
    from dgjax.site.picking import pick
    from dgjax.training.stages import fit

__version__ = "0.1.0"
__all__ = [
    "DgjaxError",
    "Model",
    "adapt",
    "analyze",
    "distill",
    "embed",
    "evaluate",
    "export",
    "fit",
    "import_model",
    "load",
    "load_data",
    "monitor",
    "pick",
    "predict",
    "register_backbone",
    "save",
]

_MODULES = {
    "DgjaxError": "errors",
    "Model": "model",
    "adapt": "site.adapting",
    "analyze": "analysis.run",
    "distill": "distilling.distill",
    "embed": "inference.prediction",
    "evaluate": "inference.evaluation",
    "export": "inference.exporting",
    "fit": "training.stages",
    "import_model": "inference.importing",
    "load": "model.saving",
    "load_data": "data",
    "monitor": "site.monitoring",
    "pick": "site.picking",
    "predict": "inference.prediction",
    "register_backbone": "nets.backbones",
    "save": "model.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"dgjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
