import json

import jax
import numpy as np
import optax
import pytest

from benchmarks.accelerator import agreement, comparison, tables
from benchmarks.accelerator.__main__ import main
from benchmarks.accelerator.papers import untrained_parents
from dgjax.algorithms import CORAL, LRDG, Batch, DomainSpecific
from dgjax.algorithms.core.interface import Task
from tests.support import QUICK, write_folder


@pytest.mark.full
def test_the_tiny_form_runs_every_part_and_resumes(tmp_path, capsys):
    data, out = write_folder(tmp_path / "images", domains="abc"), tmp_path / "out"
    arguments = [str(data), "--tiny", "--minutes=0.01", f"--out={out}"]
    assert main([*arguments, "--parts", "comparison"]) == 0
    assert "dispel plain − erm" in capsys.readouterr().out
    assert main(arguments) == 0
    printed, record = capsys.readouterr().out, json.loads((out / "record.json").read_text())
    assert record["agreement"]["coral"]["agrees"] and record["agreement"]["coral"]["bfloat16 update"] > 1e-4
    assert record["memory"]["demo.py"]["float32"] > 1e5 and set(record["steps"].values()) == {6}
    runs = record["comparison"]["dispel a"]["runs"]
    assert len({run["stage"] for run in runs.values()}) == 5

    assert main([*arguments, "--minutes=100"]) == 0
    assert capsys.readouterr().out == printed and "lrdg − lrdg without penalties" in printed
    (data / "a/bars/0.png").unlink()
    assert main(arguments) == 2
    assert "other data, weights or hardware" in capsys.readouterr().err
    assert json.loads((out / "record.json").read_text()) == record


def test_an_updates_error_is_relative_to_the_update_and_not_to_the_weights():
    before, found, expected = ({"w": np.array(w)} for w in ([100.0, 100], [103.0, 105], [103.0, 104]))
    assert agreement.update_error(before, found, expected) == pytest.approx(1 / 5)


def test_lengths_fill_the_time_and_stop_at_the_papers():
    speed = {row: {"dgjax": {"fed": [0.01]}} for row in comparison.BUDGET}
    steps = comparison.fitting(speed, 2000, 4)
    seconds = sum(4 * budget.runs * steps[row] * 0.01 for row, budget in comparison.BUDGET.items())
    assert seconds == pytest.approx(2000 * comparison.TRAINING, rel=0.01)
    assert comparison.fitting(speed, 1e9, 4)["lrdg_stage_2"] == 178_800
    assert comparison.fitting({}, 25 * 60, 4)["erm_resnet18"] == 12_000
    assert comparison.fitting({}, -60, 4)["dispel"] == comparison.BUDGET["dispel"].least


def test_the_control_updates_its_classifier_as_lrdg_does_behind_an_identity():
    task, rng = Task(("x", "y"), ("a", "b", "c"), (9, 9, 9), 12), np.random.default_rng(0)
    settings = QUICK | dict(weight_decay=0.5, schedule="constant", specific=DomainSpecific(**QUICK))
    lrdg = LRDG(**settings, width=2, depth=1, residual=True)
    batch = Batch({"image": rng.random((4, 3, 12, 12, 3), "f")}, rng.integers(2, size=(4, 3)))

    def update(algorithm):
        learner, parents, key = algorithm.learner(task), untrained_parents(algorithm, task), jax.random.key(0)
        before = learner.init(key, parents)
        moved = optax.tree.sub(jax.jit(learner.step)(key, before, parents, batch)[0].params, before.params)
        return moved["encoder"], moved["head"]

    control = CORAL(**comparison.matched_settings(lrdg, 3), gamma=0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), update(lrdg), update(control))


def test_the_speed_table():
    ours = {"fed": [0.1, 0.2, 0.9], "resident": [0.15], "peak_bytes": 2e9}
    theirs = {"fed": [0.5], "resident": [0.25], "peak_bytes": 3.5e9}
    _, row = tables.speeds({"dispel": {"images": 300, "dgjax": ours, "torch": theirs}})
    assert row[2:] == ["1,500 / 600", "2.50", "2,000 / 1,200", "1.67", "25% / 50%", "2.0 / 3.5"]


def test_a_case_over_its_limit_or_not_finite_is_named():
    cases = {"a": {"logits": 1e-6}, "b": {"logits": 2e-4}, "c": {"logits": None}, "d": {"error": "no kernel"}}
    _, logits, failed = tables.errors(cases)
    assert (logits[-1], failed[3]) == ("b, c", "d")
