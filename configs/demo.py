"""A demonstration with no download: digits in four styles, a small network, ERM and then DISPEL.

After the colon: algorithm=NAME, base=NAME.
"""

from ml_collections import ConfigDict

from dgjax import presets

STEPS = 300


def get_config(text: str = "") -> ConfigDict:
    choice = presets.choose(text, algorithm="dispel", backbone="small", cpu_backbone="small")
    start = dict(batch_size=16, batch_norm="train", augmentation="crop")
    shared = start | dict(
        steps=STEPS, eval_every=100, optimizer="adam", lr=3e-3, weight_decay=0.0, schedule="cosine"
    )
    methods = presets.short_run(STEPS) | {
        "dispel": presets.frozen_dispel(STEPS) | dict(generator="small", generator_weights="demo", lr=1e-2),
        "probe": dict(lr=0.1, weight_decay=0.0),  # its frozen backbone is random, so the signal is faint
        "da_erm": dict(hidden=128, embedder=start | dict(steps=30, prototype_steps=20, lr=1e-3)),
        **presets.earlier_stages(shared),
    }
    methods["lrdg"] |= presets.AS_ERM | dict(width=8, depth=2, residual=True)
    methods["lrdg"] |= dict(specific=shared | dict(steps=200))
    # Adversaries and noise that suit pretrained features would overpower an encoder that starts at random.
    methods["entropy_reg"] |= dict(hidden=(64,), adversary_weight=0.01)
    methods["d_sam"] = dict(dropout=0.0, chain_dropout=0.0)
    data = {"name": "demo", "target": "screen", "image_size": 24}
    config = presets.assemble(choice, data, shared | {"weights": "none"}, methods)
    config.notice = "This is a demonstration on a toy task. Its figures say nothing about the methods."
    return config
