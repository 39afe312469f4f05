"""The runs of each study. A row is the text after a config's colon, and the settings to change."""

from typing import Any, NamedTuple

Row = tuple[str, dict[str, Any]]


class Study(NamedTuple):
    config: str
    rows: dict[str, Row]  # the first is what the others are compared with


DISPEL: dict[str, Row] = {
    "ERM": ("algorithm=erm", {}),
    "DISPEL": ("algorithm=dispel", {}),
    "Refitted head": ("algorithm=refit", {}),
}
LRDG: dict[str, Row] = {
    "ERM": ("algorithm=erm", {}),
    # CORAL without its penalty is ERM with batch statistics by domain, as LRDG's classifier has them.
    "ERM, statistics by domain": ("algorithm=coral", {"gamma": 0}),
    "LRDG": ("algorithm=lrdg", {}),
    "LRDG, λ₂ = λ₃ = 0": ("algorithm=lrdg", {"lambda2": 0, "lambda3": 0}),
    # The authors' advice for sketch, which rests on that target.
    "LRDG, λ₂ = 10, λ₃ = 1e-4": ("algorithm=lrdg", {"lambda2": 10, "lambda3": 1e-4}),
}
THREEFOLD = {"steps": 900, "eval_every": 300}
LONGER = {name: (text, own | THREEFOLD) for name, (text, own) in LRDG.items()}
BASES: dict[str, Row] = {"ERM": ("algorithm=erm", {}), "ERM, 900 steps": ("algorithm=erm", THREEFOLD)}
ON_DINOV2: Row = ("algorithm=dispel", {"generator": "dinov2_small"})
STUDIES = {
    "dispel_cpu": Study("dispel_pacs.py:cpu", DISPEL | {"DISPEL, frozen DINOv2 generator": ON_DINOV2}),
    "lrdg_cpu": Study("lrdg_pacs.py:cpu", LRDG),
    "dispel_short": Study("dispel_pacs.py:short,backbone=resnet18", DISPEL),
    "erm_short": Study("dispel_pacs.py:short,backbone=resnet18", BASES),
    "lrdg_cpu_longer": Study("lrdg_pacs.py:cpu", LONGER),
    "lrdg_short": Study("lrdg_pacs.py:short", LRDG),
}
