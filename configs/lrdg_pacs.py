"""LRDG on PACS, as in the paper. After the colon: cpu, backbone=resnet50, backbone=alexnet."""

from dgjax import presets

get_config = presets.lrdg_paper("pacs", target="sketch", backbone="resnet18", protocol="lrdg")
