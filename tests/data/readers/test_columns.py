"""Tables whose columns, split values or encoding need saying, and what is printed about them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from dgjax.config import Text, load_config
from dgjax.data import load_data, load_images
from dgjax.errors import ConfigError, DataError
from tests.data.test_data_verb import run

FLAT = "images/{d}_{c}_{i}.png"


def write_table(disk, name, header, rows):
    return disk.write(name, "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def birds(disk):
    """Waterbirds' layout: the folders are species, and the table's `y` is the class."""
    files = disk.fill("birds/{c}/{d}{i}.png", domains="01", classes=("gull", "tern", "wren"), each=3)
    rows = [(n, f"{c}/{d}{i}.png", int(c != "wren"), i, d, "/bg/1.jpg") for n, (d, c, i) in enumerate(files)]
    write_table(disk, "birds/metadata.csv", "img_id,img_filename,y,split,place,place_filename", rows)
    return disk.root / "birds", files


def test_a_table_of_unknown_columns_is_asked_about(disk):
    path, _ = birds(disk)
    for given in (path, path / "metadata.csv"):
        with pytest.raises(
            DataError, match=r"is the path\. Its columns are img_id, img_filename, y.*--path-c"
        ):
            load_images(given)
    result, _ = run(path, "--label-column=none")
    assert result["classes"] == ["gull", "tern", "wren"]
    assert result["problems"][0]["path"] == str(path / "metadata.csv")


def test_named_columns_and_split_codes(disk):
    path, files = birds(disk)
    flags = dict(root=path, path_column="img_filename", domain_column="place", protocol="official")
    with pytest.raises(DataError, match="split_names"):
        load_data(**flags)
    flags["split_names"] = "0=train,1=val,2=skip"
    data = load_config("configs/folder.py", {f"data.{k}": Text(v) for k, v in flags.items()}).data()
    for part, code in ((data.sources.train, 0), (data.sources.validation, 1)):
        expected = [(d, str(int(c != "wren")), disk.picture((d, c, i))) for d, c, i in files if i == code]
        assert disk.labelled(part) == sorted(expected)
    assert data.record["counts"] == {"0": 6, "1": 6}


def test_what_was_used_and_left_out_is_printed(disk):
    result, lines = run(birds(disk)[0], "--path-column=img_filename")
    assert "Columns: path from 'img_filename', label from 'y', split from 'split'" in lines
    assert any(line.startswith("Columns not used: 'img_id', 'place', 'place_filename'") for line in lines)
    assert "the folders (gull, tern, wren) do not" in result["problems"][1]["reason"]
    assert "'0' (6 rows), '1' (6 rows), '2' (6 rows) are not taken" in result["problems"][0]["reason"]


def test_paths_built_from_columns(disk):
    """Camelyon17's metadata has no column of paths."""
    files = disk.fill("patches/patient_00{d}/x_{c}_y_{i}.png", domains="12", classes="01")
    write_table(
        disk, "metadata.csv", ",patient,x,y,tumor,center", [(0, f"00{d}", c, i, c, d) for d, c, i in files]
    )
    with pytest.raises(DataError, match="Its columns are patient, x, y, tumor, center"):
        load_images(disk.root)
    named = dict(label_column="tumor", domain_column="center")
    sets = load_images(disk.root, path_column="patches/patient_{patient}/x_{x}_y_{y}.png", **named)
    assert disk.labelled(sets) == disk.expected(files)


def test_the_split_names_of_wilds(disk, warned):
    files = disk.fill(FLAT, domains="a")
    names = ["train", "id_val", "val", "id_test", "test"]
    file = write_table(
        disk, "t.csv", "filename,y,split", [(n, c, names[i]) for (_, c, i), n in files.items()]
    )
    data = load_data(file, protocol="official", target="test")
    parts = (*data.sources.train, *data.sources.validation, data.target)
    assert [{part.path(i)[-5] for i in range(len(part))} for part in parts] == [{"0"}, {"1", "2"}, {"4"}]
    assert (sum(data.record["counts"].values()), warned) == (8, [])


