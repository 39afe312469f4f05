"""What `adapt` and `pick` make of a site's folder and tables. No network runs here."""

import pathlib
import shutil
import types

import pytest
from PIL import Image

from dgjax.errors import DataError
from dgjax.site.inputs import read_sites
from tests.support import CLASSES

MODEL = types.SimpleNamespace(
    spec=types.SimpleNamespace(classes=CLASSES, pixel_range=None, image_size=12, resize="squash")
)
HEADER = "number,path,label,suggestion"


@pytest.fixture
def rows(folder, tmp_path, monkeypatch):
    """A flat site of 30 images in `a/`, and a row of pick's table for each."""
    monkeypatch.chdir(tmp_path)
    pathlib.Path("a").mkdir()
    files = sorted(folder.glob("d/*/*.png"), key=lambda file: file.name)
    return [
        [str(i + 1), shutil.copy(file, f"a/{i:03}.png"), file.parent.name, "bars"]
        for i, file in enumerate(files)
    ]


def table(rows, name="labels.csv", header=HEADER):
    pathlib.Path(name).write_text("\n".join([header, *map(",".join, rows)]))
    return name


def sizes(*given, **options):
    return [
        (len(site.labelled), len(site.others), site.skipped) for site in read_sites(MODEL, *given, **options)
    ]


def test_rows_without_a_label_before_the_last_one_are_counted(rows):
    assert sizes("a", table(rows[:10])) == [(10, 20, 0)]
    assert sizes("a", table(rows[9::-2])) == [(5, 25, 5)]
    for row, cell in zip(rows[3:], ["", "?", "unsure", *[None] * 4, *[""] * 20], strict=True):
        row[2] = row[2] if cell is None else cell
    assert sizes("a", table(rows)) == [(7, 23, 3)]
    assert sizes("a", table([row[1:] for row in rows], header="path,label,suggestion")) == [(7, 23, 3)]
    assert sizes("a", table([row[1:3] for row in rows], header="path,label")) == [(7, 23, 0)]
    assert sizes("a", table(rows), class_map="unsure=") == [(7, 22, 2)]
    pathlib.Path("labels.csv").rename("a/labels.csv")
    assert sizes("a") == [(7, 23, 3)]


@pytest.mark.parametrize("start", ["", "/home/me/", "C:\\work\\"])
def test_a_table_is_not_applied_to_another_site_with_the_same_names(rows, start):
    file = table([[n, start + path, *rest] for n, path, *rest in rows[:9]])
    assert sizes("a", file) == [(9, 21, 0)]
    shutil.move("a", "b")
    with pytest.raises(DataError, match="may be another image"):
        sizes("b", file)


def test_logs_and_predictions_are_no_labels(rows):
    log = "".join(f"Could not upload {path}: time out {n}\n" for n, path, *_ in rows[:20])
    pathlib.Path("upload.txt").write_text(log)
    pathlib.Path("a/log.txt").write_text(log)
    table([[*row[1:3], "0.9"] for row in rows], "a/out.csv", "path,label,probability")
    assert sizes("a") == [(0, 30, 0)]
    table([row[1:3] for row in rows], "a/mine.csv", "path,label")
    assert sizes("a") == [(30, 0, 0)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["bar", "check", "stripe"], "bar=bars,check=checks,stripe=stripes"),
        (["0", "1", "2"], "0=CLASS"),
        (["bars", "tartan", "stripes"], "tartan=checks"),
        (["day0", "day1", "day2"], ""),
    ],
)
def test_folders_that_look_like_labels(folder, tmp_path, caplog, names, message):
    for own, name in zip(CLASSES, names, strict=True):
        shutil.copytree(folder / "d" / own, tmp_path / "site" / name)
    site = tmp_path / "site"
    if message:
        with pytest.raises(DataError, match=f"--class-map={message}.*--method=unlabelled"):
            sizes(site)
    else:
        assert sizes(site) == [(0, 30, 0)] and "day0, day1, day2 are not read as labels" in caplog.text
    assert sizes(site, labelled=False) == [(0, 30, 0)]
    assert sizes(site, class_map=dict(zip(names, CLASSES, strict=True))) == [(30, 0, 0)]


def test_copies_are_found_in_a_list_of_files_and_across_the_labels(rows):
    copies = [f"a/copy{i}.bmp" for i in range(4)]
    for copy in copies:
        Image.open(rows[0][1]).save(copy)
    files, labels = [row[1] for row in rows], [row[2] for row in rows]
    (site,) = read_sites(MODEL, files + copies, labels + ["bars"] * 4)
    assert len(set(site.labelled.groups)) == 30
    (site,) = read_sites(MODEL, "a", table(rows[:9]))
    assert sum(picture in site.labelled.pictures for picture in site.others.pictures) == 4


def test_a_few_subfolders_are_sites(rows):
    for i, row in enumerate(rows):
        pathlib.Path(f"a/ward{i % 2}").mkdir(exist_ok=True)
        row[1] = shutil.move(row[1], f"a/ward{i % 2}")
    sites = read_sites(MODEL, "a", table(rows[:9]))
    assert [(site.labelled.name, len(site.labelled), len(site.others)) for site in sites] == [
        ("ward0", 5, 10),
        ("ward1", 4, 11),
    ]
