"""A config whose runs take a moment."""

from dgjax.config import presets
from tests.support import QUICK


def get_config(text=""):
    choice = presets.choose(text, algorithm="erm", backbone="tiny")
    methods = {
        "dispel": dict(generator="tiny", steps=4, batch_size=8),
        "global_mask": dict(steps=2, batch_size=8, shares=(0.0, 0.5)),
        "lrdg": dict(width=2, depth=1, specific=QUICK),
        "sma": dict(start=2),
    }
    return presets.assemble(choice, {"image_size": 12}, QUICK, methods)
