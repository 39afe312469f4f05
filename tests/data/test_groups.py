import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgjax.data import load_data
from dgjax.data.splitting import splits
from dgjax.errors import DataError
from tests.data.readers.test_columns import FLAT, write_table
from tests.data.test_data_verb import run


def patients(disk, name_of):
    """Three domains of 40 images. Returns their table, and each image's patient by its bytes."""
    files = disk.fill(FLAT, each=20)
    rows = [(n, c, d, name_of(d, c, i), "val" if i < 3 else "train") for (d, c, i), n in files.items()]
    file = write_table(disk, "t.csv", "path,label,domain,patient,split", rows)
    return file, {disk.picture(key): name_of(*key) for key in files}


def contents(sets):
    return [images.read(i) for images in sets for i in range(len(images))]


@pytest.mark.parametrize("protocol", ["domainbed", "deepdg"])
@pytest.mark.parametrize("crossing", [False, True])
def test_a_group_stays_on_one_side(disk, warned, protocol, crossing):
    file, patient = patients(disk, lambda d, c, i: f"{'' if crossing and d != 'c' else d}{c}{i // 2}")
    drawn = set()
    for seed in range(3):
        data = load_data(file, target="c", protocol=protocol, seed=seed, group_column="patient")
        for sides in ((data.sources.train, data.sources.validation), (data.targets, data.target_holdouts)):
            kept, held = ({patient[content] for content in contents(side)} for side in sides)
            assert kept.isdisjoint(held)
        assert [len(part) for part in (*data.sources.train, *data.sources.validation)] == [32, 32, 8, 8]
        assert protocol == "domainbed" or all(part.labels.sum() == 4 for part in data.sources.validation)
        drawn.add(data.sources.fingerprint)
    assert len(drawn) == 3
    assert warned == []


def test_a_domain_with_groups_of_its_own_splits_alike_for_every_target(disk):
    file, _ = patients(disk, lambda d, c, i: f"{d}{i % 7}")
    first, second = (load_data(file, target=name, group_column="patient").sources for name in "bc")
    assert contents(first.validation[:1]) == contents(second.validation[:1])


def test_two_groups_are_enough_and_one_is_not(disk):
    file, _ = patients(disk, lambda d, c, i: f"{d}{i % 2}")
    assert [len(part) for part in load_data(file, group_column="patient").sources.validation] == [20] * 3
    with pytest.raises(DataError, match="'a' has 1 group"):
        load_data(file, group_column="domain")


def test_an_official_split_that_divides_a_group_is_refused(disk):
    file, _ = patients(disk, lambda d, c, i: f"{d}{i // 2}")
    with pytest.raises(DataError, match="3 groups in both training and validation: a1, b1, c1"):
        load_data(file, protocol="official", group_column="patient")


def test_an_image_with_no_group_is_unusable(disk):
    file, _ = patients(disk, lambda d, c, i: i or "")
    with pytest.raises(DataError, match=r"a_cat_0.png: no group"):
        load_data(file, group_column="patient")


@pytest.mark.skipif(sys.platform == "win32", reason="ArrayRecord has no Windows build")
def test_a_prepared_set_keeps_its_groups(disk):
    file, _ = patients(disk, lambda d, c, i: f"{d}{i // 2}")
    run(file, "--group-column=patient", "--prepare", disk.root / "out")
    expected = load_data(file, group_column="patient").sources.fingerprint
    assert load_data(disk.root / "out").sources.fingerprint == expected
    assert expected != load_data(file, group_column="none").sources.fingerprint


def test_patients_with_one_image_each_are_split_as_the_protocol_splits_images(disk):
    file, _ = patients(disk, lambda d, c, i: f"{d}{c}{i}")
    assert load_data(file).sources.fingerprint == load_data(file, group_column="none").sources.fingerprint


def test_a_target_is_scored_without_the_patients_of_the_sources(disk, warned):
    file, patient = patients(disk, lambda d, c, i: f"p{i}" if i < 5 else f"{d}{i}")
    data = load_data(file, target="c")
    scored = {patient[content] for content in contents([*data.targets, *data.target_holdouts])}
    assert scored == {f"c{i}" for i in range(5, 20)}
    assert data.kept_out == {"c": 10}
    (message,) = warned
    assert "10 of the 40 images of target c are not scored" in message and "groups_per_domain" in message


