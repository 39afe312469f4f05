import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.model_selection import StratifiedShuffleSplit

from dgjax.data import Images, load_data, load_images
from dgjax.data.checking import index
from dgjax.data.readers import folders
from dgjax.data.splitting import splits
from dgjax.errors import ConfigError, DataError


def numbers(images):
    """Each image's place in a domain of five cats and five dogs."""
    return [5 * int(label) + int(images.path(i)[-5]) for i, label in enumerate(images.labels)]


def test_seed_hash_is_domainbeds():
    assert [splits.seed_hash(*pair) for pair in [(0, 0), (0, 1), (1, 0)]] == [
        894182419,
        1514274641,
        785910682,
    ]


def test_domainbed_split_index_for_index(disk):
    disk.fill()
    data = load_data(disk.root / "set", target="b", seed=np.int64(0))
    assert numbers(data.sources.validation[0]) == [2, 3]
    assert numbers(data.sources.train[0]) == [8, 1, 4, 5, 0, 9, 6, 7]
    order = list(range(10))
    np.random.RandomState(1514274641).shuffle(order)
    assert (numbers(data.target_holdouts[0]), numbers(data.target)) == (order[:2], order[2:])


def test_deepdg_split_is_stratified_and_scores_the_whole_target(disk):
    disk.fill()
    data = load_data(disk.root / "set", target="c", protocol="deepdg", seed=3)
    splitter = StratifiedShuffleSplit(2, test_size=0.2, train_size=0.8, random_state=3)
    train, validation = next(splitter.split(range(10), [0] * 5 + [1] * 5))
    assert (numbers(data.sources.train[1]), numbers(data.sources.validation[1])) == (
        list(train),
        list(validation),
    )
    assert (len(data.target), data.target_holdouts) == (10, ())


