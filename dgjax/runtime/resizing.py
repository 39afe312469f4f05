"""The ways in which an image becomes square, as `data.resize` and a model's spec write them."""

import re
from typing import NamedTuple

from dgjax.errors import ConfigError, unknown
from dgjax.runtime.settings import RESIZE_MODES

PATTERN = re.compile(r"(?:squash|(crop)(?::(0\.[1-9]\d*))?)(:bicubic)?")


class Resizing(NamedTuple):
    crop: bool = False  # keep a central square, or else squash the whole image
    share: float = 1.0  # of the shorter side that the square keeps
    bicubic: bool = False

    def __str__(self) -> str:
        share = f":{self.share:g}" if self.share != 1 else ""
        return ("crop" if self.crop else "squash") + share + (":bicubic" if self.bicubic else "")


def parse(text: str) -> Resizing:
    found = PATTERN.fullmatch(str(text))
    if not found:
        choices = [*RESIZE_MODES, "squash:bicubic", "crop:0.875", "crop:0.875:bicubic"]
        raise ConfigError(unknown("resize mode", text, choices))
    return Resizing(bool(found[1]), float(found[2] or 1), bool(found[3]))
