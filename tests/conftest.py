"""Keeps the tests off the user's cache and away from every cloud service."""

import os
import tempfile

import pytest

os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_TELEMETRY="1", MPLBACKEND="Agg")
# Tiny networks spend their time in the compiler, so it optimises less. Worker processes inherit this.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers share their parent's folder
        cache = tempfile.TemporaryDirectory(prefix="dgjax-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["DGJAX_CACHE"] = cache.name


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A small data set on disk: see `support.write_folder`."""
    from tests.support import write_folder

    return write_folder(tmp_path_factory.mktemp("data") / "toy")


@pytest.fixture(scope="session")
def data(folder):
    from dgjax import load_data

    return load_data(folder, target="d", image_size=12)