def test_deepdg_trains_on_a_classs_only_image():
    train, validation = splits.deepdg(np.array([0, 0, 1, 1, 2]), None, 0, 0)
    assert 4 in train
    assert sorted(validation // 2) == [0, 1]


def test_official_split_follows_split_folders(disk):
    disk.fill("set/{d}/{part}/{c}/{i}.png")
    data = load_data(disk.root / "set", target="c", protocol="official")
    assert (numbers(data.sources.validation[0]), len(data.sources.train[0]), len(data.target)) == (
        [3, 4, 8, 9],
        6,
        10,
    )


@pytest.mark.parametrize("protocol", ["domainbed", "deepdg"])
def test_a_domains_split_ignores_the_choice_of_the_others(disk, protocol):
    disk.fill()
    choices = [dict(target="a"), dict(target="a,b"), dict(sources=["c"]), {}]
    loaded = [load_data(disk.root / "set", protocol=protocol, **choice) for choice in choices]
    assert len({data.sources.train[-1].fingerprint for data in loaded}) == 1
    assert [data.sources.names for data in loaded] == [("b", "c"), ("c",), ("c",), ("a", "b", "c")]
    assert (loaded[1].target.name, len(loaded[1].target.labels), loaded[3].target) == (
        "a+b",
        16 if protocol == "domainbed" else 20,
        None,
    )
    assert disk.labelled([loaded[1].target]) == sorted(
        ("a+b", *rest) for _, *rest in disk.labelled(loaded[1].targets)
    )


def test_sources_know_nothing_of_the_target(disk, warned):
    disk.fill()
    before = load_data(disk.root / "set", target="a")
    shutil.rmtree(disk.root / "set/a")
    disk.fill(domains="a", classes=("Ant", "CAT", "DOG"))
    after = load_data(disk.root / "set", target="a")
    assert (after.sources.classes, after.sources.fingerprint) == (("cat", "dog"), before.sources.fingerprint)
    assert after.record["fingerprint"] != before.record["fingerprint"]
    assert after.target.classes == ("Ant", "cat", "dog")
    assert any("classes that no source has (Ant)" in message for message in warned)


@pytest.mark.parametrize("pattern", ["set/{d}/{c}/{i}.png", "set/{c}/{d}{i}.png"])
def test_fingerprints_follow_content_not_place(disk, pattern):
    names = disk.fill(pattern)
    first = load_data(disk.root / "set")
    copy = load_data(shutil.copytree(disk.root / "set", disk.root / "copy", copy_function=shutil.copy))
    assert (copy.sources.fingerprint, copy.record["fingerprint"]) == (
        first.sources.fingerprint,
        first.record["fingerprint"],
    )
    other_seed = load_data(disk.root / "set", seed=1)
    assert other_seed.record == json.loads(json.dumps(first.record))
    assert other_seed.sources.fingerprint != first.sources.fingerprint
    disk.write(names["a", "cat", 0], disk.picture("another"))
    assert load_data(disk.root / "set").sources.fingerprint != first.sources.fingerprint


def test_only_changed_files_are_read_again(disk, monkeypatch):
    disk.fill()
    file = disk.write("set/a/cat/0.bmp", disk.picture(0, "BMP"))
    before = load_data(disk.root / "set").record["fingerprint"]
    read, inspect = [], index._inspect
    monkeypatch.setattr(index, "_inspect", lambda store, name: read.append(name) or inspect(store, name))
    load_data(disk.root / "set")
    assert read == []
    status = file.stat()
    file.write_bytes(disk.picture(1, "BMP"))  # the same size and, below, the same time
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_data(disk.root / "set").record["fingerprint"] != before
    assert read == [str(file)]


@pytest.mark.parametrize("stamps_tell", [True, False])
def test_swapped_folders_stop_a_run_and_the_next_reads_them_afresh(disk, monkeypatch, stamps_tell):
    if not stamps_tell:  # files of one size, written within one tick of the clock
        monkeypatch.setattr(folders, "Store", functools.partial(folders.Store, stamp=lambda path: ""))
    disk.fill()
    before, folder = load_data(disk.root / "set", target="a").target, disk.root / "set/a"
    for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
        (folder / old).rename(folder / new)
    with pytest.raises(DataError, match=r"\d\.png has changed since"):
        before.read(0)
    after = load_data(disk.root / "set", target="a").target
    assert after.fingerprint != before.fingerprint and after.read(0)


def test_a_damaged_index_is_rebuilt(disk):
    disk.fill()
    before = load_data(disk.root / "set").record
    (file,) = (disk.root.parent / "cache/index").glob("*.npy")
    file.write_bytes(file.read_bytes()[:100])
    assert load_data(disk.root / "set").record == before


def test_unreadable_files_stop_a_run_until_they_are_skipped(disk, warned):
    disk.fill()
    disk.write("set/a/cat/empty.jpg", b"")
    disk.write("set/c/dog/cut.jpg", disk.picture(0, "JPEG", 64)[:1500])
    for _ in range(2):  # the second time from the index
        with pytest.raises(
            DataError, match=r"(?s)empty\.jpg: the file is empty.*cut\.jpg.*truncated.*skip_unreadable"
        ):
            load_data(disk.root / "set", target="c")
    for _ in range(2):
        data = load_data(disk.root / "set", target="c", skip_unreadable=True)
    assert (data.record["skipped"], data.record["counts"]) == (2, dict(a=10, b=10, c=10))
    assert len(warned) == 1
    assert load_data(disk.root / "set", sources="b").record["skipped"] == 0


def test_duplicates_are_counted_and_the_harmful_ones_told_of(disk, warned):
    disk.fill()
    disk.write("set/a/cat/again.png", disk.picture(("a", "cat", 1)))
    assert load_data(disk.root / "set", target="c").record["duplicates"] == 1
    assert warned == []
    disk.write("set/c/cat/leak.png", disk.picture(("a", "cat", 0)))
    disk.write("set/b/dog/muddle.png", disk.picture(("b", "cat", 0)))
    assert load_data(disk.root / "set", target="c").record["counts"] == dict(a=11, b=11, c=11)
    leak, muddle = warned
    assert "not scored" in leak and "leak.png" in leak and "muddle" not in leak
    assert "two labels" in muddle and "muddle.png" in muddle


def test_data_without_domains_is_one_source_and_may_be_tested_on_its_test_part(disk):
    disk.fill("set/train/{c}/{d}{i}.png", domains="ab")
    disk.fill("set/test/{c}/{d}{i}.png", domains="c")
    whole = load_data(disk.root / "set")
    assert (whole.sources.names, whole.sources.labelled_domains, len(whole.sources.train[0])) == (
        ("set",),
        False,
        16,
    )
    data = load_data(disk.root / "set", target="test", protocol="deepdg")
    assert (len(data.sources.train[0]), len(data.target)) == (16, 10)
    with pytest.raises(DataError, match="no domain labels"):
        load_data(disk.root / "set", target="cat")


@pytest.mark.parametrize("protocol", ["domainbed", "deepdg", "official_sizes"])
def test_a_sources_test_part_neither_trains_nor_validates(disk, warned, protocol):
    disk.fill("set/{d}/train/{c}/{i}.png", domains="ab")
    for domain, name in ("ax", "by", "cz"):
        disk.fill(f"set/{domain}/test/{{c}}/{{i}}.png", domains=name)
    sources = load_data(disk.root / "set", protocol=protocol).sources
    paths = [each.path(i) for each in (*sources.train, *sources.validation) for i in range(len(each))]
    assert len(paths) == 20 and all("/train/" in path for path in paths)
    assert sources.names == ("a", "b") and "c is not a source" in warned[-1]
    with pytest.raises(DataError, match="All of c is in the data's own test part"):
        load_data(disk.root / "set", sources="a,c", protocol=protocol)


def test_numbered_folders_come_in_numeric_order(disk):
    disk.fill(classes=("10", "9", "-1"))
    data = load_data(disk.root / "set", target="c")
    assert data.sources.classes == data.target.classes == ("-1", "9", "10")


def test_domains_are_matched_forgivingly(disk):
    disk.fill(domains=["Real World", "Zu\u0308rich", "x,y", "7"])
    data = load_data(root=disk.root / "set", target="real_world, zürich", sources=["x,y", 7])
    assert (data.target.name, data.sources.names) == ("Real World+Zürich", ("7", "x,y"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(target="d"), DataError, "Unknown domain 'd'.*a, b, c"),
        (dict(target="a,b,c"), ConfigError, "Leave one to train on"),
        (dict(target="a", sources="a,b"), ConfigError, "both a source and a target"),
        (dict(protocol="domainbad"), ConfigError, "Did you mean 'domainbed'"),
        (dict(protocol="official"), DataError, "data.lists"),
        (dict(resize="fit"), ConfigError, "squash, crop"),
        (dict(seed=-1), ConfigError, "seed must be"),
        (dict(image_size=0), ConfigError, "image_size must be"),
        (dict(skip_unreadable="False"), ConfigError, "True or False"),
    ],
)
def test_mistakes_name_their_cause(disk, options, error, message):
    disk.fill()
    with pytest.raises(error, match=message):
        load_data(disk.root / "set", **options)


