"""`--manifest` writes what was understood, and that reads back the same. Side tables join one manifest."""

import csv
import json
import os
import shutil

import pytest

from dgjax.data import load_data
from dgjax.errors import DataError, StorageError
from tests.data.readers.test_columns import FLAT, write_table
from tests.data.readers.test_label_files import SHOWN, TRUTH, by_name, coco, lines, read
from tests.data.test_data_verb import run

SAME = ("domains", "classes", "counts", "groups", "labelled_domains", "fingerprint")


@pytest.mark.parametrize(
    ("pattern", "classes", "options"),
    [
        ("set/{d}/{part}/{c}/{i}.png", ("cat", "dog"), {}),
        ("set/{c}/clip{d}{i}_frame{i}.png", ("007", "=a", "[x]", "1.0", "no_label"), {}),
        ("set/{c}/{d}_frame{i}.png", ("cat", "dog"), {}),
        ("set/{c}/{d}_frame{i}.png", ("cat", "dog"), {"group_pattern": "none"}),
        ("set/{d}/{c}/{i}.png", ("cat", "dog", "none", "x"), {"class_map": "cat=1,dog=0,none=none,x="}),
        ("set/{d}/{c}/ a\\b\n\u200b\udce9,{i}.png", ("cat", "dog"), {}),
    ],
)
def test_a_manifest_reads_back_the_same(disk, pattern, classes, options):
    where = "elsewhere/m.csv" if options else "m.csv"
    disk.fill(pattern, "pqr", classes)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    first, _ = run(disk.root / "set", "--manifest", disk.root / where, *flags)
    again, _ = run(disk.root / where)
    assert [again[key] for key in SAME] == [first[key] for key in SAME]
    assert (
        load_data(disk.root / where).sources.fingerprint
        == load_data(disk.root / "set", **options).sources.fingerprint
    )
    assert run(disk.root / "set", *flags)[0]["fingerprint"] == first["fingerprint"]


@pytest.mark.parametrize("kind", ["zip", pytest.param("demo", marks=pytest.mark.full)])
def test_the_manifest_of_images_that_are_not_files(disk, kind):
    disk.fill()
    source = shutil.make_archive(disk.root / "set", "zip", disk.root / "set") if kind == "zip" else "demo"
    first, _ = run(source, "--manifest", disk.root / "m.csv")
    assert run(disk.root / "m.csv")[0]["counts"] == first["counts"]


def test_an_ambiguous_folder_is_corrected_through_its_manifest(disk):
    files = disk.fill("set/{d}/{d}_{c}/{i}.png", "ab")
    with pytest.raises(DataError, match=r"--manifest=FILE\.csv"):
        run(disk.root / "set")
    file = disk.root / "m.csv"
    assert (
        "Cannot tell domains from classes"
        in run(disk.root / "set", "--manifest", file)[0]["problems"][0]["reason"]
    )
    with file.open(newline="") as opened:
        header, *rows = csv.reader(opened)
    assert (header, [row[0] for row in rows]) == (
        ["path", "label", "domain", "split", "group"],
        list(files.values()),
    )
    write_table(
        disk, "m.csv", ",".join(header), [(path, c, d, "", d + str(i)) for (d, c, i), path in files.items()]
    )
    result, _ = run(file)
    assert (result["counts"], result["groups"]) == ({d: dict(cat=5, dog=5) for d in "ab"}, 10)
    with pytest.raises(StorageError, match="--overwrite"):
        run(disk.root / "set", "--manifest", file)


def test_a_group_is_made_of_several_columns(disk):
    rows = [(path, c, d, i // 3) for (d, c, i), path in disk.fill(FLAT, "ab").items()]
    table = write_table(disk, "t.csv", "path,label,Farm,animal", rows)
    assert read(table, group_column="{farm}_{animal}").distinct("group") == ["a_0", "a_1", "b_0", "b_1"]
    with pytest.raises(DataError, match="no column 'barn'"):
        read(table, group_column="{barn}_{animal}")


@pytest.mark.parametrize("given", ["", "truth.csv"])
def test_groups_come_from_a_second_table(disk, cameras, given):
    disk.write("set/truth.csv", lines("img{i},{label}", "image,label\n"))
    disk.write("set/meta.csv", lines("img{i},arm,L{half}", "image,body_part,lesion_id\n"))
    manifest = read(cameras / given)
    assert (by_name(manifest), len(manifest.distinct("group"))) == (TRUTH, 6)
    assert not any("not used" in problem.reason for problem in manifest.problems)


@pytest.mark.parametrize("given", ["", "media.csv"])
def test_tables_are_joined_by_an_id(disk, cameras, given):
    disk.write("set/media.csv", lines("m{i},d{half},images/{path}", "mediaID,visit,filePath\n"))
    observations = lines("o{i},d{half},m{i},{label}", "observationID,visit,mediaID,name\n")
    disk.write("set/observations.csv", observations + "o12,d0,m0,cat\no13,d0,m1,cat\n")
    disk.write("set/visits.csv", "visit,patient\n" + "".join(f"d{i},P{i // 2}\n" for i in range(6)))
    manifest = read(cameras / given, label_column="name")
    assert by_name(manifest) == {name: label for name, label in TRUTH.items() if name != "img1.png"}
    assert manifest.distinct("group") == ["P0", "P1", "P2"]
    with pytest.raises(DataError, match=r"which column is the label.*observationID, name"):
        read(cameras / given)


@pytest.mark.parametrize(
    "names", [["result"], ["train_annotations", "cis_val_annotations", "cis_test_annotations"]]
)
def test_coco_files_label_the_images_beside_them(disk, cameras, names):
    for k, name in enumerate(names):
        content = coco()
        content |= {key: content[key][k :: len(names)] for key in ("images", "annotations")}
        disk.write(f"set/{name}.json", json.dumps(content))
    assert by_name(read(cameras)) == TRUTH


def test_synsets_name_numbered_labels(disk, cameras):
    disk.write("set/train.txt", lines("{name} {n}"))
    disk.write("set/synsets.txt", "cat\ndog\nfox\n")
    assert by_name(read(cameras)) == TRUTH


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.txt", lines("copied images/{path} ok")),
        ("run.txt", lines("2024-05-01 10:00:{i:02} INFO read {name} in {i} ms")),
        ("upload_log.csv", lines("{i},{name},done", "n,file,status\n")),
        (
            "todo.txt",
            "".join(f"Look again at {os.path.basename(path)}, please\n" for path in list(SHOWN)[:5]),
        ),
    ],
    ids=lambda value: value[:8],
)
def test_a_log_does_not_stop_the_folders(disk, cameras, name, text):
    disk.write(f"set/{name}", text)
    for path in (cameras, cameras / "images"):
        assert read(path).distinct("label") == ["cam_a", "cam_b"]


def test_official_takes_a_missing_validation_part_from_training(disk):
    disk.fill("set/{d}/train/{c}/clip{d}{c}{i}_frame0.png", "ab")
    disk.fill("set/{d}/test/{c}/{i}.png", "ab", each=9)
    for name in list((disk.root / "set").glob("*/train/*/*")):
        disk.write(str(name).replace("frame0", "frame1"))
    sources = load_data(disk.root / "set", protocol="official").sources
    assert [len(each) for each in (*sources.train, *sources.validation)] == [16, 16, 4, 4]
    assert all("/train/" in each.path(i) for each in sources.validation for i in range(4))
    assert set(sources.train[0].groups).isdisjoint(sources.validation[0].groups)
