"""Types for settings that carry their range, and the check of a value against its type."""

import numbers
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from dgjax.errors import ConfigError, unknown


@dataclass(frozen=True)
class Range:
    words: str
    holds: Callable[[Any], bool]


_INT32 = Range("at most 2147483647", lambda x: x < 2**31)
Count = Annotated[int, Range("at least 1", lambda x: x >= 1), _INT32]
Whole = Annotated[int, Range("at least 0", lambda x: x >= 0), _INT32]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("at least 0", lambda x: x >= 0)]
Probability = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Fraction = Annotated[float, Range("at least 0 and below 1", lambda x: 0 <= x < 1)]
Seed = Annotated[int, Range("from 0 to 2147483647", lambda x: 0 <= x < 2**31)]
Replica = Annotated[int, Range("from 0 to 4294967295", lambda x: 0 <= x < 2**32)]
# A hub id, a file, "default" or "none". Stage keys leave it out, and hold what it points to instead.
WeightsSource = Annotated[str, Range('a hub id, a file, "default" or "none"', bool)]
# A class and then its texts, for each of some classes. A mapping is taken too.
Descriptions = Annotated[
    tuple[tuple[str, ...], ...],
    Range(
        'a text for each class, as in {"dog": "a photo of a puppy"}', lambda rows: all(r[1:] for r in rows)
    ),
]
RESIZE_MODES = ("squash", "crop")

_WORDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


def check(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or a ConfigError. Equal settings come out equal: 1 and 1.0, lists and tuples."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value = check(name, value, arguments[0])
        for allowed in arguments[1:]:
            if not allowed.holds(value):
                raise ConfigError(f"{name} must be {allowed.words}, not {value}.")
        return value
    if origin is Literal:
        if value not in arguments:
            raise ConfigError(unknown(name, value, arguments))
        return value
    if origin in (types.UnionType, typing.Union):
        return _check_any(name, value, arguments)
    if origin is tuple:
        if isinstance(value, Mapping) and typing.get_origin(arguments[0]) is tuple:
            value = sorted((str(key), *check(name, row, arguments[0])) for key, row in value.items())
        items = value if isinstance(value, tuple | list) else [value]
        return tuple(check(name, item, arguments[0]) for item in items)
    return _check_plain(name, value, origin or kind)


def _check_any(name: str, value: Any, kinds: tuple[Any, ...]) -> Any:
    errors = []
    for kind in kinds:
        try:
            return check(name, value, kind)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _check_plain(name: str, value: Any, kind: Any) -> Any:
    if kind in (int, float):
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if number and abs(value) <= sys.float_info.max and (kind is float or value == int(value)):
            return kind(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is Any or isinstance(value, kind):
        return value
    raise ConfigError(f"{name} must be {_WORDS.get(kind, f'of type {kind.__name__}')}, not {value!r}.")


def flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return found
