import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import os, pathlib, sys
from dgjax.runtime import huge_pages
huge_pages._POLICY = pathlib.Path(sys.argv[1])
huge_pages.restart_with_huge_pages()
print(os.environ["GLIBC_TUNABLES"], sys.argv[2], "jax" in sys.modules)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize(
    "policy, before, after",
    [
        ("always [madvise] never", "glibc.malloc.perturb=0", "glibc.malloc.perturb=0:glibc.malloc.hugetlb=1"),
        ("always [madvise] never", "glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
        ("[always] madvise never", "glibc.malloc.perturb=0", "glibc.malloc.perturb=0"),
    ],
)
def test_a_restart_keeps_the_arguments_and_the_users_settings(tmp_path, policy, before, after):
    (tmp_path / "policy").write_text(policy)
    command = [sys.executable, "-c", PROGRAM, tmp_path / "policy", "two words"]
    printed = subprocess.check_output(command, env=os.environ | {"GLIBC_TUNABLES": before}, text=True)
    assert printed == f"{after} two words False\n"