def test_missing_or_too_little_data_is_explained(disk):
    with pytest.raises(DataError, match="Did you mean 'pacs'"):
        load_data("pcas")
    with pytest.raises(DataError, match="does not exist"):
        load_data("pacs", root=disk.root / "nowhere")
    with pytest.raises(ConfigError, match=r"data\.root"):
        load_data("")
    with pytest.raises(DataError, match="Found no images"):
        load_data(disk.root)
    disk.fill(each=2)
    with pytest.raises(DataError, match=r"4 images: 4 for training and 0 for validation.*at least 5"):
        load_data(disk.root / "set")


def test_a_file_that_vanishes_is_named(disk):
    disk.fill()
    images = load_images(disk.root / "set")[0]
    os.remove(images.path(3))
    with pytest.raises(DataError, match=r"3\.png any more"):
        images.read(3)


def test_sets_in_memory():
    images = Images.from_bytes("m", ["x", "y"], [b"0", b"1", b"2"], [1, 0, 1])
    taken = images.take([2, 1]).take(np.array([True, False]))
    assert (taken.read(0), taken.path(0), list(taken.labels), len(images.take([]))) == (b"2", "m/2", [1], 0)
    assert taken.fingerprint == Images.from_bytes("other", ["y"], [b"2"], [0]).fingerprint
    assert taken.fingerprint != Images.from_bytes("m", ["x"], [b"2"], [0]).fingerprint
    with pytest.raises(DataError, match="one label from 0 to 1"):
        Images.from_bytes("m", ["x", "y"], [b"0"], [2])


def test_importing_is_light():
    heavy = "{'jax', 'pyarrow', 'sklearn', 'tensorflow_datasets', 'matplotlib'}"
    code = f"import sys, dgjax.data; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_without_lists_the_lrdg_protocol_draws_the_official_sizes_and_says_so(folder):
    data = load_data(folder, target="d", protocol="lrdg")
    assert (data.sources.protocol, data.record["protocol"]) == ("official_sizes",) * 2
    assert [np.bincount(each.labels).tolist() for each in data.sources.validation] == [[1, 1, 1]] * 3
    assert [len(each) for each in (*data.sources.train, data.target)] == [27, 27, 27, 30]


def test_the_official_sizes_of_pacs():
    """Class counts of art_painting, whose lists hold 1,840 and 208 images."""
    labels = np.repeat(np.arange(7), [379, 255, 285, 184, 201, 295, 449])
    train, validation = splits.official_sizes(labels, labels, 0, 0)
    assert (len(train), len(validation), len({*train, *validation})) == (1840, 208, 2048)
