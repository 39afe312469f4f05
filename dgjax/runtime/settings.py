"""Types for settings that carry their range, and pydantic's check of a value against its type.

pydantic is imported by the first check, so that `dgjax --help` does not wait for it.
"""

import dataclasses
import functools
import numbers
import operator
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from dgjax.errors import ConfigError, unknown


@dataclasses.dataclass(frozen=True)
class Range:
    """A condition on a value, and the words for it that follow "must be"."""

    words: str
    holds: Callable[[Any], bool]

    def __get_pydantic_core_schema__(self, kind: Any, schema_of: Callable[[Any], Any]) -> Any:
        from pydantic import AfterValidator

        return schema_of(Annotated[kind, AfterValidator(self._validate)])

    def _validate(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.words)
        return value


_INT32 = Range("at most 2147483647", lambda x: x < 2**31)
Count = Annotated[int, Range("at least 1", lambda x: x >= 1), _INT32]
Whole = Annotated[int, Range("at least 0", lambda x: x >= 0), _INT32]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("at least 0", lambda x: x >= 0)]
Probability = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Fraction = Annotated[float, Range("at least 0 and below 1", lambda x: 0 <= x < 1)]
Seed = Annotated[int, Range("from 0 to 2147483647", lambda x: 0 <= x < 2**31)]
Replica = Annotated[int, Range("from 0 to 4294967295", lambda x: 0 <= x < 2**32)]
# Stage keys leave it out, and hold what it points to instead.
WeightsSource = Annotated[str, Range('a hub id, a file, a folder, "default" or "none"', bool)]
# A class and then its texts, for each of some classes. A mapping is taken too.
Descriptions = Annotated[
    tuple[tuple[str, ...], ...],
    Range(
        'a text for each class, as in {"dog": "a photo of a puppy"}', lambda rows: all(r[1:] for r in rows)
    ),
]

# What a value must be, by the type of pydantic's error.
_WORDS = {
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text",
    "is_instance_of": "of type {class}",
    "value_error": "{error}",
}


def check(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or a ConfigError. Equal settings come out equal: 1 and 1.0, lists and tuples."""
    from pydantic import ValidationError

    if kind is Any:
        return value
    if kind == Descriptions and isinstance(value, Mapping):
        value = sorted((str(key), *check(name, texts, tuple[str, ...])) for key, texts in value.items())
    plain = _plain(value)
    errors = []
    for form in (plain, (plain,), value):  # a lone item stands for a tuple of one
        try:
            return _adapter(kind).validate_python(form)
        except ValidationError as refusal:
            errors.append(refusal.errors()[0])
    error = errors[1] if errors[0]["type"] == "tuple_type" else errors[0]
    if typing.get_origin(kind) is Literal:
        raise ConfigError(unknown(name, value, map(str, typing.get_args(kind))))
    raise ConfigError(f"{name} must be {_words(error)}, not {error['input']!r}.")


def _words(error: Any) -> str:
    if error["type"] in _WORDS:
        return _WORDS[error["type"]].format_map(error.get("ctx", {}))
    return error["msg"].removeprefix("Input should be ")


def _plain(value: Any) -> Any:
    """Paths as text, lists as tuples, NumPy's numbers as Python's, and whole floats such as 1e4 as ints."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    number = float(value)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    return TypeAdapter(_opaque_dataclasses(kind), config=config)


def _opaque_dataclasses(kind: Any) -> Any:
    """An algorithm or a model is checked by its class alone. pydantic would look into each of its fields."""
    from pydantic import GetPydanticSchema
    from pydantic_core import core_schema

    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return Annotated[Any, GetPydanticSchema(lambda *_: core_schema.is_instance_schema(kind))]
    origin = typing.get_origin(kind)
    if origin not in (tuple, types.UnionType, typing.Union):
        return kind
    parts = tuple(map(_opaque_dataclasses, typing.get_args(kind)))
    return types.GenericAlias(tuple, parts) if origin is tuple else functools.reduce(operator.or_, parts)


def flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return found
