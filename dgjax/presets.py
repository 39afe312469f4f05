"""What a config file is written with. `configs/demo.py` and docs/extending.md show how."""

from dgjax.config.presets import (
    AS_ERM,
    Choice,
    assemble,
    choose,
    dispel_paper,
    earlier_stages,
    frozen_dispel,
    lrdg_paper,
    on_cpu,
    own_input,
    short_run,
)

__all__ = [
    "AS_ERM",
    "Choice",
    "assemble",
    "choose",
    "dispel_paper",
    "earlier_stages",
    "frozen_dispel",
    "lrdg_paper",
    "on_cpu",
    "own_input",
    "short_run",
]
