"""Which images a list means, which tables count, and what their numbers stand for."""

import json

import pytest

from dgjax.data import load_data, load_images
from dgjax.errors import DataError
from tests.data.readers.test_columns import FLAT, write_table


@pytest.mark.parametrize("name", ["site_b.txt", "test.txt"])
@pytest.mark.parametrize(
    "pattern",
    ["{d}/{c}/{i}.png", "{d}/images/{c}/{i}.png", "{d}/train/{c}/{i}.png", "{d}/{c}{i}.png"],
)
@pytest.mark.parametrize("prefix", ["", "/data/office/"])
def test_missing_images_are_not_taken_from_another_domain(disk, name, pattern, prefix):
    files = disk.fill(f"images/{pattern}", domains=["site_a"], each=2)
    lines = [prefix + pattern.format(d="site_b", c=c, i=i) + f" {c}\n" for _, c, i in files]
    for chosen in (lines, lines[:2]):  # of one class, so that its folder could be dropped too
        with pytest.raises(DataError, match=r"site_b.*does not exist.*site_a.*may be another image"):
            load_images(disk.root / "images", lists=disk.write(name, "".join(chosen)))


def test_a_domain_that_is_mostly_missing_is_not_replaced(disk):
    files = disk.fill("images/{d}/{c}/{i}.png", domains="a")
    disk.write("images/b/cat/0.png")
    for prefix in ("b/", ""):
        file = disk.write("b.txt", "".join(f"{prefix}{c}/{i}.png {c}\n" for _, c, i in files))
        with pytest.raises(DataError, match=r"b/dog/, which does not exist|^9 files"):
            load_images(disk.root / "images", lists=file)


@pytest.mark.parametrize(("root", "prefix"), [("images/new", "/mnt/old/"), ("images", "")])
def test_images_found_under_another_name_are_reported(disk, warned, root, prefix):
    files = disk.fill("images/{d}/{c}/{i}.png", domains=["new"])
    file = disk.write("old.txt", "".join(f"{prefix}{c}/{i}.png {c}\n" for _, c, i in files))
    assert len(load_images(disk.root / root, lists=file)[0]) == 10
    assert "images/new" in warned[0]


@pytest.mark.parametrize("domains", [["set"], ["a", "b"]])
def test_metadata_in_split_folders(disk, domains):
    keys = [(d, c, i) for d in domains for c in ("cat", "dog") for i in range(4)]
    for domain in domains:
        for part, numbers in dict(train=(0, 1), val=(2, 3)).items():
            own = [key for key in keys if key[0] == domain and key[2] in numbers]
            for n, key in enumerate(own):  # the same names in every folder
                disk.write(f"top/{domain}/{part}/{n}.png", disk.picture(key))
            lines = [json.dumps(dict(file_name=f"{n}.png", label=key[1])) for n, key in enumerate(own)]
            disk.write(f"top/{domain}/{part}/metadata.jsonl", "\n".join(lines))
    sources = load_data(disk.root / ("top" if len(domains) > 1 else "top/set"), protocol="official").sources
    assert disk.labelled(sources.train) == disk.expected(key for key in keys if key[2] < 2)
    assert disk.labelled(sources.validation) == disk.expected(key for key in keys if key[2] >= 2)


def test_split_folders_are_not_classes(disk):
    disk.fill("{c}/{i}.png", domains="a", classes=("train", "test"))
    with pytest.raises(DataError, match=r"test, train in .* are a split"):
        load_images(disk.root)


@pytest.mark.parametrize("domains", [["set"], ["a", "b"]])
def test_a_table_labels_what_the_folders_do_not(disk, warned, domains):
    trained = disk.fill("top/{d}/train/{c}/{i}.png", domains, each=2)
    held = [(d, c, 9) for d, c, i in trained if i == 0]
    for domain in domains:
        for n, key in enumerate(key for key in held if key[0] == domain):
            disk.write(f"top/{domain}/val/v{n}.png", disk.picture(key))
        write_table(disk, f"top/{domain}/val.csv", "ImageId,Class", [("v0", "cat"), ("v1", "dog")])
    path = disk.root / ("top" if len(domains) > 1 else "top/set")
    sources = load_data(path, protocol="official").sources
    assert disk.labelled(sources.train) == disk.expected(trained)
    assert (disk.labelled(sources.validation), warned) == (disk.expected(held), [])
    for domain in domains:
        write_table(disk, f"top/{domain}/val.csv", "ImageId,Class", [("v0", 0), ("v1", 1)])
    with pytest.raises(DataError, match="classes cat, dog, and the table of the other images has 0, 1"):
        load_data(path)


