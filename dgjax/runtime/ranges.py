"""Which values of an image with more than 8 bits are black and white."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from dgjax.errors import ConfigError

OWN = "image"  # each image from its own lowest value to its highest
Range = tuple[float, float]


def parse(given: Any) -> str | None:
    """The setting in its one spelling: None, "image", or a text such as "0,4095"."""
    if given is None or (isinstance(given, str) and given in ("", OWN)):
        return given or None
    try:
        black, white = map(float, given.strip("()[]").split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise ConfigError(
            f"data.pixel_range must be the values of black and of white, such as 0,4095, or {OWN!r} for "
            f"each image's own range, not {given!r}."
        )
    return f"{black:.9g},{white:.9g}"


def extent(parts: Iterable[np.ndarray]) -> Range:
    """The lowest and highest of the finite values."""
    finite = (part[np.isfinite(part)] if part.dtype.kind == "f" else part for part in parts)
    ends = [float(end) for part in finite if part.size for end in (part.min(), part.max())]
    return min(ends, default=0.0), max(ends, default=0.0)


def usual(dtype: np.dtype, bits: int, values: Range) -> Range:
    """The range when none is set. A fixed one keeps images comparable, so an image's own comes last."""
    if dtype.kind == "u" and bits <= 16:
        return 0.0, 2.0**bits - 1
    low = min(values[0], 0.0)
    high = values[1]
    for top in (1.0, 255.0, 65535.0) if dtype.kind == "f" else (255.0, 65535.0):
        # Resampling overshoots a little, which must not move an image to the next range.
        if low >= -0.1 * min(top, 255) and high <= 1.1 * top:
            return 0.0, top
    return low, max(high, low + 1)


def chosen(setting: str | None, values: Range, default: Range) -> Range:
    if setting is None:
        return default
    if setting == OWN:
        return values if values[0] < values[1] else default
    black, white = map(float, setting.split(","))
    return black, white


def to_8_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """A value that is not a number counts as zero."""
    finite = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    return np.clip(np.rint((finite - black) * (255 / (white - black))), 0, 255).astype(np.uint8)
