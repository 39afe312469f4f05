"""The class map, placeholders, and one class under two names."""

import numpy as np
import pytest

from dgjax.cli import options
from dgjax.config import load_config
from dgjax.data import class_map, load_data, load_images
from dgjax.errors import ConfigError, DataError
from tests.data.readers.test_columns import FLAT, write_table
from tests.data.test_data_verb import run

RENAMES = {"Grass": "grassland", "Dry, bare": "soil", "Other": ""}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("", 'Grass = grassland, "Dry, bare"=soil,Other='),
        ("map.txt", "# Aerial\nGrass=grassland\r\n\r\nDry, bare=soil\nOther=\n"),
        ("map.csv", '\ufeffold,new\nGrass,grassland\n"Dry, bare",soil\nOther,\n,\n'),
        ("map.csv", "From;To\nGrass;grassland\nDry, bare;soil\nOther;\n"),
        ("map.tsv", "Grass\tgrassland\nDry, bare\tsoil\nOther\t\n"),
        ("map.json", '{"Grass": "grassland", "Dry, bare": "soil", "Other": null}'),
    ],
)
def test_a_map_as_people_write_it(disk, name, text):
    assert class_map.parse(disk.write(name, text) if name else text) == RENAMES


@pytest.mark.parametrize("text", ["missing.csv", "a=b,c", "=b", "a=b=c", "a=b,a=c", 3])
def test_a_faulty_map_is_refused(text):
    with pytest.raises(ConfigError, match="class map"):
        class_map.parse(text)


def two_sets(disk, theirs):
    disk.fill(domains="a", classes=("field", "grassland", "resident"))
    disk.fill(domains="b", classes=theirs)
    return disk.root / "set"


def test_a_map_renames_merges_and_drops(disk):
    root = two_sets(disk, ("Fields", "Grass", "Meadow", "Other", "DenseResidential"))  # no name in common
    renames = "fields=field,Grass=grassland,Meadow=grassland,Other=,DenseResidential=resident"
    counts = run(root, f"--class-map={renames}")[0]["counts"]
    assert counts["b"] == dict(field=5, grassland=10, resident=5)
    _, overrides = options.split_overrides([f"--config.data.root={root}", "--class-map", renames])
    data = load_config("configs/folder.py", overrides).data()
    assert data.sources.classes == ("field", "grassland", "resident")
    assert (
        data.record["fingerprint"]
        == load_data(root, class_map=class_map.parse(renames)).record["fingerprint"]
    )
    with pytest.raises(DataError, match="Did you mean 'Other'"):
        load_data(root, class_map=renames.replace("Other", "Othr"))


def test_a_map_gives_what_renaming_the_folders_gives(disk):
    root = two_sets(disk, ("field", "zoo", "resident"))
    mapped = load_data(root, class_map={"zoo": "grassland"}).sources.fingerprint
    (root / "b/zoo").rename(root / "b/grassland")
    assert load_data(root).sources.fingerprint == mapped


@pytest.mark.parametrize(
    ("theirs", "suggested"),
    [
        (("field", "grassland", "DenseResidential"), "DenseResidential=resident"),
        (("field", "Pasture", "residents"), "Pasture=grassland,residents=resident"),
        (("Fields", "grass", "Residential"), "Fields=field,Residential=resident,grass=grassland"),
    ],
)
def test_one_class_under_two_names_stops_training_with_a_map_that_works(disk, theirs, suggested):
    root = two_sets(disk, theirs)
    with pytest.raises(DataError, match=f"--class-map={suggested}\\b"):
        load_data(root, target="b")
    assert load_data(root, target="b", class_map=suggested).target.classes == (
        "field",
        "grassland",
        "resident",
    )


def test_a_third_domain_with_other_names_for_all_classes_is_not_left_out(disk):
    disk.fill(domains="c", classes=("Fields", "Grasslands", "Residential"))
    with pytest.raises(DataError, match="Fields=field,Grasslands=grassland,Residential=resident"):
        load_data(two_sets(disk, ("field", "grassland", "resident")))


