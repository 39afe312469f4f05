"""Groups that the names of files and folders state."""

import hashlib
import itertools

import pytest

from dgjax.data import load_data, load_images
from dgjax.data.checking import opening
from dgjax.data.load import group_names
from dgjax.data.request import Request
from dgjax.errors import ConfigError, DataError
from tests.data.readers.test_columns import write_table
from tests.data.test_data_verb import run


def write(disk, pattern, domains="a", content=b""):
    """Four things in each domain, two of each class, with three images of each. `g` counts within a class."""
    things = {}
    for (k, d), thing, i in itertools.product(enumerate(domains), range(4), range(3)):
        c = ("cat", "dog")[thing % 2]
        fields = dict(
            d=d, c=c, t=4 * k + thing, g=thing // 2, i=i, n=12 * k + 3 * thing + i, word="wxyz"[thing]
        )
        fields |= dict(hash=hashlib.md5(repr(fields).encode()).hexdigest(), edit=["", "_flip", "_rot90"][i])
        things[str(disk.write(f"set/{d}/{c}/{pattern.format(**fields)}.png", content))] = d, thing
    return things


def partition(group_of):
    return sorted(
        sorted(path for path in group_of if group_of[path] == group) for group in set(group_of.values())
    )


def found(disk, **options):
    rows = opening.read(disk.root / "set", Request(**options)).rows("path", "group")
    return partition({path: group for path, group in rows if group})


@pytest.mark.parametrize(
    "pattern",
    [
        "IMG_{t}_jpg.rf.{hash}",
        "{word}_jpg.rf.{t}abc_jpg.rf.{hash}",
        "photo{t}{edit}",
        "leaf_{t}_aug_{i}",
        "aug_{i}_leaf{t}",
        "cam0_clip{t}_FRAME_00{i}0",
        "{word}-frame{i}",
        "take{t}_f00{i}",
        "{word}_mp4-{i}_jpg.rf.{hash}",
        "Video {t} ({i})",
        "clip_{t}/frames/frame_{i}",
        "seq{t:02}/{i}",
        "slide{t}_{n}",
        "{c}_{t:03}_x{i}00_y0",
        "{word} [x={i},y=0,w=256]",
        "{word}_tile_{i}",
        "patient_00{t}_node_{i}",
        "{n}_Patient-A{t}",
        "patient{t}/study1/view{i}",
        "person{t}_virus_{n}",
        "sub-0{t}_T{i}",
        "P{t:03}_{i}",
        "TCGA-A1-A0S{t}-01Z_{n}",
        "PID{t:03}_{i}",
        "{word}.mp4#t={i}.5",
        "BraTS_{t:03}_slice_{i}",
        "{c}_original_{word}.jpg_{hash}",
    ],
)
def test_names_that_state_a_group(disk, pattern):
    assert partition(write(disk, pattern)) == found(disk)
    assert found(disk, group_pattern="none") == []


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            "IMG_{n:04}",
            "DSC0{n}",
            "P10100{n:02}",
            "{n}",
            "{c}_{n}",
            "{c} ({n})",
            "{c}.{n}",
            "20240{t}01_12000{i}",
        ),
        *("frame_{n}", "{c}_frame_{n}", "cam0_frame_{n}", "tile_{n}", "case_{n}", "person_{n}", "cam{g}_{n}"),
        *("n025_{t}-{i}", "img_aug_{n}", "IMG_{n}_jpg.rf.{hash}", "subject1_{n}", "{c}_slice_{n}"),
    ],
)
def test_a_running_number_is_no_group(disk, pattern):
    write(disk, pattern, "ab")
    assert found(disk) == []


@pytest.mark.parametrize("pattern", ["clip{g}_frame{i}", "{g}_jpg.rf.{hash}", "{g}{edit}"])
def test_clips_and_photos_may_be_numbered_anew_in_each_folder(disk, pattern):
    assert partition(write(disk, pattern, "ab")) == found(disk)


def test_two_eyes_are_one_patient_even_in_different_classes(disk):
    names = {"0/10_left": 10, "2/10_right": 10, "0/13_left": 13, "0/13_right": 13}
    patients = {str(disk.write(f"set/{name}.png", b"")): patient for name, patient in names.items()}
    assert found(disk) == partition(patients)


def test_a_letter_before_a_running_number_is_no_frame(disk):
    write(disk, "f{n:03}")
    assert group_names(disk.root / "set") == {}


def test_a_clip_with_frames_of_two_classes_is_one_group(disk):
    write(disk, "clip{g}_frame{n}")
    assert list(map(len, found(disk))) == [6, 6]


def test_a_patient_in_the_names_is_the_same_in_every_domain(disk):
    write(disk, "patient{g}_{n}", "ab", None)
    with pytest.raises(DataError, match="groups_per_domain"):
        load_data(disk.root / "set", target="b")


def test_every_form_of_input_has_the_same_groups_and_no_split_divides_one(disk):
    things = write(disk, "clip{t}_frame{i}", "ab", None)
    labels = [path.split("/")[-2] for path in things]
    table = write_table(disk, "t.csv", "path,label", zip(things, labels, strict=True))
    for given in (
        [disk.root / "set"],
        [table],
        [list(things), labels],
        [[disk.root / "set/a", disk.root / "set/b"]],
    ):
        groups = {each.path(i): each.groups[i] for each in load_images(*given) for i in range(len(each))}
        assert partition(groups) == partition(things)
    assert partition(group_names(disk.root / "set")) == partition(things)
    sources = load_data(disk.root / "set").sources
    assert [len(each) for each in sources.validation] == [3, 3]
    assert set(sources.train[0].groups).isdisjoint(sources.validation[0].groups)
    result, _ = run(table)
    assert result["groups"] == 8 and "as frames of one clip: 24 images in 8 groups" in result["layout"]


@pytest.mark.parametrize(
    ("names", "pattern"), [("{word}-{i}", r"^(\w)-"), ("{word}-{i}", "^[w-z]"), ("{g}/{i}", r"(\w+)/(\d)/")]
)
def test_a_pattern_states_another_rule(disk, names, pattern):
    assert partition(write(disk, names)) == found(disk, group_pattern=pattern)


def test_patterns_that_cannot_work(disk):
    write(disk, "{n}")
    with pytest.raises(DataError, match="matches no image"):
        found(disk, group_pattern="clip")
    with pytest.raises(ConfigError, match="not a regular expression"):
        found(disk, group_pattern="(")


def test_a_benchmark_keeps_its_protocol(disk):
    write(disk, "clip{t}_frame{i}", ["art_painting", "cartoon", "photo", "sketch"], None)
    assert run(disk.root / "set")[0]["groups"] is None
