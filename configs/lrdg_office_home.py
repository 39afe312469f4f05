"""LRDG on Office-Home, as in the paper. After the colon: cpu, algorithm=NAME."""

from dgjax import presets

get_config = presets.lrdg_paper("office_home", target="Art", backbone="resnet18", protocol="deepdg")
