"""What is damaged is made again, and what merely cannot be read is left alone."""

import errno
import json
import pathlib
import shutil
from unittest import mock

import numpy as np
import pytest

import dgjax
from dgjax.errors import StorageError
from dgjax.inference import features
from tests.experiments.records import command
from tests.scale.processes import CONFIG, assert_same_run, train


@pytest.fixture(scope="module")
def plain(folder, tmp_path_factory):
    return train("dispel", folder, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def stage(plain, tmp_path):
    """DISPEL's finished stage, in the work folder `tmp_path`."""
    shutil.copytree(pathlib.Path(plain["model"]).parents[2], tmp_path, dirs_exist_ok=True)
    return tmp_path / "stages" / plain["stage"]


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 9 // 10])


def zero(file):
    file.write_bytes(file.read_bytes()[:-16] + bytes(16))


def sweep(capsys, folder, workdir):
    flags = f"--config={CONFIG}:dispel", f"--config.data.root={folder}", f"--workdir={workdir}"
    return json.loads(command(capsys, "sweep", *flags, "--seeds=0", "--targets=d", "--json"))


def test_a_model_with_zeroed_weights_is_trained_again(plain, folder, stage, tmp_path):
    zero(stage / "model/weights.safetensors")
    again = train("dispel", folder, tmp_path)
    assert "missing or damaged, so it is trained again" in again["said"]
    assert "erm: training" not in again["said"]
    assert_same_run(plain, again)


@pytest.mark.parametrize("damage", [truncate, pathlib.Path.unlink])
@pytest.mark.parametrize("name", ["weights.safetensors", "spec.json", "card.json"])
def test_a_sweep_does_not_skip_a_model_in_pieces(name, damage, folder, stage, tmp_path, capsys):
    damage(stage / "model" / name)
    flags = f"--config={CONFIG}:dispel", f"--config.data.root={folder}", f"--workdir={tmp_path}"
    with mock.patch("dgjax.training.stages._train", side_effect=KeyboardInterrupt) as training:
        command(capsys, "sweep", *flags, "--seeds=0", "--targets=d", status=130)
    assert training.call_args.args[0].folder.name == stage.name


@pytest.mark.parametrize("pattern", ["results/dispel-*", "results/erm-*", "stages/*/done.json"])
def test_a_truncated_record_costs_no_training(pattern, plain, folder, stage, tmp_path, capsys):
    for file in tmp_path.glob(pattern):
        truncate(file)
    with mock.patch("dgjax.training.stages._train", side_effect=KeyboardInterrupt):
        report = sweep(capsys, folder, tmp_path)["report"]
        assert_same_run(plain, train("dispel", folder, tmp_path))
    assert [entry["mean"] for entry in report] == [plain["base_accuracy"], plain["accuracy"]]


def test_a_model_that_cannot_be_reached_is_not_trained_over(folder, stage, tmp_path):
    with mock.patch("dgjax.training.folder.integrity._sha256", side_effect=OSError(errno.EIO, "I/O error")):
        failed = train("dispel", folder, tmp_path)
    assert failed["status"] == 2 and "I/O error. Nothing was deleted" in failed["said"]
    assert "scored already" in train("dispel", folder, tmp_path)["said"]


@pytest.mark.parametrize("place", [0, 20, 200, -40])
def test_zeroed_features_are_computed_again(place, plain, data, tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path))
    model = dgjax.load(plain["model"])
    features.features(model, "encoder", 1, data.targets)
    (file,) = tmp_path.glob("features/*/*.npy")
    with file.open("r+b") as stream:
        stream.seek(place % file.stat().st_size)
        stream.write(bytes(32))
    rows = features.features(model, "encoder", 1, data.targets)
    found = [rows[digest] for digest in data.target.digests.tolist()]
    np.testing.assert_allclose(found, dgjax.inference.passes.embed(model, data.target).features, atol=1e-6)


def test_features_that_cannot_be_read_are_kept(plain, data, tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path))
    model = dgjax.load(plain["model"])
    features.features(model, "encoder", 1, data.targets)
    monkeypatch.setattr(np, "load", mock.Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
    with pytest.raises(StorageError, match="Too many open files"):
        features.features(model, "encoder", 1, data.targets)
    assert len(list(tmp_path.glob("features/*/*.npy"))) == 1
