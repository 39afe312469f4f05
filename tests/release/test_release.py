"""What the first release stored still opens."""

import json
import pathlib
import shutil

import numpy as np
import pytest

import dgjax
from tests.release import keys, record

HERE = pathlib.Path(__file__).parent
RELEASED = json.loads((HERE / "record.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    record.write_inputs()


@pytest.mark.parametrize("name", RELEASED["probabilities"])
def test_models_predict_as_they_did_also_when_saved_again(name):
    model = dgjax.load(f"models/{name}")
    np.testing.assert_allclose(record.probabilities(model), RELEASED["probabilities"][name], atol=1e-5)
    dgjax.save(model, "again")
    again = dgjax.load("again")
    assert again.spec == model.spec and again.card["validation"] == model.card["validation"]
    assert record.probabilities(again) == record.probabilities(model)


def test_a_finished_sweep_is_reported_and_not_trained_again():
    assert record.report() == RELEASED["report"]
    assert record.command("sweep", *record.TRAIN, "--seeds=0", "--targets=c")["plan"]["finished"] == 1


@pytest.mark.full
def test_a_new_seed_joins_the_stored_one():
    record.command(*record.TRAIN, "--config.seed=2")
    assert {row["seeds"] for row in record.report()} == {2}


@pytest.mark.full
def test_an_interrupted_stage_resumes(monkeypatch):
    starts, batches = [], record.Feed.batches
    monkeypatch.setattr(record.Feed, "batches", lambda self, n: starts.append(n) or batches(self, n))
    model = dgjax.load(record.command(*record.TRAIN, "--config.seed=1")["model"])
    assert starts == [2]
    np.testing.assert_allclose(record.probabilities(model), RELEASED["resumed"], atol=1e-4)


def test_stages_keep_their_keys():
    assert keys.names(pathlib.Path("keys")).items() >= json.loads((HERE / "keys.json").read_text()).items()


@pytest.mark.full
def test_json_keys_remain():
    for verb, now in record.json_keys().items():
        assert set(RELEASED["keys"][verb]) <= set(now), verb
