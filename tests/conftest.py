"""Keeps the tests off the user's cache and away from every cloud service."""

import gc
import os
import signal
import subprocess
import sys
import tempfile

import pytest

os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_TELEMETRY="1", MPLBACKEND="Agg")
# Test workers fill the cores already, and idle BLAS and OpenMP threads spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Where Python may not keep its bytecode, each of the tests' many processes would compile every library again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # which shortens lowering
gc.set_threshold(100_000)  # as the command line does
# Tiny networks spend their time in the compiler, so it optimises less. Worker processes inherit this.
QUICK_COMPILER = "--xla_backend_optimization_level=0"
QUICKER_COMPILER = (
    f"{QUICK_COMPILER} --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


def _xla_accepts(flags):
    """XLA aborts on a flag that it does not know, and its flags change between releases."""
    command = [sys.executable, "-c", "import jax; jax.jit(jax.numpy.cos)(1.0)"]
    return subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}, capture_output=True).returncode == 0


if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = QUICKER_COMPILER if _xla_accepts(QUICKER_COMPILER) else QUICK_COMPILER


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests, which are marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    if not hasattr(config, "workerinput"):  # xdist's workers share their parent's folder
        cache = tempfile.TemporaryDirectory(prefix="dgjax-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ.update(DGJAX_CACHE=cache.name, JAX_COMPILATION_CACHE_DIR=f"{cache.name}/compiled")
        os.environ.update(XDG_DATA_HOME=f"{cache.name}/data")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A small data set on disk: see `support.write_folder`."""
    from tests.support import write_folder

    return write_folder(tmp_path_factory.mktemp("data") / "toy")


@pytest.fixture(scope="session")
def data(folder):
    from dgjax import load_data

    return load_data(folder, target="d", image_size=12)
