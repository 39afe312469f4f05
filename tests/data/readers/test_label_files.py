"""Folders give the classes only if nothing among or beside the images looks like their labels."""

import collections
import json
import os
import shutil
import zipfile

import pytest

from dgjax.data.checking import opening
from dgjax.data.request import Request
from dgjax.errors import DataError
from tests.data.readers.test_columns import write_table

ANIMALS = ("cat", "dog", "fox")
# Twelve images from two cameras, and what each shows.
SHOWN = {f"cam_{'ab'[i % 2]}/img{i}.png": ANIMALS[i % 3] for i in range(12)}
TRUTH = {os.path.basename(path): label for path, label in SHOWN.items()}


def read(path, lists="", **options):
    return opening.read(path, Request(lists=lists, **options))


def labelled_rows(manifest):
    return [row for row in manifest.table.to_pylist() if row["label"] and not row["fault"]]


def faults(manifest):
    return [fault.partition(" (")[0] for fault in manifest["fault"].to_pylist() if fault]


def by_name(manifest, field="label"):
    return {os.path.basename(row["path"]): row[field] for row in labelled_rows(manifest)}


def lines(pattern, start=""):
    cells = (
        dict(path=path, name=os.path.basename(path), label=label, i=i, n=i % 3, half=i // 2)
        for i, (path, label) in enumerate(SHOWN.items())
    )
    return start + "".join(pattern.format(**own) + "\n" for own in cells)


def coco(**keys):
    images = [
        dict(id=i, file_name=path) | {key: value(i) for key, value in keys.items()}
        for i, path in enumerate(SHOWN)
    ]
    annotations = [dict(image_id=i, category_id=i % 3) for i in range(12)]
    categories = [dict(id=i, name=name) for i, name in enumerate(ANIMALS)]
    return dict(images=images, annotations=annotations, categories=categories)


def sidecars(folder, suffix, pattern):
    return {f"{folder}/{path[:-4]}{suffix}": pattern.format(label) for path, label in SHOWN.items()}


LABEL_FILES = {
    "cvat": {"task.xml": lines('<image name="{path}"><tag label="{label}"/></image>')},
    "studio": {"export.json": lines('{{"image": "\\/data\\/upload\\/1\\/0a1b2c3d-{name}", "v": "{label}"}}')},
    "mapping": {"gt.json": json.dumps({name: ANIMALS.index(label) for name, label in TRUTH.items()})},
    "yaml": {"gt.yaml": lines("- file: {path}\n  animal: {label}")},
    "json lines": {"out.jsonl": lines('{{"ref": "s3://bucket/images/{path}", "animal": "{label}"}}')},
    "ids": {"train.csv": lines("img{i},{label},x", "picture,dx,dx_type\n")},
    "numbers": {"t.csv": lines("{path},{n},64", "path,class_index,width\n")},
    "domains": {"t.csv": lines("{path},{n}", "path,site\n")},
    "two columns": {"t.csv": lines("{path},{label}", "path,quality\n")},
    "lesions": {"t.csv": lines("{path},{label}", "path,lesion\n")},
    "label first": {"gt.txt": lines("{label} {path}")},
    "list of ids": {"trainval.txt": lines("img{i} {n} 1")},
    "webdataset": sidecars("images", ".cls", "{}"),
    "in a folder of its own": {"export/result.json": json.dumps(SHOWN)},
    "boxes": {"train.txt": lines("{path} 1,2,3,4,{n}")},
    "yolo": sidecars("labels", ".txt", "0 0.5 0.5 0.1 0.1"),
    "voc": sidecars("Annotations", ".xml", "<annotation><object><name>{}</name></object></annotation>"),
    "labelme": sidecars("images", ".json", '{{"shapes": [{{"label": "{}"}}]}}'),
    "matlab": {"imagelabels.mat": "MATLAB 5.0"},
}


@pytest.mark.parametrize("tool", LABEL_FILES)
def test_unread_labels_stop_the_folders(disk, cameras, tool):
    for name, text in LABEL_FILES[tool].items():
        disk.write(f"set/{name}", text)
    whole = shutil.make_archive(str(disk.root / "set"), "zip", cameras)
    images = shutil.make_archive(str(cameras / "images"), "zip", cameras / "images")
    for path in (
        cameras,
        cameras / "images",
        whole,
        *([] if tool in ("labelme", "webdataset") else [images]),
    ):
        with pytest.raises(DataError, match=r"(?s)cam_a, cam_b.*--label-column=none") as refusal:
            read(path)
        assert any(name in str(refusal.value) for name in LABEL_FILES[tool])
        assert set(by_name(read(path, label_column="none")).values()) == {"cam_a", "cam_b"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", lines("{i},{label},1", "id,dx,sure\n")),
        ("labels.json", json.dumps(list(TRUTH.values()))),
    ],
    ids=["by number", "in order"],
)
def test_labels_that_name_no_file_stop_the_folders(disk, name, text):
    for path in SHOWN:
        disk.write(path.replace("img", ""))
    disk.write(name, text)
    with pytest.raises(DataError, match=f"{name}: .*--label-column=none"):
        read(disk.root)


