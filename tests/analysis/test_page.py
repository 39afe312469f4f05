import csv
import dataclasses
import html.parser
import json
import shutil

import numpy as np
import pytest

import dgjax
from dgjax.analysis.page import charts, gallery
from dgjax.errors import ConfigError
from dgjax.inference.evaluation import positive_class
from dgjax.main import main
from dgjax.scoring.predictions import Predictions
from tests.inference.test_exporting import random_model

MARKUP = '<img src=x onerror="a">&$x$'


def always(answer, classes):
    """A model that gives every image one class."""
    model = random_model()
    head = {"kernel": np.zeros((8, len(classes)), "f"), "bias": np.float32(np.array(classes) == answer)}
    spec = dataclasses.replace(model.spec, classes=classes)
    return dataclasses.replace(model, spec=spec, params=model.params | {"head": head})


@pytest.fixture
def site(folder, tmp_path, monkeypatch):
    """Ten images of a class named in markup and four normal ones, and a model for each answer."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "a" / "bars", tmp_path / "secret" / "site" / MARKUP)
    shutil.copytree(folder / "a" / "checks", "secret/site/normal", ignore=shutil.ignore_patterns("[4-9].png"))
    dgjax.save(always("normal", (MARKUP, "normal")), "<b>calm")
    dgjax.save(always(MARKUP, ("normal", MARKUP)), "alarmed")
    return tmp_path / "secret" / "site"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_two_models_stand_side_by_side_on_a_page_where_names_stay_text(site, tmp_path, capsys):
    words = ["evaluate", "--model=<b>calm", "--model=alarmed", str(site)]
    assert main([*words, "--out=report.html", "--pictures=2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    calm, alarmed = result["models"]
    assert result["accuracy"] == calm["accuracy"] == 4 / 14 and calm["gain"] is None
    assert alarmed["gain"]["value"] == pytest.approx(6 / 14)
    for scores, expected in ((calm, [MARKUP, 0, 1, 0.5]), (alarmed, [MARKUP, 1, 0, 0.5])):
        assert [scores[key] for key in ("positive", "sensitivity", "specificity", "auroc")] == expected
    assert calm["intervals"]["specificity"]["images"] == 4 and calm["intervals"]["specificity"]["low"] < 0.6

    source = (tmp_path / "report.html").read_text("utf-8")
    page = Page(source)
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert [each.split(";")[0] for each in sources] == ["data:image/svg+xml"] * 6 + ["data:image/jpeg"] * 6
    assert not any(tag == "script" or {"onerror", "href"} & {*attributes} for tag, attributes in page.tags)
    assert "28.6% right, of 14 images" in page.text and "cannot tell alarmed from <b>calm: +42.9" in page.text
    assert f"{MARKUP} is taken for normal: 10 images" in page.text and f"{MARKUP}/0.png" in page.text
    assert "Worst mistakes of alarmed" in page.text and "normal/0.png" in page.text
    assert "secret" not in source and tmp_path.name not in source

    assert main([*words, "--csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert sum(row["correct"] == "1" for row in rows if row["model"].endswith("alarmed")) == 10


def test_a_page_replaces_only_a_page(site, tmp_path, capsys):
    words = ["evaluate", "--model=alarmed", str(site), "--pictures=0"]
    (tmp_path / "mine.html").write_text("mine")
    for out, reason in {"mine.html": "--overwrite", "a.pdf": ".html", "alarmed/a.html": "no images"}.items():
        assert main([*words, f"--out={out}"]) == 2
        assert reason in capsys.readouterr().err
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert main([*words, "--out=mine.html", "--overwrite"]) == main([*words, "--out=mine.html"]) == 0
    assert f"sensitivity (positive: {MARKUP})" in capsys.readouterr().out


def test_the_positive_class():
    assert positive_class(("cat", "dog"), None) == "dog"
    assert positive_class(("cat", "dog"), "cat") == "cat"
    assert positive_class(("defect", "no_defect"), None) == "defect"
    assert positive_class(("bump", "notch"), None) == "notch"
    for classes in ("ab", "abc"):
        with pytest.raises(ConfigError):
            positive_class(classes, "c")


def test_a_flipped_label_is_suspected_and_a_kind_that_the_model_mistakes_is_not():
    random = np.random.default_rng(0)
    kinds = np.repeat([[5, 0, 0], [0, 5, 0], [0, 0, 5], [9, 0, 4]], 30, axis=0)
    labels = np.repeat(list("abcc"), 30)  # the last kind is c, and is always taken for a
    logits = kinds + random.normal(0, 0.2, kinds.shape)
    logits[35] = [0, 5.4, 0]
    labels[35] = "c"
    table = Predictions.of("abc", logits, labels=labels)
    (worst,), suspects = gallery.choose([table], 12)
    assert suspects == [35]
    assert worst == [*(90 + np.argsort(-table.confidence[90:]))[:11]]
    dissenter = dataclasses.replace(table, logits=np.eye(3)[table.label_numbers])
    assert gallery.choose([table, dissenter], 12)[1] == []


def test_a_confusion_of_many_classes_loses_no_image_of_those_shown():
    names = [f"{i:02}" for i in range(40)]
    found = charts.confusion(Predictions.of(names, np.roll(np.eye(40), 20, 1), labels=np.array(names)))
    assert len(found.columns) == 25 and "25 of 40" in found.cut
    assert {sum(cells) for cells in found.rows.values()} == {1}
    assert (found.rows["00"][20], found.rows["10"][-1]) == (1, 1)
