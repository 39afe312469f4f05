"""LRDG on VLCS, as in the paper. After the colon: cpu, algorithm=NAME."""

from dgjax import presets

get_config = presets.lrdg_paper("vlcs", target="VOC2007", backbone="alexnet", protocol="deepdg")