def test_labels_beside_an_archive_for_each_camera(disk, cameras):
    for camera in ("cam_a", "cam_b"):
        shutil.make_archive(str(disk.root / "zips" / camera), "zip", cameras / "images" / camera)
    file = disk.write("zips/task.xml", LABEL_FILES["cvat"]["task.xml"])
    with pytest.raises(DataError, match=r"task\.xml"):
        read(disk.root / "zips")
    file.unlink()
    disk.write("zips/labels.csv", lines("{path},{label}", "path,label\n"))
    assert by_name(read(disk.root / "zips")) == TRUTH


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("README.txt", lines("{path} shows a {label}")),
        ("LICENSE.txt", "Free, for any use"),
        ("sums.txt", lines("0123456789abcdef0123456789abcdef  {path}")),
        ("files.txt", lines("{path}")),
        ("split.json", json.dumps(dict(train=list(SHOWN)[:8], test=list(SHOWN)[8:]))),
        ("sizes.csv", lines("{path},{i}", "path,width\n")),
        ("sources.csv", lines("{path},Ann,CC0,http://example.org/{i}", "file,author,license,url\n")),
        ("labels.txt", "cam_a\ncam_b\n"),
        ("label_map.json", '{"0": "cam_a", "1": "cam_b"}'),
        ("todo.csv", lines("{path},", "path,label\n")),
        ("labels.csv", lines("{path},{label},0.9,0", "path,label,probability,abstain\n")),
        ("rows.csv", lines("{path},a,cat,{label},0.9", "path,domain,label,predicted,probability\n")),
        ("out.txt", lines("{path}\t{label} 0.912")),
        (
            "out.json",
            json.dumps([dict(path=p, label=c, probability=0.9) for p, c in SHOWN.items()], indent=1),
        ),
    ],
    ids=lambda value: value if len(value) < 16 and "\n" not in value else "",
)
def test_harmless_files_do_not_stop_the_folders(disk, cameras, name, text):
    for place in ("set", "set/images"):
        disk.write(f"{place}/{name}", text)
        for path in (cameras, cameras / "images"):
            assert by_name(read(path)) == {path[6:]: path[:5] for path in SHOWN}


def test_captions_and_the_labels_of_a_neighbour_do_not_stop_the_folders(disk):
    for name in disk.fill(domains="ab").values():
        disk.write(name.replace(".png", ".txt"), "a small animal on a lawn")
    others = disk.fill("other/{d}/{c}/{i}.png", domains="ab")
    write_table(
        disk, "labels.csv", "path,label,patient", [(name, i, i) for (_, _, i), name in others.items()]
    )
    assert {(row["label"], row["group"]) for row in labelled_rows(read(disk.root / "set"))} == {
        ("cat", ""),
        ("dog", ""),
    }


