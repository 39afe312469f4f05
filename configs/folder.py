"""Your own images, in <domain>/<class>/ folders or any other layout that `dgjax data` recognises.

    dgjax --config=configs/folder.py:cpu --config.data.root=DIR --config.data.target=DOMAIN

After the colon: cpu, algorithm=NAME, base=NAME, backbone=NAME. With no target, it trains on every domain:
the recipe on every image, while other methods keep a fifth to validate.
With no algorithm, it runs the recommended recipe, which chooses among heads on SigLIP and DINOv2 and
fine-tuned networks. Without cpu, that needs an accelerator. algorithm=probe is the quick way:
DINOv2 alone, with nothing chosen.
"""

from ml_collections import ConfigDict

from dgjax import presets

ON_AN_ACCELERATOR = dict(
    tuning=dict(steps=1000, batch_size=64),
    tuning_size=224,
    low_rank="low_rank",
    augmentations=("stain_zoom", "stain", "domainbed"),
    folds=3,
    gflops=10_000.0,
)


def get_config(text: str = "") -> ConfigDict:
    choice = presets.choose(
        text,
        algorithm="recipe",
        backbone="resnet50",
        frozen_backbone="dinov2_base_concat",
        cpu_frozen_backbone="dinov2_small_concat",
    )
    config = presets.on_cpu(choice, {}) if choice.cpu else presets.assemble(choice, {}, {}, {})
    if not choice.cpu or choice.frozen:  # a frozen backbone sees each image once, so even a CPU can afford it
        config.data.image_size = presets.own_input(choice.backbone).get("image_size", 224)
    if choice.algorithm == "recipe" and "backbone=" not in text:
        config.algorithm.backbone = f"{choice.backbone},siglip_b16"
    if choice.algorithm == "recipe" and not choice.cpu:
        config.algorithm.update(ON_AN_ACCELERATOR)
    return config
