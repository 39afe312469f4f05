"""What the first release stored still opens, and what it offered is still there."""

import importlib
import json
import pathlib
import shutil

import numpy as np
import pytest

import dgjax
from dgjax.moved import MOVED
from tests.release import keys, record

HERE = pathlib.Path(__file__).parent
RELEASED = json.loads((HERE / "record.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    record.write_inputs()


@pytest.mark.parametrize("name", RELEASED["probabilities"])
def test_models_predict_as_they_did_and_are_saved_as_they_were(name):
    model = dgjax.load(f"models/{name}")
    np.testing.assert_allclose(record.probabilities(model), RELEASED["probabilities"][name], atol=1e-5)
    dgjax.save(model, "again")
    for file in ("spec.json", "card.json"):
        assert pathlib.Path("again", file).read_text() == pathlib.Path("models", name, file).read_text()


def test_a_finished_sweep_is_reported_and_not_trained_again():
    assert record.report() == RELEASED["report"]
    assert record.command("sweep", *record.TRAIN, "--seeds=0", "--targets=c")["plan"]["finished"] == 1


def test_an_interrupted_stage_resumes(monkeypatch):
    starts, batches = [], record.Feed.batches
    monkeypatch.setattr(record.Feed, "batches", lambda self, n: starts.append(n) or batches(self, n))
    model = dgjax.load(record.command(*record.TRAIN, "--config.seed=1")["model"])
    assert starts == [2]
    np.testing.assert_allclose(record.probabilities(model), RELEASED["resumed"], atol=1e-4)


def test_stages_keep_their_keys():
    assert keys.names(pathlib.Path("keys")).items() >= json.loads((HERE / "keys.json").read_text()).items()


def test_flags_and_json_keys_remain():
    for verb, now in record.json_keys().items():
        assert set(RELEASED["keys"][verb]) <= set(now), verb
        assert set(RELEASED["flags"][verb]) <= set(record.flags(verb)), verb


def test_names_arguments_and_defaults_remain():
    for where, then in RELEASED["names"].items():
        module, name = where.split()
        now = record.arguments(getattr(importlib.import_module(module), name))
        # A setting with no default ends in "=", and an argument that must be named in ":".
        kept = {each.rstrip(":") for each in then if not each.endswith("=")}
        assert kept <= {each.rstrip(":") for each in now}, where
        in_order = [each for each in then if "=" not in each and not each.endswith(":")]
        assert now[: len(in_order)] == in_order, f"{where} has its arguments in another order"


def test_an_old_path_is_the_module_that_took_its_place():
    for old, new in MOVED.items():
        assert importlib.import_module(old) is importlib.import_module(new)