@pytest.mark.parametrize("where", ["set/t.csv", "t.csv"])
def test_a_table_must_agree_with_folders_of_domains_and_classes(disk, where):
    files = disk.fill(domains="ab")
    for spell in (str, str.upper, "cat dog".index, lambda name: name + "s"):
        write_table(disk, where, "path,label", [(n, spell(c)) for (_, c, _), n in files.items()])
        assert read(disk.root / "set").distinct("label") == ["cat", "dog"]
    write_table(disk, where, "path,label", [(n, c if i else "dog") for (_, c, i), n in files.items()])
    with pytest.raises(DataError, match=r"t\.csv: it labels 2 images otherwise .*a/cat/0\.png is 'dog'"):
        read(disk.root / "set")


def test_camera_traps(disk, cameras):
    content = coco(location=lambda i: i % 2, seq_id=lambda i: f"s{i % 4}")
    disk.write("set/traps.json", json.dumps(content))
    manifest = read(cameras)
    assert by_name(manifest) == TRUTH
    assert {(row["domain"], row["group"]) for row in labelled_rows(manifest)} == {
        (str(i % 2), f"s{i}") for i in range(4)
    }
    content["annotations"] += [dict(image_id=0, category_id=0), dict(image_id=1, category_id=0)]
    disk.write("set/traps.json", json.dumps(content))
    assert faults(read(cameras)) == ["several labels: cat, dog"] and "img1.png" not in by_name(read(cameras))


@pytest.mark.parametrize(
    "path",
    [
        "/data/local-files/?d=images%2F{path}",
        "http://localhost:8080/data/local-files/?d=images/{path}",
        "/data/upload/7/0a1b2c3d-{name}",
        "https://example.org/bucket/%69mages/{path}?signature=1",
        "{name}",
        "img{i}",
    ],
)
def test_paths_as_labelling_tools_write_them(disk, cameras, path):
    disk.write("set/export.csv", lines("{i}," + path + ",{label}", "id,image,choice\n"))
    assert by_name(read(cameras, label_column="choice")) == TRUTH


@pytest.mark.parametrize(("off", "on"), [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("", "1")])
def test_one_hot_columns(disk, cameras, off, on):
    rows = [[path, *(on if label == name else off for name in ANIMALS), "a"] for path, label in SHOWN.items()]
    rows[0][1:4] = [on, on, off]
    rows[1][1:4] = [off, off, off]
    write_table(disk, "set/t.csv", "filename, cat, dog, fox,site", rows)
    manifest = read(cameras)
    assert by_name(manifest) == dict(list(TRUTH.items())[2:])
    assert faults(manifest) == ["several labels: cat, dog", "no label"]


@pytest.mark.parametrize("cell", ["n/a", "0.5", "2"])
def test_a_one_hot_cell_that_is_neither_0_nor_1_is_named(disk, cameras, cell):
    rows = [[path, *(int(label == name) for name in ANIMALS)] for path, label in SHOWN.items()]
    rows[2][1] = cell
    with pytest.raises(DataError, match=f"line 4: cat is '{cell}'"):
        read(write_table(disk, "set/t.csv", "filename,cat,dog,fox", rows))


def test_flags_beside_an_unknown_label_are_not_one_hot(disk, cameras):
    rows = [(path, label, i % 2, 1 - i % 2) for i, (path, label) in enumerate(SHOWN.items())]
    with pytest.raises(DataError, match="which column is the label"):
        read(write_table(disk, "set/t.csv", "path,dx,day,night", rows))


@pytest.mark.parametrize(
    "cell", ['"{""choices"": [""cat"", ""dog""]}"', "\"['cat', 'dog']\"", "cat|dog", '"dog, cat"']
)
def test_several_labels_never_become_a_class(disk, cameras, cell):
    text = lines("{path},{label}", "path,label\n").replace(",cat", f",{cell}", 1).replace(",fox", ",['fox']")
    manifest = read(disk.write("set/t.csv", text))
    assert collections.Counter(by_name(manifest).values()) == dict(cat=3, dog=4, fox=4)
    assert [fault[:14] for fault in faults(manifest)] == ["several labels"]


