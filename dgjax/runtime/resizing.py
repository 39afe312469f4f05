"""The ways in which an image becomes square, as `data.resize` and a model's spec write them."""

import re
from typing import NamedTuple

from dgjax.errors import ConfigError, unknown

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in the order of Pillow's numbers
PATTERN = re.compile(
    rf"(squash|crop|pad(?!:0))(?::(0\.[1-9]\d*))?(?::({'|'.join(FILTERS)}))?(:floor)?(:whole)?"
)
EXAMPLES = ("squash", "crop", "pad", "squash:bicubic", "crop:0.875", "crop:0.875:bicubic:floor")


class Resizing(NamedTuple):
    """With neither `crop` nor `pad`, the image is squashed into a square."""

    crop: bool = False  # keep the proportions, and cut off the ends of the longer side
    share: float = 1.0  # of the shorter side that the central square keeps
    filter: str = ""  # one of `FILTERS`, or empty for bilinear
    floor: bool = False  # an odd margin rounds down, as in transformers, and not to even, as in torchvision
    whole: bool = False  # all of the image is decoded at full scale and resized, as PyTorch's loaders do
    pad: bool = False  # keep the proportions, and fill the rest of the square with black

    def __str__(self) -> str:
        words = ["crop" if self.crop else "pad" if self.pad else "squash"]
        if self.share != 1:
            words.append(f"{self.share:g}")
        if self.filter not in ("", "bilinear"):
            words.append(self.filter)
        words += [name for name in ("floor", "whole") if getattr(self, name)]
        return ":".join(words)


def parse(text: str) -> Resizing:
    found = PATTERN.fullmatch(str(text))
    if not found:
        raise ConfigError(unknown("resize mode", text, EXAMPLES))
    shape, share, method, floor, whole = found.groups(default="")
    return Resizing(shape == "crop", float(share or 1), method, bool(floor), bool(whole), shape == "pad")


def whole(text: str) -> str:
    """The mode for a new model. It decodes at full scale, as the callers of its export will."""
    return text.removesuffix(":whole") + ":whole"
