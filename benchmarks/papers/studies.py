"""The runs of each study. Rows come in the order of their worth, so a study that is cut short still tells."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.papers import cues, generators, variants


class Row(NamedTuple):
    text: str  # after the config's colon
    settings: Mapping[str, Any] = {}
    change: Callable[[Any], Any] | None = None  # makes a control that no settings can
    has_variants: bool = False  # it is also scored under other rules of inference, and beside a probe


class Study(NamedTuple):
    config: str
    rows: dict[str, Row]  # the first is what the others are compared with


def given(rows: dict[str, Row], **settings: Any) -> dict[str, Row]:
    return {name: row._replace(settings={**settings, **row.settings}) for name, row in rows.items()}


ERM = {"ERM": Row("algorithm=erm")}
PRESET = {"DISPEL": Row("algorithm=dispel")}
FROZEN = generators.CANDIDATES["frozen, temperature 4"]
# The controls have a frozen generator, which is quick, and apply the whole mask.
WHOLE_MASK = FROZEN | dict(strengths=(1.0,))
FROZEN_DISPEL = Row("algorithm=dispel", WHOLE_MASK, has_variants=True)
PLAIN_LAYER = Row("algorithm=dispel", WHOLE_MASK | dict(centre=False))
NO_GENERATOR = {"Global mask": Row("algorithm=global_mask"), "Refitted head": Row("algorithm=refit")}
CONTROLS = {"DISPEL, frozen generator": FROZEN_DISPEL, "DISPEL, plain layer": PLAIN_LAYER} | NO_GENERATOR
# A quarter of the images, for generators that must run at every step.
BRIEF = dict(steps=200, batch_size=64, eval_every=100)
LAST_BLOCK = dict(freeze_generator=False, generator_blocks=1, generator_rate=0.1, batch_norm="frozen")
ABLATIONS = {
    "DISPEL, temperature 1": Row("algorithm=dispel", {"temperature": 1}),
    "DISPEL on the base's own features": Row("algorithm=dispel", change=variants.on_own_features),
    "DISPEL, DINOv2 generator": Row("algorithm=dispel", {"generator": "dinov2_small"}),
    "DISPEL, brief": Row("algorithm=dispel", BRIEF),
    "DISPEL, brief, last block trained": Row("algorithm=dispel", BRIEF | LAST_BLOCK),
    "DISPEL, brief, augmented input": Row("algorithm=dispel", BRIEF | {"augmentation": "domainbed"}),
}
BESIDE_FROZEN = PRESET | {"DISPEL, frozen generator": Row("algorithm=dispel", FROZEN)}
ON_CORAL = {
    "CORAL": Row("algorithm=coral"),
    "DISPEL": Row("algorithm=dispel,base=coral"),
    "DISPEL, frozen generator": FROZEN_DISPEL._replace(text="algorithm=dispel,base=coral"),
}
AS_PRINTED = dict(centre=False, temperature=1, strengths=(1.0,), lr=1e-4, generator_rate=1, eval_every=50)
AT_224 = PRESET | {"DISPEL, plain layer": Row("algorithm=dispel", AS_PRINTED)} | NO_GENERATOR

LRDG = {
    "LRDG": Row("algorithm=lrdg"),
    "LRDG, λ₂ = λ₃ = 0": Row("algorithm=lrdg", {"lambda2": 0, "lambda3": 0}),
}
OUR_FORM = {"LRDG, our `swap` form": Row("algorithm=lrdg", cues.SWAP)}
# The authors' advice for sketch, which rests on that target.
FOR_SKETCH = {"LRDG, λ₂ = 10, λ₃ = 1e-4": Row("algorithm=lrdg", {"lambda2": 10, "lambda3": 1e-4})}
# CORAL without its penalty is ERM with batch statistics by domain.
BY_DOMAIN = {"ERM, statistics by domain": Row("algorithm=coral", {"gamma": 0, "domain_statistics": True})}
# As in the authors' code, the U-Net draws the whole image, and each source has its own batch statistics.
PLAIN_FORM = dict(residual=False, identity_steps=100, domain_statistics=True, lambda2=0.01)
PLAIN_LRDG = ERM | given(LRDG | FOR_SKETCH, **PLAIN_FORM) | BY_DOMAIN
THREEFOLD = dict(steps=900, eval_every=300, warmup_steps=20)

STUDIES = {
    "dispel_cpu": Study("dispel_pacs.py:cpu", ERM | BESIDE_FROZEN),
    "dispel_frozen": Study("dispel_pacs.py:cpu", ERM | CONTROLS | given(ABLATIONS, **WHOLE_MASK)),
    "dispel_coral": Study("dispel_pacs.py:cpu", ON_CORAL),
    "dispel_rsscn7": Study("folder.py:cpu", ERM | PRESET | CONTROLS),
    "dispel_mitosis": Study("folder.py:cpu", ERM | PRESET | CONTROLS),
    "dispel_short": Study("dispel_pacs.py:short,backbone=resnet18", ERM | AT_224),
    "erm_short": Study(
        "dispel_pacs.py:short,backbone=resnet18", ERM | {"ERM, 900 steps": Row("algorithm=erm", THREEFOLD)}
    ),
    "lrdg_cpu": Study("lrdg_pacs.py:cpu", ERM | LRDG | OUR_FORM),
    "lrdg_short": Study("lrdg_pacs.py:short", ERM | LRDG),
    "lrdg_plain": Study("lrdg_pacs.py:cpu", PLAIN_LRDG),
    "lrdg_plain_longer": Study("lrdg_pacs.py:cpu", given(PLAIN_LRDG, **THREEFOLD)),
}
