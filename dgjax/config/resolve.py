"""The one resolver: an algorithm's defaults, then a config's settings, then flags.

A method and its bases form a chain of names, outermost first: DISPEL on CORAL is `("dispel", "coral")`.
A setting goes to the outermost method that has it, and `base.` before its name skips one.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import typing
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dgjax import algorithms
from dgjax.errors import ConfigError, unknown
from dgjax.runtime import settings

if TYPE_CHECKING:
    from dgjax.algorithms.core.interface import Algorithm

Chain = tuple[str, ...]
LENGTHS = ("steps", "epochs")
KEYWORDS = {"true": True, "1": True, "false": False, "0": False}


class Text(str):
    """A value as typed on the command line. It is parsed once the type of its setting is known."""


def names_of(algorithm: str) -> list[str]:
    return [setting.name for setting in dataclasses.fields(algorithms.get(algorithm))]


def takes_base(algorithm: str) -> bool:
    return "base" in names_of(algorithm)


def chain_of(options: Mapping[str, Any]) -> Chain:
    """A base that is left out is ERM. One that is a saved model ends the chain."""
    name = options.get("name", "erm")
    base = options.get("base") or {}
    return (name, *chain_of(base)) if takes_base(name) and isinstance(base, dict) else (name,)


def full_name(chain: Chain, name: str) -> str | None:
    """The full dotted name of a setting, if any method in the chain has it."""
    first, _, rest = name.partition(".")
    if not chain:
        return None
    if first in names_of(chain[0]) and not (first == "base" and rest):
        return name
    inner = full_name(chain[1:], rest if first == "base" else name)
    return inner and f"base.{inner}"


def resolve(preset: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The nested settings to `build` from. What neither names keeps its class's default."""
    chain = chain_of(_merged(preset, flags))
    return _merged(_routed(preset, chain), _routed(flags, chain))


def _routed(options: Mapping[str, Any], chain: Chain) -> dict[str, Any]:
    """Moves each setting that only a base has into that base's group."""
    base = options.get("base") or {}
    if len(chain) == 1 or not isinstance(base, dict):
        return dict(options)
    inner = {name: value for name, value in options.items() if full_name(chain, name) not in (name, None)}
    own = {name: value for name, value in options.items() if name not in inner}
    if not base and not inner:
        return own
    return own | {"base": _routed(_merged(base, inner), chain[1:])}


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """A length in steps replaces one in epochs, and the other way round."""
    replaced = LENGTHS if any(name in above for name in LENGTHS) else ()
    merged = {name: value for name, value in below.items() if name not in replaced}
    for name, value in above.items():
        both_groups = isinstance(value, dict) and isinstance(below.get(name), dict)
        merged[name] = _merged(below[name], value) if both_groups else value
    return merged


def build(
    options: Mapping[str, Any], cls: type[Algorithm] | None = None, flag: str = "--config.algorithm"
) -> Algorithm:
    from dgjax.algorithms.core.interface import setting_types

    chain = () if cls else chain_of(options)
    cls = cls or algorithms.get(str(options.get("name")))
    kinds = setting_types(cls)
    given = {name: value for name, value in options.items() if name != "name"}
    for name in given:
        if name not in kinds:
            raise ConfigError(_unknown_setting(cls, chain, name))
    return cls(**{name: _setting(f"{flag}.{name}", value, kinds[name]) for name, value in given.items()})


def _unknown_setting(cls: type[Algorithm], chain: Chain, name: str) -> str:
    known = [setting.name for setting in dataclasses.fields(cls)]
    known += [each for base in chain[1:] for each in names_of(base) if each not in known]
    message = unknown(f"{cls.name} setting", name, known)
    if chain and not cls.fine_tunes and name in names_of("probe"):
        message += " For a head that trains by steps, add algorithm=probe after the config's colon."
    return message


def _setting(flag: str, value: Any, kind: Any) -> Any:
    """A group of settings, or its name, is an inner algorithm. A path in place of a model is loaded."""
    from dgjax.algorithms.core.interface import Algorithm
    from dgjax.model import Model
    from dgjax.model.saving import load

    choices = typing.get_args(kind) or (kind,)
    inner = next((each for each in choices if inspect.isclass(each) and issubclass(each, Algorithm)), None)
    if inner and isinstance(value, dict):
        return (
            build(value, inner, flag) if hasattr(inner, "name") else build({"name": "erm"} | value, flag=flag)
        )
    if inner and isinstance(value, str) and value == getattr(inner, "name", None):
        return inner()
    if type(None) in choices and isinstance(value, str) and value.lower() in ("none", "off"):
        return None
    if Model in choices and isinstance(value, str):
        return load(value)
    if tuple[Model, ...] in choices and isinstance(value, str | list):
        return tuple(map(load, value.split(",") if isinstance(value, str) else value))
    return typed(flag, value, kind)


def typed(flag: str, value: Any, kind: Any) -> Any:
    """A flag's text is taken in the first of its readings that is of this kind."""
    refusals = []
    for reading in _readings(value, kind) if isinstance(value, Text) else [value]:
        try:
            return settings.check(flag, reading, kind)
        except ConfigError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _readings(text: Text, kind: Any) -> list[Any]:
    plain = typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind
    if plain in (str, Any):
        return [str(text)]
    try:
        literal = [ast.literal_eval(text)]
    except (ValueError, SyntaxError):
        literal = []
    words = tuple(word.strip() for word in text.strip("()[]").split(",") if word.strip())
    keyword = [KEYWORDS[text.lower()]] if text.lower() in KEYWORDS else []
    if typing.get_origin(plain) is typing.Literal:
        return [str(text), *literal]
    return [*literal, *keyword, words if len(words) > 1 else str(text), str(text), words]
