"""The recipe on pictures of one colour each, whose features are that colour."""

import dataclasses
import json

import flax.linen as nn
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import dgjax
from dgjax.algorithms import DISPEL, Recipe
from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.core.outlook import HeldOut, outlook
from dgjax.config import Text, load_config
from dgjax.errors import ConfigError
from dgjax.experiments import candidates
from dgjax.model import linear
from tests.experiments.records import command


class Halves(nn.Module):
    """The mean colour of the top half, and that of the bottom half."""

    @nn.compact
    def __call__(self, x, train):
        return self.param("gain", nn.initializers.ones, ()) * x.reshape(len(x), 2, -1, 3).mean(2).reshape(
            len(x), 6
        )


dgjax.register_backbone("halves", Halves, mean=(0, 0, 0), std=(1, 1, 1))
RECIPE = Recipe(backbone="halves")


def tinted(noise=0.0):
    """The class is which half is brighter. The top's hue, at one brightness, tells it more clearly, but
    another way in each domain. `noise` is the share of labels that are wrong."""
    random, names = np.random.default_rng(0), np.repeat(list("abcd"), 100)
    labels = np.arange(len(names)) % 2
    halves = np.repeat(100 + 15 * np.eye(2)[labels][:, :, None], 3, 2)
    halves[:, 0] += np.outer(np.repeat([1, 1, -1, -1], 100) * (2 * labels - 1), [58.7, -29.9, 0])
    images = np.repeat(halves, 4, 1)[:, :, None] + random.integers(0, 30, (len(names), 8, 8, 3))
    labels ^= random.random(len(labels)) < noise
    return dgjax.load_data(images.astype(np.uint8), labels, names, target="d", image_size=8)


def test_the_solver_finds_scikit_learns_head():
    random = np.random.default_rng(0)
    z, labels = random.normal(size=(60, 4)).astype("f"), np.arange(60) % 3
    z[:, :3] += np.eye(3)[labels]
    zero = {"kernel": np.zeros((4, 3), "f"), "bias": np.zeros(3, "f")}
    head = linear.fit(linear.Examples(z, labels), np.full(60, 1 / 60), 0.1, zero)
    x = np.c_[(z - z.mean(0)) / z.var(0).mean() ** 0.5, np.ones(60)]
    theirs = LogisticRegression(C=1 / (60 * 0.1), fit_intercept=False, tol=1e-8).fit(x, labels)
    np.testing.assert_allclose(linear.logits(head, z), theirs.decision_function(x), atol=5e-3)


def test_the_temperature_makes_confidence_match_accuracy():
    logits, labels = np.tile([4.0, 0.0], (10, 1)), np.array([0] * 8 + [1] * 2)
    assert 4 * linear.sharpness(logits, labels, np.full(10, 0.1)) == pytest.approx(np.log(8 / 2), abs=1e-3)


def test_it_chooses_what_travels_and_expects_what_it_then_scores(tmp_path):
    data = tinted(noise=0.2)
    model = dgjax.fit(RECIPE, data, tmp_path)
    expected, scores = model.card["expected"], dgjax.evaluate(model, data.target)
    assert model.card["chosen"]["colour"] == "grey"
    red = dgjax.embed(model, np.full((8, 8, 3), (255, 0, 0), np.uint8))["features"]
    np.testing.assert_allclose(red, 0.299, atol=1e-6)
    assert expected["accuracy"] == pytest.approx(0.8, abs=0.05) and expected["beats_guessing"]
    assert expected["low"] < scores["accuracy"] < expected["high"]
    assert list(expected["held_out"]) == ["a", "b", "c"]
    assert np.mean([row["probability"] for row in dgjax.predict(model, data.target)]) == pytest.approx(
        0.8, abs=0.05
    )
    assert "Expected accuracy on a new domain" in (tmp_path / model.path / "card.md").read_text()
    assert dgjax.evaluate(model, data.target, max_error=0.01)["coverage"] == 0
    assert dgjax.evaluate(model, data.target, max_error=0.4)["coverage"] > 0.9