def test_a_line_break_matters_only_in_a_cell_that_is_used(disk, cameras):
    text = lines('{path},{label},"one\ntwo"', "path,label,notes\n")
    assert by_name(read(disk.write("set/t.csv", text))) == TRUTH
    with pytest.raises(DataError, match="line 4: the label holds a line break"):
        read(disk.write("set/t.csv", text.replace("dog", '"dog\nunsure"')))


def write_workbook(file, rows):
    """The smallest OpenDocument spreadsheet."""

    def cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(file, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f'<body><table:table table:name="One">{body}</table:table></body>')


def test_a_workbook_is_a_table(disk, cameras):
    rows = [(path, label, i // 2) for i, (path, label) in enumerate(SHOWN.items())]
    write_workbook(cameras / "labels.ods", [["Study, 2024"], ["File", "Class", "Patient No."], *rows])
    for path in (cameras, cameras / "labels.ods"):
        assert by_name(read(path)) == TRUTH
        assert by_name(read(path), "group")["img5.png"] == "2"
    (cameras / "labels.ods").unlink()
    disk.write("set/labels.xlsx", "<html>")
    for path in (cameras, cameras / "labels.xlsx"):
        with pytest.raises(DataError, match=r"labels\.xlsx as a workbook"):
            read(path)


@pytest.mark.parametrize("name", ["IM{}.dcm", "IM{}", "1.2.840.{}"])
def test_dicom_files_are_named_as_such(disk, name):
    for i, label in enumerate(ANIMALS):
        disk.write(f"a/{label}/{name.format(i)}", bytes(128) + b"DICM")
    with pytest.raises(DataError, match=r"holds DICOM files.*Convert"):
        read(disk.root)


@pytest.mark.parametrize("header", ["patient", "Patient ID", "subject_id", "CaseNo", "lesion_id", "id-slide"])
def test_usual_names_of_groups(disk, cameras, header):
    file = disk.write("set/t.csv", lines("{path},{label},p{half}", f"path,label,{header}\n"))
    assert by_name(read(file), "group") == {f"img{i}.png": f"p{i // 2}" for i in range(12)}
    assert read(file, group_column="none").distinct("group") == []


@pytest.mark.parametrize("where", ["set/t.csv", "set/images/t.csv"])
@pytest.mark.parametrize("path", ["{path}", "img{i}", "C:\\study\\images\\{path}"])
def test_groups_reach_images_that_folders_or_lists_label(disk, cameras, where, path):
    disk.write(where, lines(path + ",p{half},40", "image,patient_id,age\n"))
    expected = {f"img{i}.png": f"p{i // 2}" for i in range(12)}
    assert by_name(read(cameras / "images"), "group") == expected
    assert by_name(read(cameras / "images", group_column="patient_id"), "group") == expected
    assert by_name(read(cameras, lists=disk.write("all.txt", lines("{path} {label}"))), "group") == expected


def test_a_blank_group(disk, cameras):
    cells = ["P1,l1", "p1,l2", ",l3", "nan,l3", ",", ","]
    rows = [(path, label, own) for (path, label), own in zip(SHOWN.items(), cells, strict=False)]
    manifest = read(write_table(disk, "set/t.csv", "path,label,patient,lesion", rows))
    assert manifest["group"].to_pylist() == ["P1", "P1", "lesion l3", "lesion l3", "", ""]
    assert "no group is given for 2 images" in manifest.problems[-1].reason


def test_a_group_that_could_be_either_images_is_refused(disk):
    files = disk.fill(domains="ab")
    write_table(disk, "set/t.csv", "file,patient", [(f"{i}.png", i) for _, _, i in files])
    with pytest.raises(DataError, match=r"0\.png may be a/cat/0\.png or .*--group-column=none"):
        read(disk.root / "set")
