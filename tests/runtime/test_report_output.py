"""`dgjax report --out` replaces an earlier report, and nothing else."""

import shutil

import pytest

from dgjax.main import main
from tests.support import ROOT


@pytest.fixture
def runs(tmp_path):
    shutil.copytree(ROOT / "tests/release/stored/work/results", tmp_path / "runs/results")
    return tmp_path / "runs"


def report(runs, out, *flags):
    return main(["report", str(runs), f"--out={out}", *flags])


@pytest.mark.parametrize("ending", ["txt", "md", "tex", "csv", "html"])
def test_a_report_replaces_a_report(runs, ending):
    out = runs / f"report.{ending}"
    assert report(runs, out) == 0
    first = out.read_text()
    assert report(runs, out, "--format=markdown" if ending == "txt" else "--format=text") == 0
    assert out.read_text() != first


def test_labels_and_an_edited_report_go_only_with_overwrite(runs, tmp_path, capsys):
    labels = tmp_path / "labels.csv"
    labels.write_text("path,label\n1.png,dog\n")
    notes = tmp_path / "notes.md"
    report(runs, notes)
    notes.write_text("My own words.\n" + notes.read_text())
    for file in (labels, notes):
        before = file.read_text()
        assert report(runs, file) == 2
        assert "--overwrite" in capsys.readouterr().err and file.read_text() == before
        assert report(runs, file, "--overwrite") == 0 and file.read_text() != before


def test_a_result_is_never_replaced(runs):
    result = next(runs.glob("results/*.json"))
    before = result.read_bytes()
    assert report(runs, result, "--overwrite") == 2 and result.read_bytes() == before
