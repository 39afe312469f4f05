"""Models, sweeps and an unfinished stage on data with patients open as the release left them."""

import json
import pathlib
import shutil

import pytest

import dgjax
from tests.release import record_groups, record_sites

HERE = pathlib.Path(__file__).parent
RELEASED = json.loads((HERE / "record_groups.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    for folder in ("group_models", "paired", "searched"):
        shutil.copytree(HERE / "stored" / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    record_groups.write_inputs()


def assert_holds(now, then, where=""):
    """Everything in `then` is in `now`, up to rounding."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, value in enumerate(then):
            assert_holds(now[index], value, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then), where


@pytest.mark.parametrize("name", RELEASED["predictions"])
def test_models_predict_and_mark_as_they_did_when_opened_and_saved_again(name):
    model = dgjax.load(f"group_models/{name}")
    dgjax.save(model, "again")
    assert_holds(record_sites.predictions(dgjax.load("again")), RELEASED["predictions"][name])


def test_an_adapted_model_keeps_what_was_measured_at_its_site():
    stored = json.loads(pathlib.Path("group_models/recipe_labels/card.json").read_text())["card"]
    card = dgjax.load("group_models/recipe_labels").card
    assert_holds(card, {name: stored[name] for name in ("expected", "adapted", "uses_target")})


@pytest.mark.parametrize("arguments", RELEASED["reports"])
def test_sweeps_are_reported_as_they_were(arguments):
    assert_holds(record_groups.report(arguments), RELEASED["reports"][arguments])


def test_a_finished_sweep_is_not_trained_or_scored_again():
    plan = record_groups.command(*record_groups.PAIRED, "--targets=d", "--seeds=0", "--dry-run")["plan"]
    assert (plan["finished"], plan["runs"]) == (2, 4)  # DISPEL has had a revision since


@pytest.mark.full
def test_an_interrupted_stage_resumes_and_joins_the_stored_seeds(monkeypatch):
    starts = []
    batches = record_groups.Feed.batches
    monkeypatch.setattr(record_groups.Feed, "batches", lambda self, n: starts.append(n) or batches(self, n))
    model = dgjax.load(record_groups.command(*record_groups.TRAIN, "--config.seed=2")["model"])
    assert starts == [3]
    probabilities = record_sites.predictions(model)["sites/d"]["probability"]
    assert probabilities == pytest.approx(RELEASED["resumed"], abs=1e-3)
    seeds = {(each["algorithm"], each["target"]): each["seeds"] for each in record_groups.report("paired")}
    assert seeds["erm", "d"] == 3
