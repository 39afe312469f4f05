import pathlib

from benchmarks.papers import tables
from benchmarks.papers.__main__ import measure
from benchmarks.papers.studies import Study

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
