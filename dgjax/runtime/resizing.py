"""The ways in which an image becomes square, as `data.resize` and a model's spec write them."""

import re
from typing import NamedTuple

from dgjax.errors import ConfigError, unknown
from dgjax.runtime.settings import RESIZE_MODES

PATTERN = re.compile(r"(?:squash|(crop)(?::(0\.[1-9]\d*))?)(:bicubic)?(:floor)?(:whole)?")


class Resizing(NamedTuple):
    crop: bool = False  # keep a central square, or else squash the whole image
    share: float = 1.0  # of the shorter side that the square keeps
    bicubic: bool = False
    floor: bool = False  # an odd margin rounds down, as in transformers, and not to even, as in torchvision
    whole: bool = False  # all of the image is decoded at full scale and resized, as PyTorch's loaders do

    def __str__(self) -> str:
        share = f":{self.share:g}" if self.share != 1 else ""
        words = "".join(f":{name}" for name in ("bicubic", "floor", "whole") if getattr(self, name))
        return ("crop" if self.crop else "squash") + share + words


def parse(text: str) -> Resizing:
    found = PATTERN.fullmatch(str(text))
    if not found:
        choices = [*RESIZE_MODES, "squash:bicubic", "crop:0.875", "crop:0.875:bicubic:whole"]
        raise ConfigError(unknown("resize mode", text, choices))
    return Resizing(bool(found[1]), float(found[2] or 1), *map(bool, found.groups()[2:]))
