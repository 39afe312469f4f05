import shutil
from types import SimpleNamespace

import pytest

from dgjax.cli import process
from tests.support import python

LIBRARY_CALLS = """
import gc, logging, os, sys
import grain, jax, orbax.checkpoint, sklearn, tensorboardX
import dgjax
from dgjax.algorithms import ERM
from tests.support import QUICK

def state():
    absl = logging.getLogger("absl")
    cache = jax.config.jax_compilation_cache_dir
    return sys.unraisablehook, gc.get_threshold(), absl.level, list(absl.filters), cache, dict(os.environ)

jax.devices()
before = state()
data = dgjax.load_data(sys.argv[1], target="d", image_size=12)
model = dgjax.fit(ERM(**QUICK | dict(steps=2)), data, sys.argv[2], checkpoint_seconds=0)
dgjax.predict(model, sys.argv[1] + "/d")
assert state() == before
"""


@pytest.mark.full
def test_library_calls_leave_the_process_as_it_was(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    finished = python("-c", LIBRARY_CALLS, folder, tmp_path)
    assert finished.returncode == 0, finished.stderr


def test_a_full_disk_leaves_no_broken_compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path))
    (folder := tmp_path / "compiled").mkdir()
    (folder / "jit_a-cache").touch()
    (folder / "jit_b-cache").write_bytes(b"whole")
    assert process.compilations_folder() == str(folder)
    assert [file.name for file in folder.iterdir()] == ["jit_b-cache"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert process.compilations_folder() is None
