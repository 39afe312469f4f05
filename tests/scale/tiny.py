"""A config for runs of a second or so. After the colon: erm, coral, dispel or lrdg.

Batch norm trains, so that statistics cross devices. SGD keeps rounding small, where Adam would magnify it.
"""

import tests.support  # noqa: F401 (registers the backbone)

STEPS = 12
SHARED = dict(steps=STEPS, batch_size=8, optimizer="sgd", lr=0.05, eval_every=4, batch_norm="train")
TUNED = SHARED | dict(backbone="tiny", augmentation="none")
ERM = TUNED | dict(name="erm", augmentation="crop", dropout=0.1)
ALGORITHMS = {
    "erm": ERM,
    "coral": TUNED | dict(name="coral", gamma=10.0),
    "dispel": SHARED | dict(name="dispel", base=ERM, generator="tiny", tau=1.0),
    "lrdg": TUNED | dict(name="lrdg", specific=TUNED, width=2, depth=1, lambda2=1.0),
}


def get_config(name):
    return {"data": {"target": "d", "sources": "a,b", "image_size": 12}, "algorithm": ALGORITHMS[name]}