def test_the_target_changes_nothing(tmp_path):
    data = tinted()
    first = dgjax.fit(RECIPE, data, tmp_path / "1")
    second = dgjax.fit(RECIPE, dataclasses.replace(data, targets=(), target_holdouts=()), tmp_path / "2")
    np.testing.assert_array_equal(first.params["head"]["kernel"], second.params["head"]["kernel"])
    assert first.card["expected"] == second.card["expected"]


def test_it_says_when_nothing_beats_guessing(tmp_path):
    model = dgjax.fit(RECIPE, tinted(noise=0.5), tmp_path)
    assert not model.card["expected"]["beats_guessing"]
    assert "does not clearly beat always guessing" in (tmp_path / model.path / "card.md").read_text()


def test_the_estimate_is_not_the_winners_own_score():
    """Each candidate is right on one source alone, so whichever the other source chooses fails."""
    right, wrong = (HeldOut(np.eye(2), np.array(labels)) for labels in ([0, 1], [1, 0]))
    task, names = Task(("x", "y"), ("a", "b"), (2, 2), 8), [{"n": 0}, {"n": 1}]
    found = outlook(task, names, [[right, wrong], [wrong, right]], np.array([[0.1, 2], [2, 0.2]]))
    assert found["expected"]["accuracy"] == 0


def test_with_one_source_it_cannot_estimate(folder, tmp_path, capsys):
    flags = ["--config=configs/folder.py:cpu,backbone=tiny", "--config.data.image_size=12"]
    flags += [f"--config.data.root={folder / 'a'}", f"--workdir={tmp_path}"]
    result = json.loads(command(capsys, *flags, "--json"))
    assert result["algorithm"] == "recipe" and result["expected"] is None
    assert "cannot estimate" in (tmp_path / result["model"] / "card.md").read_text()
    model = dgjax.load(result["model"])
    assert set(dgjax.predict(model, folder / "a")[0]) == {"path", "label", "probability", "unfamiliar"}
    with pytest.raises(ConfigError, match="cannot abstain"):
        dgjax.predict(model, folder / "a", max_error=0.1)


def test_each_backbone_gets_its_own_resizing_unless_another_is_asked_for():
    def resizes(recipe, resize):
        return [view.resize for view in recipe.views(Task(("x", "y"), ("a",), (9,), 224, resize))]

    assert resizes(Recipe(), "squash") == ["crop:0.875:bicubic", "squash:bicubic", "crop:0.875:bicubic"]
    assert resizes(Recipe(), "crop") == ["crop"] * 3
    assert resizes(Recipe(own_resize=False), "squash") == ["squash"] * 3


def test_a_probes_flags_still_give_the_probe(caplog):
    def built(text, **flags):
        config = load_config(
            f"configs/folder.py{text}", {f"algorithm.{k}": Text(v) for k, v in flags.items()}
        )
        return config.algorithm(), config.data_options.get("resize", "squash")

    assert built(":cpu", balance="false") == (Recipe(balance=False), "squash")
    assert built("", lr="0.1") == built(":algorithm=probe", lr="0.1")
    assert "runs algorithm=probe" in caplog.text
    with pytest.raises(ConfigError, match="recipe setting 'decay'"):
        built(":cpu", decay="1")
    with pytest.raises(ConfigError, match="recipe setting 'lr'"):
        built(":algorithm=recipe", lr="1")
    space = candidates.space_of("configs/folder.py:cpu", [], {}, ["algorithm.weight_decay=0.1,1"], 1)
    assert list(space.methods) == [("probe",)]


def test_it_serves_as_a_base_only_once_trained(tmp_path):
    data = tinted()
    with pytest.raises(ConfigError, match="Train it first"):
        dgjax.fit(DISPEL(base=RECIPE), data, tmp_path)
    base = dgjax.fit(RECIPE, data, tmp_path)
    masked = dgjax.fit(DISPEL(base=base, generator="halves", steps=2, batch_size=8), data, tmp_path)
    features = (dgjax.embed(model, data.target)["features"] for model in (base, masked))
    np.testing.assert_allclose(*features, atol=1e-6)
