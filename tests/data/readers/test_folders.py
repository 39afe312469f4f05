import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dgjax.data import find_images, load_images
from dgjax.data.names import class_key, part_of
from dgjax.errors import DataError

PATTERNS = [
    "{d}/{c}/{i}.png",
    "Set/kfold/{d}/{c}/{i}.PNG",
    "{d}/{part}/{c}/{i}.jpg",
    "{part}/{d}/{c}/{i}.png",
    "{d}/{c}/{part}/{i}.png",
    "{d}/images/{c}/{i}.png",
    "{d}/{d}/{c}/{i}",
    "{d}/{c}/images/{i}.png",
    "{d}/{c}/case {d}{c}{i}/scan.png",
]
JUNK = [
    ".DS_Store",
    "._0.png",
    "Thumbs.db",
    ".ipynb_checkpoints/0-checkpoint.png",
    "__MACOSX/x/0.png",
    "@eaDir/0.png/t.jpg",
]
NAMES = st.lists(
    st.from_regex(r"[a-cA-Cé猫0-2]([a-cé _&'()%#,-]{0,4}[a-c0-2])?", fullmatch=True).filter(
        lambda n: not part_of(n)
    ),
    min_size=6,
    max_size=6,
    unique_by=class_key,
)


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    names=NAMES,
    pattern=st.sampled_from(PATTERNS),
    junk=st.lists(st.sampled_from(JUNK), max_size=3),
    gap=st.booleans(),
)
def test_any_layout_of_any_names_gives_the_same_images(new_disk, names, pattern, junk, gap):
    disk = new_disk()
    files = disk.fill(pattern, names[:2], names[3:], each=3)
    files |= disk.fill(pattern, names[2:3], names[3 + gap :], each=3)
    for depth, name in enumerate(junk):
        disk.write(os.path.join(*next(iter(files.values())).split("/")[:-1][:depth], name))
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_class_called_train_is_not_a_split(disk, pattern):
    files = disk.fill(pattern, classes=("car", "train"), each=3)
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)


def test_a_domain_whose_only_class_is_train(disk):
    files = disk.fill(domains="ab", classes=("car", "train")) | disk.fill(domains="c", classes=("train",))
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)


def test_a_domain_called_test_stays_a_domain(disk):
    files = disk.fill(domains=("lab", "test", "field"))
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)


def test_classes_with_a_like_named_subfolder_are_not_domains(disk):
    disk.fill("{c}/{i}.png", domains="a")
    disk.fill("{c}/old/{i}.png", domains="b", each=1)
    (images,) = load_images(disk.root)
    assert (images.classes, len(images)) == (("cat", "dog"), 12)


def test_strays_are_left_out_and_named(disk, warned):
    files = disk.fill()
    for path in [
        "set/cover.png",
        "set/a/loose.png",
        "set/results/plots/loss.png",
        "set/misc/x.png",
        "figs/1.png",
    ]:
        disk.write(path)
    disk.write("set/a/cat/notes.txt", "not an image")
    assert disk.labelled(load_images(disk.root)) == disk.expected(files)
    assert all(name in warned[0] for name in ["cover.png", "loose.png", "loss.png", "x.png", "1.png"])


def test_spellings_of_a_class_are_one_class(disk):
    disk.fill(domains="ab", classes=("Alarm_Clock", "café"))
    disk.fill(domains="c", classes=("alarm clock", "cafe\u0301"))
    *_, last = load_images(disk.root)
    assert last.classes == ("Alarm_Clock", "café")
    assert last.read(0) == disk.picture(("c", "alarm clock", 0)) and last.labels[0] == 0


def test_signs_and_letters_stay_apart(disk):
    disk.fill(classes=("-1", "1", "a", "A"), each=1)
    if len(os.listdir(disk.root / "set/a")) < 4:
        pytest.skip("this file system ignores case")
    assert load_images(disk.root)[0].classes == ("-1", "1", "A", "a")


def test_links_are_followed_but_not_in_circles(disk):
    files = disk.fill(domains="ab") | disk.fill("elsewhere/{d}/{c}/{i}.png", domains="c")
    (disk.root / "set/c").symlink_to(disk.root / "elsewhere/c")
    (disk.root / "set/alias").symlink_to("a")
    (disk.root / "set/a/cat/up").symlink_to(disk.root)
    assert disk.labelled(load_images(disk.root / "set")) == disk.expected(files)
    (disk.root / "set/a/cat/gone.png").symlink_to("nowhere.png")
    with pytest.raises(DataError, match=r"gone\.png: the file does not exist"):
        load_images(disk.root / "set")


@pytest.mark.parametrize("classes", [("cat", "dog"), ("cat",)])
@pytest.mark.parametrize("path", ["set", "set/photo"])
def test_a_single_domain(disk, classes, path):
    files = disk.fill(domains=["photo"], classes=classes)
    assert disk.labelled(load_images(disk.root / path)) == disk.expected(files)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["{d}{c}{i}.png"], "not in class folders"),
        (["one/{d}/{c}/{i}.png", "two/{d}2/{c}/{i}.png"], "several data sets: one, two"),
        (["one/{d}/{c}/{i}.png", "two/{d}/{c}/{i}.png"], "more levels of folders"),
        (["{d}/{d}_{c}/{i}.png"], "Cannot tell domains from classes"),
    ],
)
def test_ambiguous_folders_are_refused(disk, patterns, message):
    for pattern in patterns:
        disk.fill(pattern, each=1)
    with pytest.raises(DataError, match=message):
        load_images(disk.root)


def test_find_images(disk):
    for path in ["in/b/2.JPG", "in/b/1", "in/a.png", "in/.hidden/x.png", "in/b/._1.png", "alone.txt"]:
        disk.write(path)
    disk.write("in/notes.txt", "text")
    found = find_images([disk.root / "alone.txt", disk.root / "in"])
    assert [os.path.relpath(path, disk.root) for path in found] == [
        "alone.txt",
        "in/a.png",
        "in/b/1",
        "in/b/2.JPG",
    ]
    with pytest.raises(DataError, match="missing does not exist"):
        find_images([disk.root / "in", disk.root / "missing"])
