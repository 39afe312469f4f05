"""What a report says of a search's candidates, and of a method's own metrics."""

import base64
import json
import re

import pytest

from dgjax.experiments.records import search_name
from tests.experiments.records import cells, command, right, write_result

DEFAULT = {"name": "erm", "weights": "default", "lr": 0.1}


def write_search(workdir, scores_by_seed):
    """Each seed's source validation: of the default, and then of each draw. Draw k is right on k images."""
    planned = []
    for seed, scores in enumerate(scores_by_seed):
        for trial, score in enumerate(scores):
            settings = {"lr": 0.1 / (seed + 2) ** trial}
            stage = write_result(
                workdir, seed=seed, correct=right(trial), settings=settings, validation_accuracy=score
            )
            search = search_name(DEFAULT)
            planned.append({"result": f"results/{stage}.json", "search": search, "trial": trial})
    (workdir / "sweeps").mkdir()
    record = {"format": "dgjax.sweep", "version": 2, "runs": planned}
    (workdir / "sweeps" / "search.json").write_text(json.dumps(record))


def drawn_texts(page):
    return [base64.b64decode(each).decode() for each in re.findall(r'svg\+xml;base64,([^"]*)', page)]


@pytest.mark.parametrize("options", [(), ("--ablation",)])
def test_every_draw_is_shown_with_its_settings_and_scores(tmp_path, capsys, options):
    write_search(tmp_path, [(0.6, 0.7, 0.2), (0.6, 0.1, 0.5)])
    text = command(capsys, "report", tmp_path, *options)
    lines = [re.split("  +", line) for line in text.splitlines() if line.startswith("seed ")]
    assert lines == [
        ["seed 0, default", "0.1", "60.0 / 0.0"],
        ["seed 0, draw 1", "0.05", "* 70.0 / 10.0"],
        ["seed 0, draw 2", "0.025", "20.0 / 20.0"],
        ["seed 1, default", "0.1", "* 60.0 / 0.0"],
        ["seed 1, draw 1", "0.0333", "10.0 / 10.0"],
        ["seed 1, draw 2", "0.0111", "50.0 / 20.0"],
    ]
    chosen = [each for each in cells(capsys, tmp_path, *options)["erm", "a"]["candidates"] if each["chosen"]]
    assert [(each["settings"], each["score"]) for each in chosen] == [({"lr": 0.05}, 0.7), ({"lr": 0.1}, 0.6)]


@pytest.mark.parametrize(
    ("scores", "warning"),
    [
        ([(0.6, 0.09, 0.16)], "default. On source validation, draws scored 9.0 to 16.0% against 60.0%."),
        ([(0.6, 0.1), (0.6, 0.2), (0.6, 0.7)], "default in 2 of its 3 searches."),
        ([(0.6, 0.1), (0.6, 0.58), (0.6, 0.7)], None),
        ([(0.6, 0.09, 0.57)], None),
    ],
)
def test_it_says_when_no_draw_comes_near_the_default(tmp_path, capsys, scores, warning):
    write_search(tmp_path, scores)
    text = command(capsys, "report", tmp_path)
    assert f"no draw of ERM comes near its {warning}" in text if warning else "no draw" not in text


def test_a_methods_own_metrics_are_plotted(tmp_path, capsys):
    for name, own in {"erm": {}, "coral": {"risk": 1, "penalty": 2}}.items():
        stage = tmp_path / "stages" / write_result(tmp_path, name)
        stage.mkdir(parents=True)
        (stage / "metrics.jsonl").write_text(json.dumps({"step": 1, "time": 5, "loss": 3} | own))
    drawn = drawn_texts(command(capsys, "report", tmp_path, "--format=html"))
    assert re.findall(r">((?:ERM|CORAL): \w+)<", "".join(drawn)) == ["CORAL: risk", "CORAL: penalty"]


def test_it_says_how_many_target_images_were_kept_out(tmp_path, capsys):
    write_result(tmp_path, target="a", scored={"kept_out": 1200})
    write_result(tmp_path, target="b")
    assert [entry["kept_out"] for entry in cells(capsys, tmp_path).values()] == [1200, 0]
    for kind in ("text", "markdown", "latex", "html"):
        assert "are not scored: 1,200 of a." in command(capsys, "report", tmp_path, f"--format={kind}")


def test_runs_that_trained_on_a_test_part_have_a_table_of_their_own(tmp_path, capsys):
    data = {"counts": dict.fromkeys("abc", 2), "fingerprint": "f", "differs_from_published": None}
    write_result(tmp_path, seed=0, data=data)
    write_result(tmp_path, seed=1, data=data | {"test_images": 3})
    assert [entry["seeds"] for entry in json.loads(command(capsys, "report", tmp_path, "--json"))] == [1, 1]
