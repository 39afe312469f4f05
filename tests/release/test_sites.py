"""A recipe, adapted and imported models and a sweep with adaptation open as the release left them."""

import json
import pathlib
import shutil

import pytest

import dgjax
from tests.release import record_sites

HERE = pathlib.Path(__file__).parent
RELEASED = json.loads((HERE / "record_sites.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    record_sites.write_inputs()


@pytest.mark.parametrize("name", RELEASED["predictions"])
def test_models_predict_and_mark_as_they_did_also_when_saved_again(name):
    model = dgjax.load(f"site_models/{name}")
    dgjax.save(model, "again")
    for each in (model, dgjax.load("again")):
        for folder, now in record_sites.predictions(each).items():
            then = RELEASED["predictions"][name][folder]
            assert now == then | {"probability": pytest.approx(then["probability"], abs=1e-4)}, folder


def test_an_adapted_model_still_says_that_it_used_the_target():
    card = dgjax.load("site_models/recipe_labels").card
    assert (card["adapted"]["method"], card["adapted"]["images"]) == ("labels", 15)
    assert "15 labelled images" in card["uses_target"]


def test_a_sweep_with_adaptation_is_reported_as_it_was():
    for now, then in zip(record_sites.report(), RELEASED["report"], strict=True):
        difference = then["difference"] and pytest.approx(then["difference"], abs=1e-3)
        assert now == then | {"mean": pytest.approx(then["mean"]), "difference": difference}


def test_a_sweep_with_adaptation_is_not_trained_again():
    (weights,) = pathlib.Path("sweep").glob("stages/*/model/weights.safetensors")
    written = weights.stat().st_mtime_ns
    record_sites.command(*record_sites.SWEEP)
    assert [each.stat().st_mtime_ns for each in pathlib.Path("sweep").rglob(weights.name)] == [written]
