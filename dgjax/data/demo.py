"""A demonstration that needs no download: handwritten digits, rendered in four styles.

The digits are the 1,797 that scikit-learn bundles (Alpaydin and Kaynak, "Optical Recognition of
Handwritten Digits", UCI Machine Learning Repository). Each is dealt to one domain at most.
Those of no domain are drawn in random styles, and stand in for ImageNet.
"""

import functools
import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from dgjax.data.images import Images

SIDE = 24
Rng = np.random.Generator
Style = Callable[[np.ndarray, Rng], np.ndarray]


def _paint(ink: np.ndarray, pen: np.ndarray, paper: np.ndarray) -> np.ndarray:
    return ink[..., None] * pen + (1 - ink[..., None]) * paper


def _chalk(ink: np.ndarray, rng: Rng) -> np.ndarray:
    """Grainy white on dark green."""
    board = np.array([0.05, 0.22, 0.12]) + rng.normal(0, 0.03, (SIDE, SIDE, 1))
    return _paint(ink * rng.uniform(0.65, 1, ink.shape), np.ones(3), board)


def _neon(ink: np.ndarray, rng: Rng) -> np.ndarray:
    """Thin, bright colours on black."""
    colour = rng.permutation([1.0, rng.uniform(0.3, 1), 0.2])
    return _paint(np.clip(2 * ink - 0.6, 0, 1), colour, np.zeros(3))


def _poster(ink: np.ndarray, rng: Rng) -> np.ndarray:
    """Bold, pale letters on a gradient between two colours."""
    top, bottom = rng.uniform(0, 0.55, (2, 3))
    paper = np.linspace(top, bottom, SIDE)[:, None]
    return _paint(np.clip(1.8 * ink, 0, 1), rng.uniform(0.75, 1, 3), paper)


def _screen(ink: np.ndarray, rng: Rng) -> np.ndarray:
    """Washed out, with scan lines and static."""
    lines = 0.08 * np.sin(np.arange(SIDE) * rng.uniform(1, 2) + rng.uniform(0, 6))[:, None, None]
    picture = _paint(ink, np.array([0.75, 0.85, 0.95]), np.array([0.25, 0.3, 0.4]))
    return picture + lines + rng.normal(0, 0.06, (SIDE, SIDE, 3))


def _any_style(ink: np.ndarray, rng: Rng) -> np.ndarray:
    """Any weight of stroke, in a colour that is lighter or darker than the paper's, with some noise."""
    dark, light = rng.uniform(0, 0.45, 3), rng.uniform(0.55, 1, 3)
    pen, paper = (light, dark) if rng.random() < 0.8 else (dark, light)
    stroke = np.clip(rng.uniform(1, 2) * ink - rng.uniform(0, 0.4), 0, 1)
    return _paint(stroke, pen, paper) + rng.normal(0, rng.uniform(0, 0.12), (SIDE, SIDE, 3))


OF_NO_DOMAIN = slice(0, 337)
DOMAINS = {
    "chalk": (_chalk, slice(337, 674)),
    "neon": (_neon, slice(674, 1011)),
    "poster": (_poster, slice(1011, 1348)),
    "screen": (_screen, slice(1348, 1797)),
}


def _render(digit: np.ndarray, style: Style, rng: Rng) -> bytes:
    ink = Image.fromarray((digit / 16).astype(np.float32)).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    picture = style(np.clip(np.asarray(ink), 0, 1), rng)
    file = io.BytesIO()
    # PPM is uncompressed, so the data's fingerprint does not depend on the version of zlib.
    Image.fromarray(np.round(255 * np.clip(picture, 0, 1)).astype(np.uint8)).save(file, "PPM")
    return file.getvalue()


def _drawn(name: str, style: Style, digits: slice, times: int = 1) -> Images:
    from sklearn.datasets import load_digits

    data = load_digits()
    rows = np.tile(np.random.default_rng(0).permutation(len(data.target))[digits], times)
    rng = np.random.default_rng(digits.start)
    files = [_render(digit, style, rng) for digit in data.images[rows]]
    return Images.from_bytes(name, tuple("0123456789"), files, data.target[rows])


@functools.cache
def demo_domains() -> tuple[Images, ...]:
    return tuple(_drawn(name, style, digits) for name, (style, digits) in DOMAINS.items())


@functools.cache
def pretraining_digits() -> Images:
    return _drawn("any style", _any_style, OF_NO_DOMAIN, times=8)
