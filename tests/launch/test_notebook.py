"""Executes the Colab notebook on the demo data, with a stand-in for Colab's own module."""

import re
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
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
BRIEF_PRETRAINING = "from dgjax.training import demo_weights; demo_weights.STEPS = 2"


@pytest.fixture
def notebook():
    return nbformat.read(ROOT / "launch/colab.ipynb", as_version=4)


@pytest.mark.full
def test_it_trains_draws_predicts_and_keeps_its_runs_on_drive(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_NOTEBOOK_STEPS", "2")
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # the kernel is this Python, whatever the user has
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    Image.new("RGB", (40, 30), "teal").save(tmp_path / "my digit.png")
    cancelled = "stand_in.files.upload.return_value = {}\n" + notebook.cells[-1].source
    before, after = map(nbformat.v4.new_code_cell, (COLAB + BRIEF_PRETRAINING, cancelled))
    notebook.cells = [before, *notebook.cells, after]
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    for line in (r"source validation [\d.]+%, unseen screen", r"my digit.png: \d ", r"example.png: \d "):
        assert re.findall(rf"^(\w+) +{line}", printed, re.MULTILINE) == ["ERM", "DISPEL", "LRDG"]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    assert len(list(tmp_path.glob("drive/MyDrive/dgjax-runs/stages/*/done.json"))) == 6


class Session:
    """Runs the install cell on a pretended machine, whose pip installs dgjax and `upgrades`."""

    def __init__(self, notebook, monkeypatch):
        (self.cell,) = (cell.source for cell in notebook.cells if '"pip"' in cell.source)
        self.packages, self.upgrades, self.pip_error = {"numpy": "2.1.3", "never-imported": "1"}, {}, ""
        self.variables, self.installs, self.gpu = {}, [], False
        owners = {"numpy": ["numpy"], "never_imported": ["never-imported"]}
        monkeypatch.setattr(metadata, "packages_distributions", lambda: owners)
        monkeypatch.setattr(metadata, "version", self.version)
        monkeypatch.setattr(shutil, "which", lambda name: self.gpu)
        monkeypatch.setattr(subprocess, "run", self.pip)
        monkeypatch.setitem(sys.modules, "google.colab", None)
        monkeypatch.setitem(sys.modules, "numpy", np)

    def version(self, name):
        if name not in self.packages:
            raise metadata.PackageNotFoundError(name)
        return self.packages[name]

    def pip(self, command, **_):
        self.installs.append(command[-2:])
        if not self.pip_error:
            self.packages |= {"dgjax": "1", **self.upgrades}
        return subprocess.CompletedProcess(command, int(bool(self.pip_error)), "", self.pip_error)

    def run(self, repository="git+ssh://host/dgjax"):
        self.variables["REPOSITORY"] = repository
        exec(self.cell, self.variables)
        return self.installs


@pytest.fixture
def session(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Session(notebook, monkeypatch)


@pytest.mark.parametrize(
    ("gpu", "package", "jax"),
    [
        (False, "jax", "jax"),
        (False, "libtpu", "jax[tpu]"),
        (True, "jax-cuda13-plugin", "jax[cuda13]"),
        (True, "jax-cuda12-plugin", "jax[cuda12]"),
    ],
)
def test_it_installs_for_the_accelerator_that_the_runtime_has(session, gpu, package, jax):
    session.gpu, session.packages[package] = gpu, "1"
    assert session.run() == [[jax, "dgjax @ git+ssh://host/dgjax"]]


@pytest.mark.parametrize(("folder", "repository"), [("dgjax", ""), ("My Drive", "My Drive")])
def test_a_clone_is_installed_and_not_just_imported(session, tmp_path, monkeypatch, folder, repository):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "pyproject.toml").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert session.run(repository) == [["jax", f"dgjax @ {(tmp_path / folder).as_uri()}"]]


def test_a_replaced_package_stops_every_run_until_a_restart(session):
    session.upgrades = {"numpy": "2.4.6", "never-imported": "2"}
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"the old numpy\. Choose Runtime > Restart session"):
            session.run()
    session.variables.clear()
    assert len(session.run()) == 1


def test_a_failed_install_says_why(session):
    for repository in ("", "no such folder"):
        with pytest.raises(SystemExit, match="Set REPOSITORY"):
            session.run(repository)
    session.pip_error = "Repository not found"
    with pytest.raises(SystemExit, match="Repository not found"):
        session.run()
