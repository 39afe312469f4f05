"""Your own images, in <domain>/<class>/ folders or any other layout that `dgjax data` recognises.

    dgjax --config=configs/folder.py:cpu --config.data.root=DIR --config.data.target=DOMAIN

After the colon: cpu, algorithm=NAME, base=NAME, backbone=NAME. With no target, it trains on everything.
"""

from ml_collections import ConfigDict

from dgjax import presets


def get_config(text: str = "") -> ConfigDict:
    choice = presets.choose(text, algorithm="sma", backbone="resnet50")
    if choice.cpu:
        return presets.on_cpu(choice, {})
    return presets.assemble(choice, {"image_size": 224}, {}, {})
