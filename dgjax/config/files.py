"""Reads a config file, and applies the `--config.…` flags to it."""

from __future__ import annotations

import contextlib
import inspect
import pathlib
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dgjax.config.resolve import build, resolve, typed
from dgjax.errors import ConfigError, DgjaxError, refuse_unknown, unknown
from dgjax.runtime import settings

if TYPE_CHECKING:
    from dgjax.algorithms.core.interface import Algorithm
    from dgjax.data import Data

PACKAGE = pathlib.Path(__file__).parent.parent


@dataclass(frozen=True)
class Config:
    seed: int
    data_options: Mapping[str, Any]
    algorithm_options: Mapping[str, Any]
    notice: str = ""  # shown with the result

    def data(self) -> Data:
        from dgjax.data import load_data

        options = dict(self.data_options)
        return load_data(options.pop("name", None), seed=self.seed, **options)

    def algorithm(self) -> Algorithm:
        algorithm = build(self.algorithm_options)
        _check_without_data(algorithm)
        return algorithm


def _check_without_data(algorithm: Algorithm) -> None:
    from dgjax.algorithms import DISPEL, Probe, Supervised
    from dgjax.algorithms.core import checks
    from dgjax.algorithms.core.interface import nested
    from dgjax.algorithms.core.milestones import known_length
    from dgjax.nets.backbones import get_backbone

    for each in nested(algorithm):
        if isinstance(each, Supervised | Probe | DISPEL):
            get_backbone(each.generator if isinstance(each, DISPEL) else each.backbone)
        if each.milestones and known_length(each):
            checks.milestones(each, known_length(each))


def load_config(choice: str, overrides: Mapping[str, Any] | None = None) -> Config:
    """`choice` is `FILE.py[:TEXT]`. `overrides` maps dotted names, such as `data.root`, to values."""
    overrides = overrides or {}
    preset: dict[str, Any] = {"seed": 0, "notice": "", "data": {}} | _read(choice)
    flags: dict[str, Any] = {"data": {}, "algorithm": {}}
    for name, value in overrides.items():
        _assign(flags, name, value)
    fields = preset | flags
    known = [f"--config.{name}" for name in ("seed", "data", "algorithm", "notice")]
    refuse_unknown("option", (f"--config.{name}" for name in fields), known)
    for name in ("data", "algorithm"):
        if not (isinstance(preset.get(name), dict) and isinstance(flags[name], dict)):
            raise ConfigError(f"config.{name} must be a group of settings, as in configs/demo.py.")
    algorithm = resolve(preset["algorithm"], flags["algorithm"])
    saved = _of_saved_base(algorithm.get("base"))
    seed = typed("--config.seed", (preset | saved | flags)["seed"], settings.Seed)
    data = _data_options(preset["data"] | saved["data"] | flags["data"])
    return Config(seed, data, algorithm, str(fields["notice"]))


def _of_saved_base(base: Any) -> dict[str, Any]:
    """A saved model that serves as the base says how images are prepared and split, where no flag does."""
    if not isinstance(base, str):
        return {"data": {}}
    from dgjax.model.saving import load

    model = load(base)
    data = {name: getattr(model.spec, name) for name in ("image_size", "resize", "pixel_range")}
    if model.card.get("unknown_sources") or "protocol" not in model.card:
        return {"data": data}
    return {"seed": model.card["seed"], "data": data | {"protocol": model.card["protocol"]}}


def _read(choice: str) -> dict[str, Any]:
    name, dot_py, text = choice.partition(".py:")
    path = find_config(name + dot_py[:3])
    get_config = run_file(path).get("get_config")
    if get_config is None:
        raise ConfigError(f"{path} defines no get_config(). See configs/demo.py for an example.")
    if text and not inspect.signature(get_config).parameters:
        raise ConfigError(f"{path} takes no text after its colon, so it cannot use {text!r}.")
    with _inside(path):
        config = get_config(text) if inspect.signature(get_config).parameters else get_config()
    return config.to_dict() if hasattr(config, "to_dict") else dict(config)


def find_config(name: str) -> pathlib.Path:
    """The file itself, or for `configs/NAME.py` the copy that is installed with dgjax."""
    path = pathlib.Path(name).expanduser()
    packaged = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
    if path.is_file():
        return path
    if path.parent == pathlib.Path("configs") and (packaged / path.name).is_file():
        return packaged / path.name
    raise ConfigError(
        unknown("config file", name, [f"configs/{p.name}" for p in sorted(packaged.glob("*.py"))])
    )


def run_file(path: pathlib.Path) -> dict[str, Any]:
    """Runs a user's Python file, which may register algorithms and backbones."""
    # It stays among the modules, where the types of its classes' settings are looked up.
    name = f"dgjax_config_{path.stem}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path.absolute())  # its hash must survive a change of folder
    with _inside(path):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return vars(module)


@contextlib.contextmanager
def _inside(path: pathlib.Path) -> Iterator[None]:
    """While a user's file runs, it can import the modules beside it."""
    folder = str(path.absolute().parent)
    sys.path.insert(0, folder)
    try:
        yield
    except DgjaxError:
        raise
    except Exception as error:
        raise ConfigError(f"{path} failed with {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _assign(fields: dict[str, Any], name: str, value: Any) -> None:
    *groups, last = name.split(".")
    for group in groups:
        if fields.get(group) is None:
            fields[group] = {}
        if not isinstance(fields[group], dict):
            raise ConfigError(f"--config.{name} does not exist: {group} is a single value.")
        fields = fields[group]
    if groups and groups[0] == "algorithm" and last == "name":
        raise ConfigError(f"Choose an algorithm after the config's colon: --config=FILE.py:algorithm={value}")
    fields[last] = value


def _data_options(given: Mapping[str, Any]) -> dict[str, Any]:
    from dgjax.data import load_data

    parameters = inspect.signature(load_data).parameters
    not_options = ("source", "seed", "labels", "domains", "classes", "groups")
    defaults = {"name": None} | {name: p.default for name, p in parameters.items() if name not in not_options}
    refuse_unknown("data option", given, defaults)
    kinds = {name: Any if default is None else type(default) for name, default in defaults.items()}
    return {name: typed(f"--config.data.{name}", value, kinds[name]) for name, value in given.items()}
