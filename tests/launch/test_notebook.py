"""Executes the Colab notebook on the demo data, with a stand-in for Colab's own module."""

import importlib.util
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from PIL import Image

from tests.support import ROOT

nbclient = pytest.importorskip("nbclient", reason="executing the notebook needs dgjax[dev]")
nbformat = pytest.importorskip("nbformat")

COLAB = """
import sys, unittest.mock
sys.modules["google.colab"] = stand_in = unittest.mock.Mock()
stand_in.files.upload.return_value = {"my digit.png": b""}
"""


@pytest.fixture
def notebook():
    return nbformat.read(ROOT / "launch/colab.ipynb", as_version=4)


def test_it_trains_draws_predicts_and_keeps_its_runs_on_drive(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_NOTEBOOK_STEPS", "2")
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # the kernel is this Python, whatever the user has
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    Image.new("RGB", (40, 30), "teal").save(tmp_path / "my digit.png")
    cancelled = "stand_in.files.upload.return_value = {}\n" + notebook.cells[-1].source
    notebook.cells = [nbformat.v4.new_code_cell(COLAB), *notebook.cells, nbformat.v4.new_code_cell(cancelled)]
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    for line in (r"source validation [\d.]+%, unseen screen", r"my digit.png: \d ", r"example.png: \d "):
        assert re.findall(rf"^(\w+) +{line}", printed, re.MULTILINE) == ["ERM", "DISPEL", "LRDG"]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    assert len(list(tmp_path.glob("drive/MyDrive/dgjax-runs/stages/*/done.json"))) == 6


def install(notebook, repository):
    """Runs the install cell as if on a GPU machine without dgjax, and returns pip's last argument."""
    (cell,) = (cell.source for cell in notebook.cells if '"pip"' in cell.source)
    with (
        mock.patch.object(importlib.util, "find_spec", return_value=None),
        mock.patch.object(shutil, "which", return_value="nvidia-smi"),
        mock.patch.object(subprocess, "run") as run,
        mock.patch.dict(sys.modules, {"google.colab": None}),
    ):
        exec(cell, {"REPOSITORY": repository})
    return run.call_args.args[0][-1]


def test_it_installs_from_the_address_that_it_is_given(notebook):
    assert install(notebook, "git+ssh://host/dgjax") == "dgjax[cuda] @ git+ssh://host/dgjax"
    assert install(notebook, "/My Drive/dgjax") == "dgjax[cuda] @ file:///My%20Drive/dgjax"
    with pytest.raises(SystemExit, match="Set REPOSITORY"):
        install(notebook, "")