@pytest.mark.parametrize("keep", ["Pasture=Pasture", "none"])
def test_classes_that_do_differ_can_be_kept(disk, keep):
    assert (
        len(load_data(two_sets(disk, ("field", "Pasture", "resident")), class_map=keep).sources.classes) == 4
    )


@pytest.mark.parametrize(
    "present",
    [
        ["cat dog", "cat dog fox"],
        ["cat horse house", "cat horse", "cat house"],
        ["x y normal", "x y abnormal", "x y"],
        ["x y grade1", "x y grade2", "x y"],
    ],
)
def test_a_domain_may_lack_a_class(disk, present):
    for domain, classes in zip("abc", present, strict=False):
        disk.fill(domains=domain, classes=classes.split())
    assert set(load_data(disk.root / "set").sources.classes) == set(" ".join(present).split())


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "None", "NULL", "#NULL!", "inf"])
def test_a_placeholder_is_a_class_only_if_the_map_keeps_it(disk, warned, name):
    files = disk.fill(domains="a", classes=("cat", "dog", name), each=2)
    table = write_table(disk, "t.csv", "path,label", [(path, c) for (_, c, _), path in files.items()])
    paths, labels = [disk.root / path for path in files.values()], [c for _, c, _ in files]
    for given in ([disk.root / "set"], [table], [paths, labels]):
        assert load_images(*given)[0].classes == ("cat", "dog")
        assert f"{name!r} is taken as no label, on 2 images" in warned[-1]
        assert len(load_images(*given, class_map={name: name})[0]) == 6


def test_minus_one_beside_0_and_1_waits_for_a_choice(disk):
    files = disk.fill(FLAT, domains="a", classes=("-1.0", "0.0", "1.0"))
    table = write_table(disk, "t.csv", "path,label", [(path, c) for (_, c, _), path in files.items()])
    assert "those 5 rows with --class-map=-1=," in run(table)[0]["problems"][0]["reason"]
    with pytest.raises(DataError, match="-1 beside 0, 1 may mean uncertain"):
        load_data(table)
    for choice, counts in {"-1=": [5, 5], "-1.0=1": [5, 10], "-1=-1": [5, 5, 5]}.items():
        sources = load_data(table, class_map=choice).sources
        assert np.bincount([*sources.train[0].labels, *sources.validation[0].labels]).tolist() == counts
    assert load_data(table, class_map="0=").sources.classes == ("-1", "1")


@pytest.mark.parametrize(
    ("labels", "suggested"),
    [
        (["zero", "zeros", "zeros", "zeros", "one"], "zeros=zero"),
        (["Pasture", "one"], "Pasture=zero"),
        (["zero_digit", "one_digit"], "one_digit=one,zero_digit=zero"),
        (["zero", "one", "-1"], "-1=CLASS"),
    ],
)
def test_labels_must_suit_the_models_classes(disk, labels, suggested):
    files = [disk.write(f"{i}.png") for i in range(len(labels))]
    for given in ([files, labels], [load_images(files, labels)]):
        with pytest.raises(DataError, match=f"--class-map={suggested}\\."):
            load_images(*given, classes=("zero", "one"))
        (images,) = load_images(*given, classes=("zero", "one"), class_map=suggested.replace("CLASS", ""))
        assert set(images.classes) == {"zero", "one"}


def test_a_class_that_is_plainly_new_passes_and_the_models_own_are_no_placeholders(disk):
    files = [disk.write(f"{i}.png") for i in range(3)]
    assert len(load_images(files, ["None", "7", "fox"], classes=("none", "007"))[0].classes) == 3


def test_a_map_applies_to_arrays_and_their_classes():
    images = np.random.default_rng(0).integers(0, 256, (20, 6, 6, 3), np.uint8)
    sources = load_data(images, np.arange(20) % 4, classes=list("dcba"), class_map="c=a,b=").sources
    assert (sources.classes, len(sources.train[0]) + len(sources.validation[0])) == (("d", "a"), 15)
