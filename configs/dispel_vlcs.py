"""DISPEL on VLCS, as in the paper. After the colon: cpu, backbone=resnet18, base=NAME."""

from dgjax import presets

# The mask generator's learning rate for each base and backbone, from the paper.
RATES = {
    ("erm", "resnet18"): 3e-4,
    ("erm", "resnet50"): 1e-3,
}

get_config = presets.dispel_paper("vlcs", target="VOC2007", rates=RATES)
