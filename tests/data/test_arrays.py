import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.algorithms import Probe
from dgjax.data import arrays, load_data
from dgjax.errors import DataError
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("disk")
NOISE = np.random.default_rng(0).integers(0, 60, (48, 8, 8, 3), np.uint8)
LABELS = np.arange(48) % 2


def numbers(images):
    """Each image's place in the array that was given."""
    return [int(images.path(i)[len("images[") : -1]) for i in range(len(images))]


@pytest.mark.full
@pytest.mark.parametrize("classes", [["normal", "cancer"], ["normal", "unseen", "cancer"]])
def test_numbers_mean_the_same_in_training_and_in_evaluate(tmp_path, classes):
    images = NOISE + np.uint8(180) * LABELS[:, None, None, None].astype(np.uint8)
    labels = LABELS * (len(classes) - 1)
    data = load_data(images, labels, np.arange(48) // 24, classes=classes, image_size=8)
    model = dgjax.fit(Probe(backbone=QUICK["backbone"]), data, tmp_path)
    assert model.spec.classes == tuple(classes)
    assert dgjax.evaluate(model, images, labels)["accuracy"] == 1


@pytest.mark.parametrize("kind", [int, float, object])
@pytest.mark.parametrize("classes", [None, list("lkjihgfedcba")])
def test_a_number_is_its_own_place_among_the_classes(kind, classes):
    data = load_data(
        NOISE, (np.arange(48) % 12).astype(kind), np.arange(48) // 24, classes=classes, target="1"
    )
    assert list(data.sources.classes) == (classes or [str(number) for number in range(12)])
    for images in (data.sources.train[0], data.target):
        assert images.labels.tolist() == [number % 12 for number in numbers(images)]


def test_booleans_are_places_and_names_follow_the_order_given():
    for labels in (LABELS == 1, np.array(["normal", "cancer"])[LABELS]):
        (train,) = load_data(NOISE, labels, classes=["normal", "cancer"]).sources.train
        assert train.labels.tolist() == LABELS[numbers(train)].tolist()


@pytest.mark.parametrize("gap", [np.nan, None, ""])
@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("field", ["labels", "domains", "groups"])
def test_a_missing_name_is_refused(gap, kind, field):
    given = {"labels": LABELS, field: kind(["a", "b"] * 23 + ["a", gap])}
    with pytest.raises(DataError, match=rf"none missing, and {field}\[47\] is"):
        load_data(NOISE, **given)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (LABELS, ["cat", "Cat"], "each class once"),
        (LABELS, ["cat", np.nan], "each class once"),
        (LABELS, ["1", "0"], "a class or a place"),
        (["cat", "dgo"] * 24, ["cat", "dog"], "labels has dgo"),
        (LABELS * 0, ["cat", "dog"], "one class, 'cat'"),
    ],
)
def test_classes_that_would_change_a_labels_meaning_are_refused(labels, classes, message):
    with pytest.raises(DataError, match=message):
        load_data(NOISE, labels, classes=classes)


@pytest.mark.parametrize("pixel_range", [None, "0,1"])
def test_pixels_that_are_not_numbers_are_refused(pixel_range):
    images = NOISE / 255
    images[5, 0, 0, 0] = np.nan
    with pytest.raises(DataError, match=r"images\[5\] has pixels that are NaN"):
        load_data(images, LABELS, pixel_range=pixel_range)


def test_arrays_are_checked_as_files_are(disk, warned):
    images = [*NOISE[:46], np.zeros((8, 8), np.uint8), NOISE[0]]
    load_data(images, LABELS)
    assert "images[46]: blank" in warned[0] and "images[47]: duplicate of images[0], with two" in warned[1]
    images[3] = disk.write("cut.png", b"")
    with pytest.raises(DataError, match=r"cut\.png: the file is empty"):
        load_data(images, LABELS)
    assert load_data(images, LABELS, skip_unreadable=True).record["skipped"] == 1
    assert load_data(NOISE * np.uint16(64), LABELS).sources.pixel_range == "0,4095"


def test_too_many_pixels_are_refused_before_any_is_read():
    class Huge:
        shape = (16000, 16000, 3)

        def __array__(self):
            pytest.fail("The pixels were read.")

    for image in (Huge(), Image.new("1", (16000, 16000))):
        with pytest.raises(DataError, match="16000 x 16000 is over the limit"):
            arrays.content(image, "images[0]")