def test_tables_that_are_not_the_truth_are_named_and_not_used(disk, warned):
    files = disk.fill(FLAT)
    disk.write("images/unlabelled.png")
    write_table(disk, "labels.csv", "path,label,domain", [(n, c, d) for (d, c, _), n in files.items()])
    write_table(disk, "sample_submission.csv", "path,label,domain", [("images/unlabelled.png", "cat", "a")])
    write_table(disk, "out.csv", "path,label,probability", [(n, "dog", 0.9) for n in files.values()])
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)
    assert all(
        text in warned[0] for text in ("submission.csv: not used", "out.csv: not used", "unlabelled.png")
    )
    write_table(disk, "old.csv", "path,label,domain", [(n, "dog", d) for (d, _, _), n in files.items()])
    with pytest.raises(DataError, match=r"labels.csv and .*old.csv: .* is both"):
        load_images(disk.root)


def write_lists(disk, files, numbers, name="{d}.txt"):
    for domain, own in numbers.items():
        lines = [f"{n} {own[c]}\n" for (d, c, _), n in files.items() if d == domain and c in own]
        disk.write(name.format(d=domain), "".join(lines))


def test_a_shifted_base_shows_even_if_a_class_is_missing(disk):
    files = disk.fill(FLAT, domains="ab", classes="xyz", each=1)
    write_lists(disk, files, dict(a=dict(x=0, y=1, z=2), b=dict(x=1, z=3)))
    with pytest.raises(DataError, match=r"a\.txt counts labels from 0 and .*b\.txt from 1"):
        load_images(disk.root)


def test_each_list_is_numbered_by_its_own_class_file(disk):
    files = disk.fill(FLAT, domains="ab")
    write_lists(disk, files, dict(a=dict(cat=0, dog=1), b=dict(cat=1, dog=0)), "{d}/list.txt")
    disk.write("a/classes.txt", "cat\ndog"), disk.write("b/classes.txt", "dog\ncat")
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)


def test_lists_that_number_their_folders_differently(disk):
    files = disk.fill(domains="ab")
    write_lists(disk, files, dict(a=dict(cat=0, dog=1), b=dict(cat=1, dog=0)), "lists/{d}.txt")
    assert disk.labelled(load_images(disk.root / "lists")) == disk.expected(files)
    write_lists(disk, disk.fill(FLAT, domains="c"), dict(c=dict(cat=0, dog=1)), "lists/{d}.txt")
    with pytest.raises(DataError, match=r"Label 0 is 'cat' in .*not every list has class folders"):
        load_images(disk.root / "lists")


@pytest.mark.parametrize("negative", [dict(x=-1, y=0), dict(x=-1, y=1), dict(x="-2.0", y="\u22121")])
def test_negative_labels_do_not_shift_a_domain(disk, negative):
    numbers = dict(a=dict(x=0, y=1), b=negative)
    files = disk.fill(domains="ab", classes="xy", each=1)
    write_lists(disk, files, numbers, "lists/{d}.txt")
    assert disk.labelled(load_images(disk.root / "lists")) == disk.expected(files)
    flat = disk.fill(FLAT, domains="ab", classes="xy", each=1)
    write_lists(disk, flat, numbers, "lists/{d}.txt")
    rows = [(name, numbers[d][c], d) for (d, c, _), name in flat.items()]
    for path in (disk.root / "lists", write_table(disk, "t.csv", "path,label,domain", rows)):
        with pytest.raises(DataError, match=r"counts labels from -\d and .* from 0"):
            load_images(path)
