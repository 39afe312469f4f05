"""DISPEL on DomainNet, as in the paper. After the colon: cpu, backbone=resnet18, base=NAME."""

from dgjax import presets

# The mask generator's learning rate for each base and backbone, from the paper.
RATES = {
    ("erm", "resnet18"): 1e-4,
    ("erm", "resnet50"): 1e-4,
}

get_config = presets.dispel_paper("domainnet", target="sketch", rates=RATES)