def test_a_parquet_file_is_read_by_the_columns_that_are_named(disk):
    keys = [(d, c, i) for d in "ab" for c in ("cat", "dog") for i in range(2)]
    columns = dict(
        image=[disk.picture(key) for key in keys], lab=[k[0] for k in keys], dx=[k[1] for k in keys]
    )
    pyarrow.parquet.write_table(pyarrow.table(columns), file := disk.root / "set.parquet")
    assert load_images(file, label_column="lab")[0].classes == ("a", "b")
    assert disk.labelled(load_images(file, label_column="dx", domain_column="lab")) == disk.expected(keys)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(label_column="dx"), DataError, "no column 'dx'. Its columns are path, label"),
        (dict(path_column="{folder}/{path}"), DataError, "no column 'folder'"),
        (dict(split_names="0=train"), DataError, "which column is the split"),
        (dict(split_names="0=trian"), ConfigError, "VALUE=PART"),
        (dict(encoding="hex"), ConfigError, "Unknown encoding"),
        (dict(encoding="ascii"), DataError, "is not ascii text"),
        (dict(group_column=3), ConfigError, "must be text"),
    ],
)
def test_options_that_do_not_fit(disk, options, error, message):
    disk.write("x.png")
    with pytest.raises(error, match=message):
        load_images(disk.write("t.csv", "path,label\nx.png,é\n"), **options)


def test_a_column_cannot_be_named_without_a_table(disk):
    disk.fill()
    with pytest.raises(DataError, match="group_column would do nothing"):
        load_data(disk.root, group_column="patient")


@pytest.mark.parametrize("label", ["0,lab", "cat,lab", "cat; lab", "0 lab", "cat\tlab"])
@pytest.mark.parametrize("gap", [" ", "\t"])
def test_a_column_added_to_a_list_does_not_join_the_label(disk, gap, label):
    disk.write("x.png")
    with pytest.raises(DataError, match="line 1: cannot tell which"):
        load_images(disk.write("t.txt", f"x.png{gap}{label}\n"))


def test_a_label_with_a_comma(disk):
    disk.write("a, b/x.png"), disk.write("y.png")
    assert load_images(disk.write("t.txt", 'a, b/x.png a, b\ny.png "c,d"'))[0].classes == ("a, b", "c,d")


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (("bar", "café"), "cp1252"),
        (("不良品", "良品"), "cp932"),
        (("狗", "猫"), "gbk"),
        (("кошка", "собака"), "cp1251"),
        (("кошка", "собака"), "utf-16-le"),  # which is valid UTF-8
    ],
)
def test_an_encoding_is_never_guessed(disk, labels, encoding):
    disk.write("x.png"), disk.write("y.png")
    file = disk.write("t.csv", "path,label\nx.png,{}\ny.png,{}".format(*labels).encode(encoding))
    for path in (file, disk.root):
        with pytest.raises(DataError, match=f"t.csv is not utf-8 text.*--encoding.*{encoding}"):
            load_images(path)
        assert load_images(path, encoding=encoding)[0].classes == labels


@pytest.mark.parametrize("line", ['{"file_name": "x.png", "label": [1, 2]}', '{"file_name": "x.png"', "[1]"])
def test_faulty_json_lines(disk, line):
    disk.write("x.png")
    with pytest.raises(DataError, match="line 2"):
        load_images(disk.write("t.jsonl", json.dumps(dict(file_name="x.png", label=1)) + f"\n{line}\n"))


def test_merged_spellings_are_announced(disk, warned):
    files = disk.fill(FLAT, domains="ab")
    rows = [(name, c, "a " if (d, i) == ("a", 0) else d) for (d, c, i), name in files.items()]
    assert disk.labelled(load_images(write_table(disk, "t.csv", "path,label,domain", rows))) == disk.expected(
        files
    )
    disk.fill(domains=["a", "a ", "b"])
    assert [len(images) for images in load_images(disk.root / "set")] == [20, 10]
    assert ["'a' and 'a ' are taken as one domain" in message for message in warned] == [True, True]
