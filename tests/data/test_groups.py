import sys

import pytest

from dgjax.data import load_data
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
    file, patient = patients(disk, lambda d, c, i: f"{'' if crossing else d}{c}{i // 2}")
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
    assert ["share 20 groups" in message for message in warned] == [True] * crossing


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
    assert load_data(disk.root / "out").sources.fingerprint == expected != load_data(file).sources.fingerprint
