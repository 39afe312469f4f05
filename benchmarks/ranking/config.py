"""The `cpu` preset, cut to what lets every method run on all of PACS in about 5 hours on 2 cores."""

from ml_collections import ConfigDict

from dgjax import presets

STEPS = 180
IMAGE_SIZE = 64


def get_config(text: str = "") -> ConfigDict:
    config = presets.on_cpu(presets.choose(text, algorithm="erm", backbone="resnet18"), {}, STEPS)
    config.data.image_size = IMAGE_SIZE
    if config.algorithm.name == "dispel":
        config.algorithm.update(presets.frozen_dispel())
    return config