def test_ids_that_restart_in_each_domain_are_refused_until_that_is_said(disk):
    file, _ = patients(disk, lambda d, c, i: i // 2)
    with pytest.raises(DataError, match=r"Nothing of target c .* share 10 groups.*data\.groups_per_domain"):
        load_data(file, target="c")
    data = load_data(file, target="c", protocol="deepdg", groups_per_domain=True)
    assert (len(data.target), data.kept_out, data.record["groups"]) == (40, {}, 30)


def test_the_data_verb_tells_of_groups_that_leak(disk):
    file, _ = patients(disk, lambda d, c, i: f"P{i % 3}")
    result, lines = run(file)
    assert result["groups"] == 3 and "'patient'" in result["layout"] and lines[0].endswith("3 groups")
    parts, domains = (problem["reason"] for problem in result["problems"])
    assert parts.startswith("all 3 groups are in both train and validation") and "P0, P1, P2" in parts
    assert domains.startswith("all 3 groups are in more than one domain")
    assert len(run(file, "--groups-per-domain")[0]["problems"]) == 1


def pictures(numbers):
    return np.array([np.random.default_rng(n).integers(0, 256, (6, 6, 3), np.uint8) for n in numbers])


def test_a_target_that_ties_two_source_patients_changes_nothing_in_training():
    """The target's patient 100 has a picture of each of the source's patients 0 and 1."""
    labels = np.arange(40) % 2
    domains = ["a"] * 20 + ["b"] * 20
    groups = [*np.arange(20) // 2, *[100] * 4, *range(101, 117)]
    plain, tied = (
        load_data(pictures(numbers), labels, domains, groups=groups, target="b")
        for numbers in (range(40), [*range(20), 0, 3, *range(22, 40)])
    )
    assert tied.sources.fingerprint == plain.sources.fingerprint
    assert tied.sources.train[0].groups.tolist() == plain.sources.train[0].groups.tolist()
    assert (plain.kept_out, tied.kept_out) == ({}, {"b": 4})


def test_a_blank_tile_ties_no_two_patients():
    images = pictures(range(40))
    images[::4] = 255
    sources = load_data(images, np.arange(40) % 2, groups=np.arange(40) // 4).sources
    assert [len(set(part[0].groups)) for part in (sources.train, sources.validation)] == [8, 2]


@pytest.mark.parametrize("protocol", ["domainbed", "deepdg", "official_sizes"])
def test_sources_that_are_copies_of_each_other_validate_on_unseen_pictures(protocol):
    images = pictures([*range(20)] * 3)
    sources = load_data(images, np.arange(60) % 2, np.arange(60) // 20, protocol=protocol).sources
    assert set(contents(sources.train)).isdisjoint(contents(sources.validation))
    assert [len(part) for part in sources.validation] == [2 if protocol == "official_sizes" else 4] * 3


def test_a_copy_in_an_official_split_does_not_validate(disk, warned):
    disk.fill("set/{d}/{part}/{c}/{i}.png")
    disk.write("set/b/val/cat/copy.png", disk.picture(("a", "cat", 0)))
    sources = load_data(disk.root / "set", protocol="official").sources
    assert [len(part) for part in sources.validation] == [4, 4, 4]
    assert "validation of b: 1 image" in warned[0]


def test_a_benchmark_keeps_its_protocol_whatever_it_repeats(disk, warned):
    domains = ["art_painting", "cartoon", "photo", "sketch"]
    disk.fill("set/{d}/test/{c}/{i}.png", domains, each=1)
    disk.fill("set/{d}/train/{c}/{i}.png", domains, each=4)  # whose first image repeats the test part's
    disk.write("set/sketch/train/cat/1.png", disk.picture(("photo", "cat", 1)))
    data = load_data(disk.root / "set", target="sketch")
    files = ["test/{}/0.png", *(f"train/{{}}/{i}.png" for i in range(4))]
    order = [f"{disk.root}/set/art_painting/{file.format(c)}" for c in ("cat", "dog") for file in files]
    train = data.sources.train[0]
    assert [order.index(train.path(i)) for i in range(len(train))] == [8, 1, 4, 5, 0, 9, 6, 7]
    assert (len(data.target), data.kept_out) == (8, {})
    assert any("the published protocol scores them" in message for message in warned)


ROWS = st.lists(st.tuples(st.sampled_from("pqrstuv"), st.sampled_from("xyz")), min_size=1)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=3), st.sampled_from(["domainbed", "deepdg"]))
def test_held_out_groups_are_whole_and_leave_every_class_to_train_on(domains, protocol):
    groups, classes = ([[row[field] for row in rows] for rows in domains] for field in (0, 1))
    positions = splits.hold_out_groups(groups, classes, splits.PROTOCOLS[protocol], 0)
    kept, held = (
        [rows[i] for rows, own in zip(domains, positions, strict=True) for i in own[side]] for side in (0, 1)
    )
    assert len(kept) + len(held) == sum(map(len, domains))
    assert {group for group, _ in kept}.isdisjoint(group for group, _ in held)
    assert {name for _, name in held} <= {name for _, name in kept}
