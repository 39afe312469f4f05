import re
import sys

import pytest

from tests.support import python

WITH_AN_UNUSED_GPU = """
from jax._src import hardware_utils
hardware_utils.has_visible_nvidia_gpu = lambda: True
import jax
from dgjax.cli import process
process.set_up()
jax.devices()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="JAX looks for a GPU only on Linux")
def test_the_command_line_lets_jax_say_that_a_gpu_goes_unused():
    finished = python("-c", WITH_AN_UNUSED_GPU, JAX_PLATFORMS="", CUDA_VISIBLE_DEVICES="")
    assert re.search("An NVIDIA GPU may be present|CUDA backend failed to initialize", finished.stderr)
