import pathlib

import pytest

from benchmarks.papers import lrdg, tables
from benchmarks.papers.__main__ import measure
from benchmarks.papers.studies import Study
from dgjax.errors import TrainingError
from dgjax.runtime import storage

BRIEF = {"steps": 2, "eval_every": 2, "batch_size": 4}
ERM = ("algorithm=erm", BRIEF)
LRDG = ("algorithm=lrdg", BRIEF | {"depth": 1, "specific.steps": 1, "specific.batch_size": 4})


def test_a_study_goes_on_from_its_records_on_another_machine(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(pathlib.Path(__file__).parents[2])
    given = {"data.name": str(folder), "data.target": "d", "data.image_size": 12}
    path = tmp_path / "records" / "d-0.json"

    measure(Study("demo.py:", {"ERM": ERM}), given, str(tmp_path / "first"), path)
    before = tables.read(path.parent)["d"][0]
    measure(Study("demo.py:", {"ERM": ERM, "LRDG": LRDG}), given, str(tmp_path / "second"), path)
    after = tables.read(path.parent)["d"][0]

    assert after["ERM"] == before["ERM"]
    assert len(after["LRDG"]["right"]) == len(before["ERM"]["right"])
    assert "source_distance" in after["LRDG"]


def test_a_method_is_recorded_only_beside_the_erm_that_it_builds_on(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(pathlib.Path(__file__).parents[2])
    given = {"data.name": str(folder), "data.target": "d", "data.image_size": 12}
    ours, theirs = tmp_path / "ours" / "d-0.json", tmp_path / "theirs" / "d-0.json"
    refit = ("algorithm=refit", BRIEF | {f"base.{name}": value for name, value in BRIEF.items()})
    study = Study("demo.py:", {"ERM": ERM, "Refit": refit})

    measure(study, given, str(tmp_path), ours)
    rows = tables.read(ours.parent)["d"][0]
    assert list(rows) == ["ERM", "Refit"]

    other = {"ERM": rows["ERM"] | {"right": rows["ERM"]["right"].translate(str.maketrans("01", "10"))}}
    storage.write_record(theirs, "study", tables.VERSION, {"rows": other})
    with pytest.raises(TrainingError, match="would not be paired"):
        measure(study, given, str(tmp_path), theirs)
    assert tables.read(theirs.parent)["d"][0] == other


def lrdg_run(sources, matrix, validation, moved, between, to_target):
    """`between` and `to_target` are the model's distances. The baseline's are 0.5 more."""

    def sides(pad):
        return {"model": {"pad": pad}, "baseline": {"pad": pad + 0.5}}

    header = ["classifier", *sources]
    row = {
        "validation_accuracy": validation,
        "mapped": {"domains": {"any": {"mean_change": moved}}},
        "source_distance": {"pairs": [sides(between)]},
        "target_distance": {"targets": [sides(to_target)]},
        "tables": {
            "Stage 1: validation entropy": [header, *([name, 9, 9] for name in sources)],
            "Stage 1: validation accuracy": [
                header,
                *([a, *b] for a, b in zip(sources, matrix, strict=True)),
            ],
        },
    }
    return {0: {"ERM": {"validation_accuracy": 0.9}, "LRDG": row}}


RUNS = {
    "c": lrdg_run("ab", [[0.8, 0.3], [0.2, 0.9]], 0.7, 0.1, 1.0, 1.2),
    "b": lrdg_run("ac", [[0.6, 0.1], [0.4, 0.5]], 0.8, 0.2, 0.5, 1.4),
}


def test_lrdgs_effects_are_means_over_targets_and_erms_distances_are_the_baselines():
    assert lrdg.effects(RUNS)[1:] == [
        ["ERM", "90.0", "", "1.25", "1.80", "2"],
        ["LRDG", "75.0", "0.150", "0.75", "1.30", "2"],
    ]


def test_stage_ones_matrix_joins_the_runs_in_which_both_domains_are_sources():
    assert [row[1:] for row in lrdg.stage_one(RUNS)] == [
        ["a", "b", "c"],
        ["70", "30", "10"],
        ["20", "90", "-"],
        ["40", "-", "50"],
    ]


def of_length(steps, erm, ours):
    """On the 1,670 images of photo, each model is right on that many of the first."""

    def row(right, validation):
        scores = {"accuracy": right / 1670, "right": "1" * right + "0" * (1670 - right)}
        return scores | {
            "validation_accuracy": validation,
            "settings": {"steps": steps},
            "protocol": "deepdg",
        }

    return {0: {"ERM": row(erm, 0.9), "LRDG": row(ours, 0.8)}}


def test_each_length_is_compared_with_its_own_erm_on_the_targets_that_have_both():
    brief = {"photo": of_length(300, 835, 668), "sketch": of_length(300, 0, 0)}
    longer = {"photo": of_length(900, 1002, 1336), "sketch": {0: {"ERM": {}}}}

    # Gains of -1 on a tenth of the images have a standard error of sqrt(0.1 * 0.9 / 1670), or 0.73 points.
    assert lrdg.by_length(brief, longer)[1:] == [
        ["photo", "300", "50.0", "40.0", "-10.0", "-11.4 to -8.6", "90.0 / 80.0"],
        ["photo", "900", "60.0", "80.0", "+20.0", "+18.1 to +21.9", "90.0 / 80.0"],
    ]
