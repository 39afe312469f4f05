"""Images in memory, and what `embed` and `evaluate` give back."""

import csv
import dataclasses
import io

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.errors import ConfigError, DataError
from dgjax.model import Mask
from dgjax.nets.unet import UNet
from tests.experiments.records import command
from tests.inference.test_exporting import random_model
from tests.support import CLASSES


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def files(data):
    return [data.target.path(i) for i in range(len(data.target))]


@pytest.fixture(scope="module")
def pixels(files):
    return np.stack([Image.open(file) for file in files])


def test_every_form_of_the_same_images_gives_the_same(model, data, files, pixels):
    expected = dgjax.embed(model, files)["logits"]
    forms = [data.target, pixels, list(pixels), pixels / 255, jnp.asarray(pixels), map(Image.open, files)]
    for form in [*forms, pixels.astype(np.int64), pixels.astype(np.uint16) * 257]:
        np.testing.assert_array_equal(dgjax.embed(model, form)["logits"], expected)
    for one in (pixels[0], Image.open(files[0]), files[0]):
        (row,) = dgjax.predict(model, one)
        assert row["label"] == CLASSES[expected[0].argmax()]
    assert [row["path"] for row in dgjax.predict(model, data.target)] == files
    np.testing.assert_allclose(model({"image": pixels}).logits, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (np.full((2, 12, 12, 3), 200.0), "floats from 0 to 1"),
        (np.full((2, 12, 12, 3), -1.5), "not normalised"),
        (np.zeros((2, 3, 12, 12), np.uint8), "channels"),
        (None, "NoneType"),
    ],
)
def test_pixels_on_another_scale_or_axis_are_refused(model, wrong, message):
    with pytest.raises(DataError, match=message):
        dgjax.predict(model, wrong)
    with pytest.raises(DataError):
        model(wrong if wrong is None else {"image": wrong})


def test_embed_gives_the_parts_that_make_the_logits(pixels):
    model = random_model(masks=(Mask("tiny"),), mapper=UNet(2, 1))
    found, head = dgjax.embed(model, pixels), model.params["head"]
    assert all(type(found[name]) is np.ndarray for name in ("features", "masks", "mapped", "logits"))
    assert found["mapped"].shape == pixels.shape and np.ptp(found["masks"]) > 0
    by_hand = (found["features"] * found["masks"]) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(found["logits"], by_hand, atol=1e-5)
    assert dgjax.embed(random_model(), pixels)["mapped"] is None


def test_arrays_are_split_and_read_as_their_folder_is(folder, data):
    paths = sorted(folder.glob("*/*/*.png"))
    images, domains = np.stack([Image.open(path) for path in paths]), [path.parts[-3] for path in paths]
    numbers = [CLASSES.index(path.parent.name) for path in paths]
    found = dgjax.load_data(images, numbers, domains, classes=CLASSES, target="d", image_size=12)
    assert (found.sources.names, found.sources.classes) == (data.sources.names, CLASSES)
    np.testing.assert_array_equal(found.target.labels, data.target.labels)
    ours, theirs = (dgjax.embed(random_model(), each.target)["logits"] for each in (found, data))
    np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(DataError, match="120 images, 119 labels"):
        dgjax.load_data(images, numbers[1:], domains)
    with pytest.raises(ConfigError, match="with their labels"):
        dgjax.load_data(images)


@pytest.fixture(scope="module")
def stubborn(model):
    """It calls everything bars."""
    head = {"kernel": np.zeros((8, 3), "f"), "bias": np.log([3, 1, 1], dtype="f")}
    return dataclasses.replace(model, params=model.params | {"head": head})


@pytest.mark.parametrize("labels", [["bars", "bars", "bars", "checks"], [0, 0, 0, 1]])
def test_evaluate_names_mistakes_and_weighs_classes_equally(stubborn, pixels, labels):
    scores = dgjax.evaluate(stubborn, pixels[:4], labels)
    assert [scores[name] for name in ("accuracy", "balanced_accuracy", "guessing_accuracy")] == [
        0.75,
        0.5,
        0.75,
    ]
    assert scores["recall"] == {"bars": 1, "checks": 0}
    (mistake,) = scores["mistakes"]
    assert (mistake["path"], mistake["label"], mistake["predicted"]) == ("images[3]", "checks", "bars")
    with pytest.raises(DataError, match="need their classes"):
        dgjax.evaluate(stubborn, pixels)


def test_the_verb_lists_mistaken_files_and_writes_csv(stubborn, folder, tmp_path, capsys):
    dgjax.save(stubborn, tmp_path)
    text = command(capsys, "evaluate", f"--model={tmp_path}", folder / "d")
    assert f"{folder / 'd' / 'checks' / '3.png'}: checks, taken for bars" in text and "no better" in text
    rows = list(
        csv.DictReader(io.StringIO(command(capsys, "evaluate", f"--model={tmp_path}", folder, "--csv")))
    )
    assert {row["path"] for row in rows} == set(map(str, folder.glob("*/*/*.png")))
    assert {(row["label"], row["correct"], row["probability"]) for row in rows} == {
        (name, str(int(name == "bars")), "0.600000") for name in CLASSES
    }


def test_the_card_is_markdown_in_which_names_stay_text(model, tmp_path):
    card = {"classes": ["<b>", "a|b"], "targets": {"*new*": {"images": 1200, "accuracy": 0.5}}}
    dgjax.save(dataclasses.replace(model, card=card), tmp_path)
    text = (tmp_path / "card.md").read_text()
    assert r"| Classes | &lt;b&gt;, a\|b |" in text and r"| \*new\* | unseen | 1,200 | 50.0% |" in text
