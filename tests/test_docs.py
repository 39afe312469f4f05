import json
import re

from dgjax import algorithms
from dgjax.main import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_extending_page_runs(tmp_path, capsys, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(algorithms, "_registered", {})
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    results = []
    for command in re.findall(r"^dgjax (--config.*)$", page, re.MULTILINE):
        assert main([*command.split(), "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert (results[0]["settings"]["strength"], results[1]["settings"]["base"]["name"]) == (0.1, "spectral")
    assert all(result["validation_accuracy"] > 0.7 for result in results)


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
