"""The weights called "demo": a short run on digits that are in none of the demo's domains.

They stand in for ImageNet, so that the demo's DISPEL has a generator that knows something, with no download.
"""

from dgjax.algorithms.erm import ERM
from dgjax.data import Data, Sources, demo

DEMO_WEIGHTS = "demo"
STEPS = 300


class Pretraining(ERM):
    name = "pretraining"
    stands_alone = False


def demo_pretraining(backbone: str) -> tuple[Pretraining, Data]:
    digits = demo.pretraining_digits()
    few = digits.take(slice(48))  # the last weights are kept, so these choose nothing
    sources = Sources(digits.classes, (digits.name,), (digits,), (few,), image_size=demo.SIDE)
    algorithm = Pretraining(
        backbone=backbone,
        weights="none",
        steps=STEPS,
        batch_size=48,
        lr=1e-2,
        schedule="cosine",
        batch_norm="train",
        augmentation="none",
    )
    return algorithm, Data("demo", 0, sources, (), (), sources.names, {})
