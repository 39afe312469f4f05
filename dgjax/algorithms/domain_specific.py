from dgjax.algorithms.lrdg import *  # noqa
