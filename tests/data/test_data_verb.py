import argparse
import json
import sys

import pytest
from PIL import Image

from dgjax.cli import data
from dgjax.errors import ConfigError, DataError, StorageError


def run(*arguments):
    parser = argparse.ArgumentParser()
    data.add_arguments(parser)
    result, text = data.run(parser.parse_args(map(str, arguments)))
    return json.loads(json.dumps(result)), [" ".join(line.split()) for line in text.splitlines()]


def test_a_clean_set(disk):
    disk.fill("set/{d}/{part}/{c}/{i}.png", domains="ab", classes=("ant", "cat", "dog"))
    result, lines = run(disk.root)
    assert (result["domains"], result["classes"], result["problems"]) == (
        dict(a=15, b=15),
        ["ant", "cat", "dog"],
        [],
    )
    assert lines[1] == "Layout: folders, set/<domain>/<split>/<class>/<image>"
    assert lines[3:] == [
        "a b total",
        "ant 5 5 10",
        "cat 5 5 10",
        "dog 5 5 10",
        "total 15 15 30",
        "",
        "No problems.",
    ]


def test_problems_are_reported_not_raised(disk):
    disk.fill(domains="ab")
    disk.fill(domains="c", classes=("cat", "dogs"))
    bad = disk.write("set/a/cat/bad.jpg", "<html>")
    copy = disk.write("set/b/dog/copy.png", disk.picture(("a", "cat", 0)))
    result, lines = run(disk.root)
    assert result["domains"] == dict(a=10, b=11, c=10)
    reasons = {problem["path"]: problem["reason"] for problem in result["problems"]}
    assert "web page" in reasons[str(bad)]
    assert "a/cat/0.png, with two labels" in reasons[str(copy)]
    assert reasons["c"] == "has no images of 'dog'" and "--class-map=dogs=dog" in reasons["disk"]
    assert any(str(bad) in line for line in lines)


def test_a_set_with_nothing_usable(disk):
    disk.write("a/cat/0.png", b""), disk.write("b/cat/0.png", b"")
    assert run(disk.root)[0]["domains"] == dict(a=0, b=0)
    with pytest.raises(DataError, match="no usable image"):
        run(disk.root, "--sheet", disk.root / "sheet.png")


def test_the_sheet_has_classes_down_and_domains_across(disk):
    colours = {"a/cat": (255, 0, 0), "a/dog": (0, 255, 0), "b/cat": (0, 0, 255)}
    for folder, colour in colours.items():
        Image.new("RGB", (9, 9), colour).save(disk.write(f"set/{folder}/0.png"))
    run(disk.root / "set", "--sheet", disk.root / "sheet.png")
    with Image.open(disk.root / "sheet.png") as sheet:
        pixels = sheet.tobytes()
        (top, left), below, beside = (
            divmod(pixels.index(bytes(c) * 20 + bytes([220])) // 3, sheet.width) for c in colours.values()
        )
    assert below[0] > top and below[1] == left
    assert beside[0] == top and beside[1] > left
    with pytest.raises(ConfigError, match=r"\.png"):
        run(disk.root / "set", "--sheet", "sheet.docx")


@pytest.mark.skipif(sys.platform == "win32", reason="ArrayRecord has no Windows build")
def test_prepare_skips_only_when_told_to(disk):
    disk.fill()
    disk.write("set/a/cat/bad.jpg", b"")
    with pytest.raises(DataError, match="--skip-unreadable"):
        run(disk.root / "set", "--prepare", disk.root / "out")
    result, _ = run(disk.root / "set", "--prepare", disk.root / "out", "--skip-unreadable")
    assert run(disk.root / "out")[0]["fingerprint"] == result["fingerprint"]


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg", "sheet.pdf"])
def test_a_sheet_replaces_only_a_sheet_unless_told_to(disk, name):
    disk.fill(each=1)
    file = disk.write(name, "mine")
    with pytest.raises(StorageError, match="--overwrite"):
        run(disk.root / "set", "--sheet", file)
    assert file.read_text() == "mine"
    run(disk.root / "set", "--sheet", file, "--overwrite")
    run(disk.root / "set", "--sheet", file)


def test_a_sheet_never_replaces_an_image_that_a_table_names(disk):
    names = disk.fill(each=1)
    table = disk.write("t.csv", "path,label\n" + "".join(f"{n},{c}\n" for (_, c, _), n in names.items()))
    with pytest.raises(StorageError, match="an input"):
        run(table, "--sheet", disk.root / names["a", "cat", 0], "--overwrite")
