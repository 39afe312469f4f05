import csv
import json
import math
import pathlib
import re
import shutil
import subprocess

import pytest

from benchmarks import page as results_page
from dgjax import algorithms
from dgjax.main import main
from tests.support import ROOT, write_folder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_extending_page_runs(tmp_path, capsys, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(algorithms, "_registered", {})
    (tmp_path / "mine.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    results = []
    for command in re.findall(r"^dgjax (--config.*)$", page, re.MULTILINE):
        assert main([*command.split(), "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert (results[0]["settings"]["strength"], results[1]["settings"]["base"]["name"]) == (0.1, "spectral")
    assert all(result["validation_accuracy"] > 0.7 for result in results)
    assert results[0]["title"] == "Spectral decoupling"

    def curve(result, name):
        lines = pathlib.Path(result["model"]).with_name("metrics.jsonl").read_text().splitlines()
        return [row[name] for row in map(json.loads, lines) if name in row]

    assert min(curve(results[2], "gap")) > 0  # so the views differ
    assert curve(results[3], "guessing")[-1] < 0.3  # chance is log 3
    worst = curve(results[4], "worst")
    assert worst[0] == pytest.approx(0.9 + 0.1 * math.log(10), abs=0.05) and worst[-1] < 0.6


def test_the_table_of_algorithms_matches_the_code():
    page = (ROOT / "docs" / "algorithms.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| ([\w ]+) \|", page, re.MULTILINE)
    assert {name: cls for name, cls, _ in rows} == algorithms.CLASSES
    assert all(algorithms.get(name).needs_domains == (labels == "yes") for name, _, labels in rows)


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.full
def test_the_guide_goes_from_a_folder_to_a_deployed_model(tmp_path, capsys, monkeypatch):
    """Its commands as written, but with a tiny network, a few steps and one seed."""
    pytest.importorskip("jax2onnx", reason="needs the onnx extra")
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "images", domains="ab")
    write_folder(tmp_path, ["y"], seed=2, per_class=6)
    (tmp_path / "y").rename("other_labelled")
    (tmp_path / "new_site").mkdir()
    truth = {}
    for i, file in enumerate(sorted(write_folder(tmp_path / "more", "y", 30, seed=3).rglob("*.png"))):
        truth[shutil.copy(file, f"new_site/{i}.png")] = file.parent.name
    write_folder(tmp_path, "y", seed=4)
    (tmp_path / "y").rename("week1")
    write_folder(tmp_path, "y", seed=5)
    (tmp_path / "y").rename("week2")
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "your_data.md").read_text(), re.DOTALL)
    small = ["--config.data.image_size=12", "--config.seed=0"]
    short = ["--config.algorithm.steps=30", "--config.algorithm.lr=0.05", "--targets=a"]
    short += ["--config.algorithm.augmentation=none", "--config.algorithm.batch_size=8"]
    printed, model = {}, ""
    for command in "".join(blocks).splitlines():
        if not command.startswith("dgjax"):
            subprocess.run(command, shell=True, check=True)
            continue
        words = command.replace("py:cpu", "py:cpu,backbone=tiny").replace("MODEL", model).split()
        assert main(words[1:] + small * ("--config=" in command) + short * ("sweep" in words)) == 0, command
        printed[words[1]] = text = capsys.readouterr().out
        model = model or "".join(re.findall(r"^Model: (.*)$", text, re.MULTILINE))
        if words[1] == "pick":
            table = tmp_path / "labels.csv"
            table.write_text(
                re.sub(r"(new_site/.*?),,", lambda m: f"{m[1]},{truth[m[1]]},", table.read_text())
            )
    assert re.search("held out: a .*; new_site ", printed["--config=configs/folder.py:cpu,backbone=tiny"])
    assert printed["monitor"].count("No change was found") == 2
    assert "Expected accuracy at this site" in printed["adapt"]
    assert "60 labelled and 30 unlabelled" in printed["evaluate"]
    rows = list(csv.DictReader(printed["predict"].splitlines()))
    assert sum(row["label"] == truth[row["path"]] for row in rows) > 80
    assert all(name in (tmp_path / "methods.html").read_text() for name in ("recipe", "erm"))
    assert all(
        (tmp_path / name).exists() for name in ("sheet.png", "labels.png", "report.html", "model.onnx")
    )


def test_the_results_page_shows_the_kept_records():
    for path, page in results_page.rebuilt().items():
        assert page == path.read_text("utf-8"), "run python -m benchmarks.page"
