import csv
import dataclasses
import json
import pathlib
import shutil

import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.errors import DataError
from dgjax.main import main
from dgjax.site.inputs import read_sites
from tests.support import CLASSES


@pytest.fixture
def site(folder, tmp_path, monkeypatch):
    """60 images in one folder, such as bars_c0.png, beside the working directory's tables."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    for file in folder.glob("[cd]/*/*.png"):
        shutil.copy(file, f"site/{file.parent.name}_{file.parent.parent.name}{file.name}")
    return "site"


def truth(path):
    return pathlib.Path(path).name.partition("_")[0]


def read(table):
    with open(table, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(rows, table="labels.csv", encoding="utf-8", **dialect):
    with open(table, "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return table


@pytest.fixture
def filled(site):
    """Of 30 rows as `pick` gives them, the first 24 have a label."""
    paths = np.random.default_rng(0).permutation(sorted(map(str, pathlib.Path(site).iterdir())))[:30].tolist()
    labels = [*map(truth, paths[:24]), *[""] * 6]
    return [dict(number=i + 1, path=paths[i], label=labels[i], suggestion="bars") for i in range(30)]


def test_the_loop(erm, site, capsys):
    def run(verb, *words):
        assert main([verb, f"--model={erm.path}", site, "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    run("pick", "--count=20", "--out=labels.csv")
    first = read("labels.csv")
    predicted = {row["path"]: row["label"] for row in dgjax.predict(erm, site)}
    assert [(row["label"], row["suggestion"]) for row in first] == [("", predicted[r["path"]]) for r in first]
    assert Image.open("labels.png").width > 1000
    write([row | {"label": truth(row["path"])} for row in first])
    more = run("pick", "labels.csv", "--count=10", "--out=more.csv")["picked"]
    assert len({row["path"] for row in first + more}) == 30
    write([row | {"label": truth(row["path"])} for row in more], "more.csv")

    found = run("adapt", "labels.csv", "more.csv", "--out=new")
    assert (found["images"], found["other_images"]) == (30, 30)
    right = [predicted[row["path"]] == truth(row["path"]) for row in first + more]
    assert found["before"]["accuracy"] == np.mean(right)
    assert found["expected"]["low"] < found["expected"]["accuracy"] >= found["before"]["accuracy"]
    new = dgjax.load("new")
    assert new.card["expected"] == found["expected"]
    assert "Expected accuracy at this site" in pathlib.Path("new/card.md").read_text()
    assert b".png" not in b"".join(file.read_bytes() for file in pathlib.Path("new").iterdir())
    assert {"unfamiliar", "abstain"} < dgjax.predict(new, site)[0].keys()


def changed(rows, **changes):
    return [row | {name: change(row[name]) for name, change in changes.items()} for row in rows]


SAVED = {
    "by Excel in Europe": lambda rows: write(rows, encoding="utf-8-sig", delimiter=";"),
    "as Unicode text": lambda rows: write(rows, "labels.txt", "utf-16", delimiter="\t"),
    "sorted, with empty rows": lambda rows: write([*rows[::-1], dict.fromkeys(rows[0], "")]),
    "typed loosely": lambda rows: write(changed(rows, label=lambda name: f" {name.title()} ")),
    "with doubts": lambda rows: write(changed(rows, label=lambda name: name or "?")),
    "with gaps": lambda rows: write(changed(rows, label=lambda name: name or "N/A")),
    "with two columns": lambda rows: write([{"path": row["path"], "label": row["label"]} for row in rows]),
    "on Windows": lambda rows: write(changed(rows, path=lambda path: "D:\\work\\" + path.replace("/", "\\"))),
    "in the site": lambda rows: write(rows, "site/labels.csv") and None,
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(erm, site, filled, how):
    (found,) = read_sites(erm, site, SAVED[how](filled))
    labels = {found.labelled.path(i): CLASSES[label] for i, label in enumerate(found.labelled.labels)}
    assert labels == {row["path"]: row["label"] for row in filled[:24]}
    assert (len(found.others), found.skipped) == (36, 0)


@pytest.mark.parametrize(
    ("label", "rows", "message"),
    [
        ("strpes", 2, "--class-map=strpes=stripes"),
        ("dots", 1, "no class 'dots'.*--new-classes=dots"),
        ("ok", 9, "no class 'ok'"),
        ("b", 9, "no class 'b'"),
        ("bars/checks", 9, "no class 'bars/checks'"),
        ("", 30, "No image has a label"),
    ],
)
def test_a_slip_is_refused_and_becomes_no_class(erm, site, filled, label, rows, message):
    with pytest.raises(DataError, match=message):
        dgjax.adapt(erm, site, write(changed(filled[:rows], label=lambda _: label) + filled[rows:]))


def test_rows_that_cannot_be_true_are_named(erm, site, filled):
    pathlib.Path("other").mkdir()
    shutil.copy(filled[1]["path"], filled[0]["path"].replace("site", "other"))
    for row, message in [
        (filled[0] | {"label": "bars" if filled[0]["label"] != "bars" else "checks"}, "is both"),
        (filled[0] | {"path": "site/gone.png"}, "site/gone.png: the file does not exist"),
        (filled[0] | {"path": filled[0]["path"].replace("site", "other")}, "other/.* is not among"),
    ]:
        with pytest.raises(DataError, match=message):
            dgjax.adapt(erm, site, write([*filled, row]))


@pytest.mark.parametrize("has_reference", [True, False])
def test_a_class_that_the_model_lacks_is_added(erm, site, filled, has_reference):
    for i in range(16):
        Image.new("RGB", (12, 12), (250 - i, i, 0)).save(f"site/red_{i}.png")
    model = erm if has_reference else dataclasses.replace(erm, reference=None)
    red = [filled[0] | {"path": f"site/red_{i}.png", "label": "red"} for i in range(8)]
    dgjax.save(dgjax.adapt(model, site, write(filled + red)), "new")
    new = dgjax.load("new")
    assert new.spec.classes == tuple(new.card["classes"]) == (*CLASSES, "red")
    assert new.card["adapted"]["before"]["accuracy"] <= 24 / 32
    rows = dgjax.predict(new, site)
    assert all((row["label"] == "red") == (truth(row["path"]) == "red") and "abstain" in row for row in rows)


def test_a_patient_counts_once_whichever_table_names_them(erm, site, filled):
    def effective(rows):
        return dgjax.adapt(erm, site, write(rows)).card["expected"]["effective_images"]

    patients = [{"path": row["path"], "patient": f"p{i % 6}"} for i, row in enumerate(filled)]
    assert effective(filled) == 24
    assert effective([row | patient for row, patient in zip(filled, patients, strict=True)]) == 6
    write(patients, "patients.csv")
    assert effective(filled) == 6


def test_pick_loses_no_work(erm, site, filled):
    def pick(out, *more):
        return main(["pick", f"--model={erm.path}", site, "--count=5", f"--out={out}", *more])

    assert (pick("site/a.csv"), pick("site/a.csv", "--seed=1")) == (0, 0)
    assert len(dgjax.pick(erm, site, 60)) == 60
    assert pick("b.csv", "--count=61") == 2  # its own sheet is no image of the site
    edited = pathlib.Path("site/a.csv")
    edited.write_bytes(edited.read_bytes().rstrip() + b"x\r\n")  # a suggestion
    assert pick("site/a.csv") == pick("site/a.csv", "--overwrite") == 2
    before = pathlib.Path(write(filled, lineterminator="\n")).read_bytes()
    assert pick("labels.csv") == pick("labels.csv", "--overwrite") == 2
    assert pathlib.Path("labels.csv").read_bytes() == before
    assert pick("site/bars_c0.csv", "--overwrite") == pick("b.txt") == pick("b.csv", "--count=0") == 2
    pathlib.Path("mine.png").write_text("mine")
    assert (pick("mine.csv"), pick("mine.csv", "--overwrite")) == (2, 0)


def test_names_stay_text_in_a_spreadsheet(erm, site):
    shutil.move(site, "=site")
    signs = dataclasses.replace(erm, spec=dataclasses.replace(erm.spec, classes=("+1", "-x", "007")))
    dgjax.pick(signs, "=site", 20, out="labels.csv")
    rows = read("labels.csv")
    assert not any(cell.startswith(tuple("=+-")) for row in rows for cell in row.values())
    copied = write([row | {"label": row["suggestion"]} for row in rows])
    assert dgjax.adapt(signs, "=site", copied).card["adapted"]["before"]["accuracy"] == 1


def test_the_whole_loop_works_without_a_cache(erm, site, filled, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", "site/bars_c0.png")
    assert len(dgjax.pick(erm, site, 3)) == 3
    unseen = filled[-1]["path"]
    assert dgjax.evaluate(dgjax.adapt(erm, site, write(filled)), [unseen], [truth(unseen)])["images"] == 1


def test_data_shows_images_without_labels(site, capsys):
    shutil.copy("site/bars_c0.png", "site/copy.png")
    pathlib.Path("site/broken.png").write_text("no image")
    assert main(["data", site, "--sheet=sheet.png", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["domains"], found["classes"]) == ({"site": 61}, [])
    assert {"broken.png", "copy.png"} <= {pathlib.Path(each["path"]).name for each in found["problems"]}
    assert Image.open("sheet.png").height > 1000
    assert main(["data", site, "--prepare=records"]) == 2


def test_any_file_name_survives_the_table(erm, site):
    odd = ["a\\b", "a\u200bb", "a\nb", "a\rb", " a", 'a,"b"', "a\udce9"]
    for name, file in zip(odd, sorted(pathlib.Path(site).iterdir()), strict=False):
        file.rename(f"site/{name}.png")
    dgjax.pick(erm, site, 60, out="labels.csv")
    copied = write([row | {"label": row["suggestion"]} for row in read("labels.csv")])
    (found,) = read_sites(erm, site, copied)
    assert (len(found.labelled), len(found.others)) == (60, 0)


def test_a_much_repeated_picture_is_picked_first_and_once(erm, site):
    for i in range(20):
        Image.open("site/bars_c0.png").save(f"site/copy{i}.{'bmp' if i % 2 else 'png'}")
    paths = [row["path"] for row in dgjax.pick(erm, site, 10)]
    assert [path == "site/bars_c0.png" or "copy" in path for path in paths] == [True] + [False] * 9
