"""Cases in which a figure at a site could flatter the model."""

import csv
import dataclasses
import io
import json
import pathlib
import shutil

import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.data import load_images
from dgjax.errors import ConfigError, DataError
from dgjax.inference import labels_seen
from dgjax.main import main
from dgjax.model.card import markdown
from tests.support import CLASSES, write_folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """120 images of one site, with the classes in turn."""
    root = write_folder(tmp_path_factory.mktemp("figures"), "d", 40, seed=5)
    return sorted(root.rglob("*.png"), key=lambda file: (int(file.stem), file.parent.name))


@pytest.fixture
def site(files, tmp_path, monkeypatch):
    """Those images in one folder, and each one's label. One in four has the label of another class."""
    monkeypatch.chdir(tmp_path)
    pathlib.Path("site").mkdir()
    return {
        shutil.copy(file, f"site/{i:03}.png"): CLASSES[(i + (i % 4 == 0)) % 3] for i, file in enumerate(files)
    }


def write(rows, table="labels.csv"):
    with open(table, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return table


def table_of(labels):
    return write([{"path": path, "label": label} for path, label in labels])


def accuracy(model, labels):
    return np.mean([row["label"] == labels[row["path"]] for row in dgjax.predict(model, [*labels])])


@pytest.mark.parametrize("how", ["deleted", "blank"])
def test_skipping_the_rows_that_the_model_got_wrong_widens_the_interval(erm, site, how):
    rows = dgjax.pick(erm, "site", 60)
    rows = [
        row | {"label": row["suggestion"] if row["suggestion"] == site[row["path"]] else ""} for row in rows
    ]
    model = dgjax.adapt(erm, "site", write([row for row in rows if row["label"] or how == "blank"]))
    expected = model.card["expected"]
    assert expected["low"] < accuracy(model, site) < 0.8
    assert f"{expected['low']:.0%} to 100%, from" in markdown(model.card)
    assert "100% (" not in markdown(model.card)
    assert model.card["adapted"]["coverage"] == 0


def test_copies_in_a_list_of_files_count_once(erm, files, tmp_path):
    copies = []
    for i, file in enumerate(files[:20] * 5):
        copies.append(tmp_path / f"{i}.jpg")
        Image.open(file).save(copies[-1], quality=100 - i // 20, subsampling=0)
    labels = [*np.random.default_rng(0).choice(CLASSES, 20)] * 5
    model = dgjax.adapt(erm, copies, labels)
    assert model.card["expected"]["effective_images"] == 20
    assert dgjax.evaluate(erm, copies, labels)["effective_images"] == 20
    assert not model.card["expected"]["beats_guessing"]


@pytest.mark.parametrize("first", [0, 1])
def test_the_interval_holds_for_files_when_one_picture_has_many_copies(erm, site, first):
    labels = table_of([*site.items()][first:60])
    site |= {
        shutil.copy("site/000.png", f"site/copy_{chr(97 + i // 20)}{chr(97 + i % 20)}.png"): site[
            "site/000.png"
        ]
        for i in range(200)
    }
    model = dgjax.adapt(erm, "site", labels)
    expected = model.card["expected"]
    others = dict([*site.items()][60:])
    assert expected["by_file"]["low"] <= accuracy(model, others) <= expected["by_file"]["high"]
    assert expected["low"] <= accuracy(model, others) < expected["by_picture"]["low"]
    assert "Counting every file" in markdown(model.card)


def test_coverage_is_that_of_images_that_the_head_was_not_fitted_on(erm, site, caplog):
    model = dgjax.adapt(
        erm, "site", table_of([(path, CLASSES[i % 3]) for i, path in enumerate([*site][:60])])
    )
    answered = [not row["abstain"] for row in dgjax.predict(model, [*site][60:])]
    assert model.card["adapted"]["coverage"] == np.mean(answered) > 0.5

    assert all(row["abstain"] for row in dgjax.predict(model, "site", max_error=0.01))
    assert "within 1% on the site's 60 labels, which takes at least 99 right answers" in caplog.text
    assert "raise --max-error to 0.017" in caplog.text


def test_a_model_that_does_not_beat_guessing_abstains(erm, files, caplog):
    bars = files[::3]
    model = dgjax.adapt(erm, [*bars, files[1]], ["bars"] * 40 + ["checks"])
    assert model.reference.thresholds.least_confidence(0.05) < 1  # which always guessing would meet too
    assert all(row["abstain"] for row in dgjax.predict(model, files[:9], max_error=0.5))
    assert "did not clearly beat guessing" in caplog.text


def test_evaluate_leaves_out_the_images_and_patients_that_were_adapted_to(erm, site, monkeypatch, caplog):
    rows = [
        {"path": path, "label": label, "patient": f"p{i // 4}"}
        for i, (path, label) in enumerate(site.items())
    ]
    dgjax.save(dgjax.adapt(erm, "site", write(rows[:64:2])), "model")
    model = dgjax.load(shutil.move("model", "moved"))
    monkeypatch.setenv("DGJAX_CACHE", "emptied")
    scores = dgjax.evaluate(model, write(rows, "all.csv"))
    assert (scores["images"], scores["labels_seen"]) == (56, 64)
    assert scores["accuracy"] == accuracy(model, dict([*site.items()][64:]))

    for row in rows[:8]:
        Image.open(row["path"]).save(row["path"] + ".jpg", quality=98)
    saved_again = [row["path"] + ".jpg" for row in rows[:8]]
    assert dgjax.evaluate(model, saved_again, [row["label"] for row in rows[:8]])["labels_seen"] == 4
    with pytest.raises(DataError, match="none is left to measure"):
        dgjax.evaluate(model, write(rows[1:64:2], "same_patients.csv"))

    monkeypatch.setenv("XDG_DATA_HOME", "another_account")
    assert dgjax.evaluate(model, "all.csv")["labels_seen"] is None
    assert "cannot be trusted" in caplog.text


def test_a_student_is_not_measured_on_the_images_that_it_was_distilled_on(erm, site):
    (trained_on,) = load_images([*site][:30], labelled=False)
    student = dataclasses.replace(erm, card={"seen": [labels_seen.remember(trained_on)], "uses_target": "so"})
    model = dgjax.adapt(student, "site", table_of([*site.items()][20:60]))
    assert (model.card["adapted"]["images"], model.card["adapted"]["other_images"]) == (30, 60)
    assert dgjax.evaluate(model, table_of(site.items()))["labels_seen"] == 60
    with pytest.raises(DataError, match="none is left to measure"):
        dgjax.adapt(student, "site", table_of([*site.items()][:30]))


def test_two_models_are_compared_on_the_same_images(erm, site, capsys):
    dgjax.save(dgjax.adapt(erm, "site", table_of([*site.items()][:30])), "model")
    assert main(["evaluate", f"--model={erm.path}", "--model=model", table_of(site.items()), "--json"]) == 0
    assert [each["images"] for each in json.loads(capsys.readouterr().out)["models"]] == [90, 90]


def test_each_of_two_sites_is_reported(erm, tmp_path, capsys):
    write_folder(tmp_path / "two", "xy", seed=7)
    for file in sorted((tmp_path / "two/y/bars").iterdir())[:5]:
        file.rename(tmp_path / "two/y/checks" / f"wrong{file.name}")
    assert main(["adapt", f"--model={erm.path}", str(tmp_path / "two"), f"--out={tmp_path / 'new'}"]) == 0
    text = capsys.readouterr().out
    assert "this site" not in text and "At x: " in text and "At y: " in text
    before = dgjax.load(tmp_path / "new").card["adapted"]["before"]["sites"]
    for name, scores in dgjax.evaluate(erm, tmp_path / "two")["domains"].items():
        assert before[name]["accuracy"] == scores["accuracy"]


def test_an_operating_point_is_in_the_head_and_leaves_a_calibrated_probability(erm, site, capsys):
    labels = table_of([*site.items()][:90])
    plain = dgjax.adapt(erm, "site", labels)
    assert main(["adapt", f"--model={erm.path}", "site", labels, "--recall=bars=0.9", "--out=new"]) == 0
    assert "With the threshold that finds 90% of bars: recall 9" in capsys.readouterr().out
    model = dgjax.load("new")
    point = model.card["expected"]["operating_point"]
    assert point["without"]["recall"]["value"] < 0.9 <= point["recall"]["value"]
    assert point["specificity"]["value"] < point["without"]["specificity"]["value"]

    rows = dgjax.predict(model, "site")
    by_the_head = dgjax.embed(model, "site")["logits"].argmax(1)
    assert [row["label"] for row in rows] == [CLASSES[k] for k in by_the_head]
    assert np.mean([row["label"] == "bars" for row in rows if site[row["path"]] == "bars"]) > 0.85
    unweighted = dgjax.predict(plain, "site", probabilities=True)
    assert [row["calibrated"] for row in rows] == pytest.approx(
        [other["probabilities"][row["label"]] for row, other in zip(rows, unweighted, strict=True)], abs=1e-5
    )


@pytest.mark.full
def test_an_export_applies_the_operating_point_as_predict_does(erm, site):
    pytest.importorskip("jax2onnx", reason="needs the onnx extra")
    import onnxruntime

    model = dgjax.adapt(erm, "site", table_of([*site.items()][:90]), recall={"bars": 0.9})
    dgjax.export(model, "model.onnx")
    pixels = np.stack([Image.open(path) for path in site])
    (probabilities,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": pixels})
    labels = [row["label"] for row in dgjax.predict(model, [*site])]
    assert [CLASSES[k] for k in probabilities.argmax(1)] == labels
    assert labels != [row["label"] for row in dgjax.predict(erm, [*site])]


def test_an_operating_point_says_what_it_lacks(erm, site):
    labels = table_of([*site.items()][:36])
    for recall, message in {
        "bars=0.95": "needs 7 more labels of bars: it has 12",
        "bar=0.9": "Did you mean 'bars'",
        "bars=95": "between 0 and 1",
        "0.9": "one class",
    }.items():
        with pytest.raises((ConfigError, DataError), match=message):
            dgjax.adapt(erm, "site", labels, recall=recall)
    with pytest.raises(DataError, match="have no labels"):
        dgjax.adapt(erm, "site", recall={"bars": 0.5})


def test_one_answer_for_each_patient(erm, site, capsys):
    paths = [*site][:12]
    patients = ["=a"] * 3 + ["b", "c", "d"] * 3
    table = write(
        [{"path": path, "label": CLASSES[i % 3], "patient": patients[i]} for i, path in enumerate(paths)]
    )
    each = np.array(
        [[*row["probabilities"].values()] for row in dgjax.predict(erm, paths, probabilities=True)]
    )

    def printed(verb, *words):
        assert main([verb, f"--model={erm.path}", "--csv", *words, table]) == 0
        return {row["group"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}

    means = printed("predict", "--probabilities", "--by-group")
    assert {name: row["images"] for name, row in means.items()} == dict.fromkeys(["'=a", *"bcd"], "3")
    assert [float(means["c"][f"p({name})"]) for name in CLASSES] == pytest.approx(
        each[4::3].mean(0), abs=1e-5
    )
    highest = printed("predict", "--probabilities", "--by-group=checks")
    assert float(highest["'=a"]["p(checks)"]) == pytest.approx(each[:3, 1].max(), abs=1e-5)
    scored = printed("evaluate", "--by-group=checks")
    assert {name: row["label"] for name, row in scored.items()} == {
        "'=a": "checks",
        **dict(zip("bcd", CLASSES, strict=True)),
    }
    assert all(scored[name]["predicted"] == row["label"] for name, row in highest.items())

    with pytest.raises(DataError, match="=a have several labels"):
        dgjax.evaluate(erm, table, by_group=True)
    with pytest.raises(ConfigError, match="Unknown class 'dots'"):
        dgjax.predict(erm, table, by_group="dots")
    with pytest.raises(DataError, match="no group to answer for"):
        dgjax.predict(erm, np.zeros((2, 12, 12, 3), np.uint8), by_group=True)


def test_predict_renames_and_merges_classes_and_promises_no_error_rate(erm, site, capsys, caplog):
    (plain,) = dgjax.predict(erm, "site/000.png", probabilities=True)
    (merged,) = dgjax.predict(erm, "site/000.png", class_map={"bars": "lines", "stripes": "lines"})
    assert (merged["label"], merged["probability"]) == (
        "lines",
        pytest.approx(1 - plain["probabilities"]["checks"]),
    )
    assert main(["predict", f"--model={erm.path}", "site"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 120
    assert (
        caplog.messages[-1].startswith("120 images: ") and "error rate here is unknown" in caplog.messages[-1]
    )
