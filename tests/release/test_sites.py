"""A recipe, adapted and imported models and a sweep with adaptation open as the release left them."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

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
def test_models_predict_and_mark_as_they_did(name):
    for folder, now in record_sites.predictions(dgjax.load(f"site_models/{name}")).items():
        then = RELEASED["predictions"][name][folder]
        assert now == then | {"probability": pytest.approx(then["probability"], abs=1e-4)}, folder


@pytest.mark.full
@pytest.mark.parametrize("name", RELEASED["predictions"])
def test_a_model_saved_again_keeps_most_marks_and_nothing_private(name):
    folder = pathlib.Path("site_models", name)
    had_a_reference = (folder / "reference.safetensors").exists()
    stored = load_file(folder / "reference.safetensors")["features"] if had_a_reference else None
    hashes = dgjax.load(folder).card.get("adapted", {}).get("labelled", [])
    dgjax.save(dgjax.load(folder), folder)

    for images, now in record_sites.predictions(dgjax.load(folder)).items():
        then = dict(RELEASED["predictions"][name][images])
        if had_a_reference:  # d lies on the border, which statistics do not draw as single images did
            agreement = np.mean(np.equal(now.pop("unfamiliar"), then.pop("unfamiliar")))
            assert agreement >= (0.6 if images == "sites/d" else 1), images
        assert now == then | {"probability": pytest.approx(then["probability"], abs=1e-4)}, images
    content = b"".join(file.read_bytes() for file in folder.iterdir())
    for private in ("/data/example", "record_sites", '"classifier"', *hashes):
        assert private.encode() not in content
    assert not had_a_reference or not any(row.tobytes() in content for row in stored)


def test_an_adapted_model_still_says_that_it_used_the_target():
    card = dgjax.load("site_models/recipe_labels").card
    assert (card["adapted"]["method"], card["adapted"]["images"]) == ("labels", 15)
    assert "15 labelled images" in card["uses_target"]


def test_a_sweep_with_adaptation_is_reported_as_it_was():
    for now, then in zip(record_sites.report(), RELEASED["report"], strict=True):
        difference = then["difference"] and pytest.approx(then["difference"], abs=1e-3)
        assert now == then | {"mean": pytest.approx(then["mean"]), "difference": difference}


@pytest.mark.full
def test_a_sweep_with_adaptation_is_not_trained_again():
    (weights,) = pathlib.Path("sweep").glob("stages/*/model/weights.safetensors")
    written = weights.stat().st_mtime_ns
    record_sites.command(*record_sites.SWEEP)
    assert [each.stat().st_mtime_ns for each in pathlib.Path("sweep").rglob(weights.name)] == [written]
