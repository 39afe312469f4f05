"""DISPEL on Office-Home, as in the paper. After the colon: cpu, backbone=resnet18, base=NAME."""

from dgjax import presets

# The mask generator's learning rate for each base and backbone, from the paper.
RATES = {
    ("erm", "resnet18"): 1e-3,
    ("erm", "resnet50"): 1e-3,
    ("group_dro", "resnet50"): 1e-3,
    ("coral", "resnet50"): 1e-3,
    ("dann", "resnet50"): 1e-3,
    ("mixup", "resnet50"): 1e-3,
}

get_config = presets.dispel_paper("office_home", target="Art", rates=RATES)
