"""Decoded samples of any depth, brought to 8-bit RGB a tile at a time so that no whole copy is made."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from dgjax.data.pixels import budget
from dgjax.runtime import ranges

Box = tuple[int, int, int, int]
_TILE = 1024
_SHRUNK = 2**22  # the pixels that a very large image is shrunk to


class Depth(NamedTuple):
    """What an image of more than 8 bits held, in its own units."""

    values: ranges.Range
    usual: ranges.Range


@dataclasses.dataclass(frozen=True)
class Raster:
    size: tuple[int, int]
    crop: Callable[[Box], np.ndarray]  # [height, width, samples]
    mode: str  # Pillow's name for the samples: L, LA, La, RGB, RGBA or RGBa
    bits: int
    white_is_zero: bool = False
    transparent: float | None = None

    @classmethod
    def of(cls, samples: np.ndarray, mode: str, bits: int, white_is_zero: bool = False) -> "Raster":
        def crop(box: Box) -> np.ndarray:
            return samples[box[1] : box[3], box[0] : box[2], : len(mode)]

        return cls((samples.shape[1], samples.shape[0]), crop, mode, bits, white_is_zero)

    @property
    def colours(self) -> int:
        return 3 if self.mode.startswith("RGB") else 1


def from_pillow(image: Image.Image, at_least: int | None, pixel_range: str | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # which Pillow would clip to white
        bits = 16 if image.mode.startswith("I;16") else 32
        clear = image.info.get("transparency")
        grey = Raster(
            image.size, lambda box: np.asarray(_crop(image, box))[..., None], "L", bits, False, clear
        )
        return from_raster(grey, at_least, pixel_range)
    if image.width * image.height <= budget.WHOLE or (image.mode == "RGB" and not at_least):
        return _on_white(image)
    return _assemble(image.size, lambda box: _on_white(_crop(image, box)), at_least)


def from_raster(raster: Raster, at_least: int | None, pixel_range: str | None) -> Image.Image:
    """The picture. If it had more than 8 bits, its `info["depth"]` is a `Depth`."""
    dtype = raster.crop((0, 0, 1, 1)).dtype
    colours = raster.colours
    deep = raster.bits > 8 or dtype.kind != "u"
    values = ranges.extent(raster.crop(box)[..., :colours] for box in _boxes(raster.size, _TILE) if deep)
    usual = ranges.usual(dtype, raster.bits, values)
    black, white = ranges.chosen(pixel_range if deep else None, values, usual)
    opaque = 1.0 if dtype.kind == "f" else 2.0**raster.bits - 1
    # Pillow keeps the high byte of 16-bit colour, and a PNG and a TIFF of one picture must agree.
    high_byte = len(raster.mode) > 1 and dtype.kind == "u" and raster.bits == 16 and (black, white) == usual

    def tile(box: Box) -> Image.Image:
        samples = raster.crop(box)
        if high_byte or (raster.bits == 8 and not deep):
            levels = (samples >> (raster.bits - 8)).astype(np.uint8)
        else:
            levels = ranges.to_8_bits(samples, black, white)
            levels[..., colours:] = ranges.to_8_bits(samples[..., colours:], 0, opaque)
        if raster.white_is_zero:
            levels[..., :colours] = 255 - levels[..., :colours]
        if raster.transparent is not None:
            levels[samples == raster.transparent] = 255
        return _on_white(Image.frombytes(raster.mode, levels.shape[1::-1], levels.tobytes()))

    picture = _assemble(raster.size, tile, at_least)
    if deep:
        picture.info["depth"] = Depth(values, usual)
    return picture


def _crop(image: Image.Image, box: Box) -> Image.Image:
    return image if box == (0, 0, *image.size) else image.crop(box)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


def _assemble(size: tuple[int, int], tile: Callable[[Box], Image.Image], at_least: int | None) -> Image.Image:
    pixels = math.prod(size)
    factor = 1
    if at_least and pixels > budget.WHOLE:
        factor = max(1, math.isqrt(pixels // max(_SHRUNK, 4 * at_least**2)))
    picture = Image.new("RGB", (math.ceil(size[0] / factor), math.ceil(size[1] / factor)))
    for box in _boxes(size, _TILE // factor * factor):
        picture.paste(tile(box).reduce(factor), (box[0] // factor, box[1] // factor))
    return picture


def _boxes(size: tuple[int, int], side: int) -> list[Box]:
    corners = itertools.product(range(0, size[1], side), range(0, size[0], side))
    return [(left, top, min(left + side, size[0]), min(top + side, size[1])) for top, left in corners]
