"""Huge pages for XLA's scratch memory on Linux. This module does not import JAX, so it can run first.

On a CPU, XLA allocates the temporaries anew for each step, and glibc maps each large block afresh. The kernel
then handles a fault for every 4 kB, which costs a fifth of a ResNet step. Pages of 2 MB remove nearly all.
"""

import os
import pathlib
import platform
import sys

_TUNABLE = "glibc.malloc.hugetlb"
_POLICY = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")


def restart_with_huge_pages() -> None:
    """Starts this program again in the same process, if that gains huge pages. For entry points only.

    glibc reads the setting at start-up alone. A user who has set it, to any value, keeps that value.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if _TUNABLE in tunables or not _only_on_request() or platform.libc_ver()[0] != "glibc":
        return
    # A debugger or profiler would lose its hold on the program.
    if sys.gettrace() or sys.getprofile() or not sys.executable:
        return
    setting = ":".join(filter(None, [tunables, f"{_TUNABLE}=1"]))
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": setting})


def _only_on_request() -> bool:
    try:
        return "[madvise]" in _POLICY.read_text()
    except OSError:
        return False
