"""A search with halving, against the same search in full."""

import json
import shutil

import pytest

import dgjax
from dgjax.algorithms import ERM, SWAD
from dgjax.experiments import halving
from dgjax.runtime import storage
from dgjax.training.keys.graph import stage_of
from dgjax.training.loop import Loop, Options, Paused
from dgjax.training.stages import finish
from tests.experiments.records import command
from tests.experiments.test_sweep import arguments, plan
from tests.support import QUICK, assert_identical, write_folder

SEARCH = ("--search=6", "--targets=d", "--seeds=0", "--json")


@pytest.fixture
def steps(monkeypatch):
    """The stage of each step that is taken."""
    taken = []
    advance = Loop.advance
    monkeypatch.setattr(
        Loop, "advance", lambda loop, rows: taken.append(loop.folder.name) or advance(loop, rows)
    )
    return taken


def weights(workdir):
    return {path.parts[-3]: path.read_bytes() for path in workdir.glob("stages/*/model/weights.safetensors")}


def test_the_survivor_is_the_full_searchs_and_takes_no_step_twice(folder, tmp_path, capsys, steps):
    halved = arguments(folder, tmp_path / "halved", *SEARCH, "--halving")
    (entry,) = json.loads(command(capsys, *halved))["report"]
    assert sorted(map(steps.count, set(steps))) == [3, 3, 3, 3, 7, 20]
    assert sorted(each["status"] for each in entry["candidates"]) == ["finished", *["stopped"] * 5]
    assert (entry["stopped"], entry["missing"]) == (5, 0)
    assert not list(tmp_path.glob("halved/stages/*/checkpoints"))
    text = command(capsys, "report", tmp_path / "halved")
    assert (text.count("stopped at step 3"), text.count("stopped at step 7")) == (4, 1)

    steps.clear()
    again = json.loads(command(capsys, *halved))
    assert (steps, again["report"], again["plan"]["stopped"]) == ([], [entry], 5)

    (full,) = json.loads(command(capsys, *arguments(folder, tmp_path / "full", *SEARCH)))["report"]
    assert len(weights(tmp_path / "halved")) == 1
    assert weights(tmp_path / "halved").items() <= weights(tmp_path / "full").items()
    assert entry["mean"] == full["mean"]


@pytest.mark.full
def test_an_interrupted_search_on_another_target_decides_the_same(folder, tmp_path, capsys, monkeypatch):
    def scores(workdir):
        return {path.name: path.read_text() for path in workdir.glob("halving/*")}

    command(capsys, *arguments(folder, tmp_path / "whole", *SEARCH, "--halving"))
    other = write_folder(shutil.copytree(folder, tmp_path / "toy"), domains="d", seed=1)
    sweep = arguments(other, tmp_path / "resumed", *SEARCH, "--halving")

    def advance(loop, rows, real=Loop.advance):
        if loop.progress.step == 5:
            raise KeyboardInterrupt
        return real(loop, rows)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "advance", advance)
        command(capsys, *sweep, status=130)
    command(capsys, *sweep)
    assert scores(tmp_path / "resumed") == scores(tmp_path / "whole") != {}
    assert weights(tmp_path / "resumed") == weights(tmp_path / "whole")


@pytest.mark.full
def test_pauses_do_not_disturb_a_method_that_steers_by_validation(data, tmp_path, monkeypatch):
    monkeypatch.setattr("dgjax.training.folder.curves.EVERY", 0)  # as when steps are slow
    swad = SWAD(base=ERM(**QUICK), segment_steps=4)
    stage = stage_of(swad, data, tmp_path / "paused")
    for step in (3, 8):
        with pytest.raises(Paused):
            finish(stage, data, Options(pause=(stage.folder, step)))
    assert_identical(finish(stage, data, Options()), dgjax.fit(swad, data, tmp_path / "whole"))


def halve(jobs, workdir, score):
    """With `score(job)` in the place of training. Returns the draws left, and those of each round."""
    rounds = []

    def execute(some):
        rounds.append([(job.method, job.candidate.trial, job.until) for job in some])
        for job in (job for job in some if score(job)):
            storage.write_record(workdir / job.result, "halving", 1, score(job))

    stopped = halving.halve(jobs, storage.resolve(workdir), execute)
    return [(job.method, job.candidate.trial) for job in jobs if job.stage.key not in stopped], rounds


def test_the_best_third_goes_on_and_ties_go_to_the_lower_loss(folder, tmp_path):
    def score(job):
        return {"accuracy": min(job.candidate.trial, 5), "loss": abs(job.candidate.trial - 7)}

    jobs = plan(folder, "erm", trials=9, workdir=tmp_path)
    left, rounds = halve(jobs, tmp_path, score)
    assert left == [("erm", 7)]
    assert rounds[1] == [("erm", 6, 7), ("erm", 7, 7), ("erm", 8, 7)]
    assert [*halving.expected_shares(jobs).values()] == pytest.approx([(6 / 9 + 2 / 3 + 1) / 9] * 9)


def test_a_draw_stops_with_its_base_and_one_without_a_score_stays(folder, tmp_path):
    def score(job):
        return job.candidate.trial and {"accuracy": job.candidate.trial, "loss": 0}

    left, rounds = halve(plan(folder, "dispel,erm", trials=3, workdir=tmp_path), tmp_path, score)
    assert left == [("dispel", 0), ("dispel", 2), ("erm", 0), ("erm", 2)]
    assert rounds[-1] == [("dispel", 0, 2), ("dispel", 2, 2)]
