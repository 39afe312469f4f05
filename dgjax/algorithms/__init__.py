"""The algorithms by name, and what is needed to write another. Each is imported when first used."""

import importlib
from typing import TYPE_CHECKING, Any

from dgjax.errors import ConfigError, unknown

if TYPE_CHECKING:
    from dgjax.algorithms.core.interface import Algorithm

# Algorithm NAME is the class below in the file NAME.py.
CLASSES = {
    "erm": "ERM",
    "recipe": "Recipe",
    "probe": "Probe",
    "zero_shot": "ZeroShot",
    "dispel": "DISPEL",
    "global_mask": "GlobalMask",
    "refit": "Refit",
    "lrdg": "LRDG",
    "irm": "IRM",
    "group_dro": "GroupDRO",
    "rsc": "RSC",
    "mixup": "Mixup",
    "mldg": "MLDG",
    "coral": "CORAL",
    "mmd": "MMD",
    "dann": "DANN",
    "cdann": "CDANN",
    "da_erm": "DAERM",
    "miro": "MIRO",
    "swad": "SWAD",
    "sma": "SMA",
    "eoa": "EoA",
    "diwa": "DiWA",
    "erm_plus_plus": "ERMPlusPlus",
    "mixstyle": "MixStyle",
    "sagnet": "SagNet",
    "fishr": "Fishr",
    "jigen": "JiGen",
    "vrex": "VREx",
    "epi_fcr": "EpiFCR",
    "masf": "MASF",
    "par": "PAR",
    "dmg": "DMG",
    "entropy_reg": "EntropyReg",
    "stable_net": "StableNet",
    "match_dg": "MatchDG",
    "mdsdi": "MDSDI",
    "d_sam": "DSAM",
    "meta_reg": "MetaReg",
    "dson": "DSON",
    "meta_vib": "MetaVIB",
    "stylized": "Stylized",
    "ciddg": "CIDDG",
}
MODULES = {cls: name for name, cls in CLASSES.items()} | {
    "DomainSpecific": "lrdg",
    "DomainEmbedder": "domain_embedder",
    "Matcher": "match_dg",
    "Regulariser": "meta_reg",
    "StyleTransfer": "stylized",
    "Tuning": "recipe.tuning",
    "LowRank": "recipe.tuning",
    "Supervised": "core.supervised",
    "new_head": "core.supervised",
    "Loss": "core.gradient",
    "StepContext": "core.gradient",
    "Network": "core.network",
    "Batch": "core.interface",
    "cross_entropy": "core.losses",
    "risks": "core.losses",
    "LogUniform": "core.search",
    "OneOf": "core.search",
    "Uniform": "core.search",
}
_registered: dict[str, "type[Algorithm]"] = {}


def names() -> list[str]:
    return [*CLASSES, *_registered]


def get(name: str) -> "type[Algorithm]":
    if name not in names():
        raise ConfigError(unknown("algorithm", name, names()))
    return _registered.get(name) or __getattr__(CLASSES[name])


def register(cls: "type[Algorithm]") -> "type[Algorithm]":
    """A class decorator that lets configs and sweeps ask for an algorithm of your own by its `name`."""
    if cls.name in CLASSES:
        raise ConfigError(f"{cls.name!r} is a built-in algorithm. Give {cls.__name__} a `name` of its own.")
    _registered[cls.name] = cls
    return cls


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*MODULES, "get", "names", "register"])
