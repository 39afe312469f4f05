import pathlib

import pytest

import dgjax
from benchmarks.papers import lrdg, tables, variants
from benchmarks.papers.__main__ import _load, measure
from benchmarks.papers.studies import STUDIES, Row, Study
from dgjax.runtime import storage
from tests.support import assert_identical

BRIEF = {"steps": 2, "eval_every": 2, "batch_size": 4}
ERM = Row("algorithm=erm", BRIEF)
LRDG = Row("algorithm=lrdg", BRIEF | {"depth": 1, "specific.steps": 1, "specific.batch_size": 4})


@pytest.mark.full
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


def test_a_method_is_paired_with_the_erm_that_it_builds_on(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(pathlib.Path(__file__).parents[2])
    given = {"data.name": str(folder), "data.target": "d", "data.image_size": 12}
    ours, theirs = tmp_path / "ours" / "d-0.json", tmp_path / "theirs" / "d-0.json"
    refit = Row("algorithm=refit", BRIEF | {f"base.{name}": value for name, value in BRIEF.items()})
    study = Study("demo.py:", {"ERM": ERM, "Refit": refit})

    measure(study, given, str(tmp_path), ours)
    rows = tables.read(ours.parent)["d"][0]
    assert list(rows) == ["ERM", "Refit"]

    other = {"ERM": rows["ERM"] | {"right": rows["ERM"]["right"].translate(str.maketrans("01", "10"))}}
    storage.write_record(theirs, "study", tables.VERSION, {"rows": other})
    measure(study, given, str(tmp_path), theirs)
    continued = tables.read(theirs.parent)
    assert continued["d"][0]["ERM"] == other["ERM"]
    assert tables.gain(continued, "Refit") == tables.gain(tables.read(ours.parent), "Refit")


@pytest.mark.full
def test_dispels_controls_are_scored_on_its_images(folder, tmp_path):
    given = {"data.name": str(folder), "data.target": "d", "data.image_size": 12}
    brief = BRIEF | {f"base.{name}": value for name, value in BRIEF.items()} | {"generator_weights": "none"}
    dispel = Row("algorithm=dispel", brief)
    rows = {
        "ERM": ERM,
        "DISPEL": dispel._replace(has_variants=True),
        "Own": dispel._replace(change=variants.on_own_features),
    }
    measure(Study("demo.py:", rows), given, str(tmp_path), tmp_path / "records" / "d-0.json")
    found = tables.read(tmp_path / "records")["d"][0]
    assert {len(row["right"]) for row in found.values()} == {len(found["ERM"]["right"])}
    assert "That probe alone" in found
    own = dgjax.load(tmp_path / "stages" / found["Own"]["stage"] / "model")
    assert_identical(own.params["generator0"], own.params["encoder"])


@pytest.mark.parametrize("name", STUDIES)
def test_a_studys_masks_build_on_its_first_row(name, monkeypatch):
    monkeypatch.setattr("dgjax.config.Config.data", lambda _: None)
    config, rows = STUDIES[name]
    first, *others = (_load(config, row, {})[0] for row in rows.values())
    assert all(getattr(other, "base", first) == first != other for other in others)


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


def test_an_interval_allows_for_the_test_images():
    # Gains of -1 on a tenth of the images have a standard error of sqrt(0.1 * 0.9 / 1670), or 0.73 points.
    assert tables.gain_cells({"photo": of_length(300, 835, 668)}, "LRDG") == ["-10.0", "-11.4 to -8.6"]


def test_a_gain_is_over_the_baseline_of_its_own_seeds():
    runs = {"photo": {0: of_length(300, 835, 1002)[0], 1: {"ERM": of_length(300, 167, 0)[0]["ERM"]}}}
    _, erm, ours = tables.gains(runs)
    assert erm == ["ERM, %", "30.0", "30.0", "", "90.0", "2"]
    assert [*ours[:3], *ours[4:]] == ["LRDG", "+10.0", "+10.0", "-10.0", "1"]
