"""The recipe on pictures of one colour each, whose features are that colour."""

import collections
import dataclasses
import itertools
import json
import types

import flax.linen as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import dgjax
from dgjax.algorithms import DISPEL, Recipe, ZeroShot
from dgjax.algorithms.core.folds import Features, folds
from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.core.solver import Sample
from dgjax.errors import ConfigError
from dgjax.model import linear
from dgjax.training import solving
from tests.experiments.records import command


class Halves(nn.Module):
    """The mean colour of the top half, and that of the bottom half."""

    @nn.compact
    def __call__(self, x, train):
        return self.param("gain", nn.initializers.ones, ()) * x.reshape(len(x), 2, -1, 3).mean(2).reshape(
            len(x), 6
        )


class Pixels(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return self.param("gain", nn.initializers.ones, ()) * x.reshape(len(x), -1)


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
    assert 4 * linear.inverse_temperature(logits, labels, np.full(10, 0.1)) == pytest.approx(
        np.log(8 / 2), abs=1e-3
    )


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
    second = dgjax.fit(RECIPE, dataclasses.replace(data, targets=(data.target.take([0]),)), tmp_path / "2")
    np.testing.assert_array_equal(first.params["head"]["kernel"], second.params["head"]["kernel"])
    assert first.card["expected"] == second.card["expected"]


def test_it_says_when_nothing_beats_guessing(tmp_path):
    model = dgjax.fit(RECIPE, tinted(noise=0.5), tmp_path)
    assert not model.card["expected"]["beats_guessing"]
    assert "does not clearly beat always guessing" in (tmp_path / model.path / "card.md").read_text()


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


def test_squashing_keeps_the_whole_image():
    def resizes(recipe, resize):
        return [view.resize for view in recipe.workload(Task(("x", "y"), ("a",), (9,), 224, resize)).encoders]

    assert resizes(Recipe(), "squash") == ["squash:bicubic:whole"] * 3
    assert resizes(Recipe(), "crop") == ["crop:whole"] * 3
    cropped = resizes(Recipe(own_resize=True), "squash")
    assert cropped == ["crop:0.875:bicubic:whole", "squash:bicubic:whole", "crop:0.875:bicubic:whole"]


def test_with_no_target_it_is_fitted_on_every_image(tmp_path):
    """Validation images whose labels are swapped move the head, and are still scored as unseen."""
    data = dataclasses.replace(tinted(), targets=(), target_holdouts=())
    swapped = tuple(dataclasses.replace(each, labels=1 - each.labels) for each in data.sources.validation)
    data = dataclasses.replace(data, sources=dataclasses.replace(data.sources, validation=swapped))
    whole = dgjax.fit(RECIPE, data, tmp_path)
    partial = dgjax.fit(dataclasses.replace(RECIPE, all_images=False), data, tmp_path)
    losses = [dgjax.evaluate(model, swapped)["loss"] for model in (whole, partial)]
    assert losses[0] < losses[1] - 0.1
    assert whole.card["validation"] == partial.card["validation"]
    with pytest.raises(ConfigError, match="all_images=false"):
        dgjax.fit(DISPEL(base=whole, generator="halves"), data, tmp_path)


class MeanColour(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return self.param("gain", nn.initializers.ones, ()) * x.mean((1, 2))


@pytest.fixture
def embedded(monkeypatch):
    """The digests of the images that each encoder has been given."""
    seen, features = collections.defaultdict(set), solving.features

    def noting(model, part, blocks, sets):
        seen[model.spec.backbone, model.spec.image_size].update(*(each.digests.tolist() for each in sets))
        return features(model, part, blocks, sets)

    monkeypatch.setattr(solving, "features", noting)
    return seen


def test_a_backbone_that_is_clearly_behind_and_images_that_do_not_help_are_left_out(embedded, tmp_path):
    dgjax.register_backbone("mean_colour", MeanColour, mean=(0, 0, 0), std=(1, 1, 1))
    recipe = Recipe(backbone="mean_colour,halves", grey=False, fine_tune=False, sample=40)
    data = brighter_half()
    model = dgjax.fit(recipe, data, tmp_path)
    assert model.spec.backbone == "halves" and dgjax.evaluate(model, data.target)["accuracy"] == 1
    assert len(embedded["mean_colour", 8]) <= 3 * 11 and len(embedded["halves", 8]) < 3 * 60
    dgjax.fit(dataclasses.replace(recipe, stop_early=False), data, tmp_path)
    assert len(embedded["halves", 8]) == 3 * 200


def brighter_half():
    random, labels = np.random.default_rng(0), np.arange(800) % 2
    images = np.repeat(100 + 40 * np.eye(2)[labels], 4, 1)[..., None, None] + random.integers(
        0, 30, (800, 8, 8, 3)
    )
    return dgjax.load_data(
        images.astype(np.uint8), labels, np.repeat([*"abcd"], 200), target="d", image_size=8
    )


def test_it_embeds_more_images_for_as_long_as_they_help(embedded, tmp_path):
    """The class is a faint direction among 192 noisy pixels, which takes hundreds of images to find."""
    dgjax.register_backbone("pixels", Pixels)
    random, labels = np.random.default_rng(0), np.arange(960) % 2
    images = (
        128
        + 30 * random.normal(size=(960, 8, 8, 3))
        + 6 * np.multiply.outer(labels, random.normal(size=(8, 8, 3)))
    )
    data = dgjax.load_data(
        images.clip(0, 255).astype(np.uint8), labels, np.repeat([*"abc"], 320), image_size=8
    )
    dgjax.fit(Recipe(backbone="pixels", grey=False, sample=40), data, tmp_path)
    assert len(embedded["pixels", 8]) >= 3 * 160


def test_a_rare_class_is_whole_in_a_sample():
    random, labels = np.random.default_rng(0), np.arange(500) % 100 == 0
    data = dgjax.load_data(
        random.integers(0, 256, (500, 8, 8, 3), np.uint8), labels.astype(int), image_size=8
    )
    (sample,) = solving.sampled(data.sources, Sample(20, per_class=10)).train
    assert sample.labels.sum() == data.sources.train[0].labels.sum() and len(sample) <= 25


def patients(seed, count, images, everywhere):
    """Three sources of features that tell the patient, whose label is random. The truth is 50%."""
    random = np.random.default_rng(seed)
    looks, labels = random.normal(size=(3 * count, 64)), random.permutation(3 * count) % 2
    sources = []
    for source in range(3):
        who = np.repeat(np.arange(count) + (0 if everywhere else source * count), images)
        z = looks[who] + 0.1 * random.normal(size=(len(who), 64))
        sources.append(Features(z.astype("f"), labels[who], who, who % 5 == 0))
    return sources


def expected_of(sources):
    recipe = Recipe(backbone="halves", grey=False, decays=(0.1,))
    task = Task(("x", "y"), ("a", "b", "c"), (9, 9, 9), 8)
    ctx = types.SimpleNamespace(embed=lambda *_: sources, sample=lambda *_: sources, image_side=lambda: 8)
    return recipe.solve(task, {}, ctx).card["expected"]


def test_patients_who_visit_every_source_are_not_remembered():
    found = [expected_of(patients(seed, 60, 2, everywhere=True)) for seed in range(4)]
    assert np.mean([each["accuracy"] for each in found]) == pytest.approx(0.5, abs=0.08)
    assert not any(each["beats_guessing"] for each in found)


def test_many_images_of_a_few_patients_seldom_beat_guessing():
    found = [expected_of(patients(seed, 6, 30, everywhere=False)) for seed in range(20)]
    assert sum(each["beats_guessing"] for each in found) <= 1


def test_sources_that_are_copies_expect_what_new_images_score(tmp_path):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (40, 8, 8, 3), np.uint8)
    data = dgjax.load_data([*images] * 3, [0, 1] * 60, np.repeat([*"abc"], 40), image_size=8)
    dgjax.register_backbone("pixels", Pixels)
    expected = dgjax.fit(Recipe(backbone="pixels", grey=False), data, tmp_path).card["expected"]
    assert expected["accuracy"] < 0.7 and not expected["beats_guessing"]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.integers(0, 12), min_size=2, unique=True), min_size=2, max_size=10))
def test_folds_score_each_image_once_and_never_fit_on_its_source_or_group(groups):
    sources = [
        Features(np.full((len(own), 1), i), np.zeros(len(own), int), np.array(own), np.zeros(len(own), bool))
        for i, own in enumerate(groups)
    ]
    times = [np.zeros(len(own), int) for own in groups]
    for fold in itertools.chain(*folds(sources, 8)):
        train, scored = fold.train(sources), fold.scored(sources)
        assert train and not {int(source.z[0, 0]) for source in train} & scored.keys()
        for i, held in scored.items():
            times[i] += np.isin(groups[i], held.groups)
            assert not set(held.groups) & {group for source in train for group in source.groups}
    assert np.all(np.concatenate(times) == 1)


@pytest.mark.parametrize("classes", [("0", "1"), ("class_0", "dog"), ("1.5", "-2")])
def test_numbers_tell_a_text_model_nothing(classes):
    task = Task(classes, ("a",), (9,), 224)
    for prompt in ("an image of a {}.", "an aerial photo of {}"):
        with pytest.raises(ConfigError, match="Give descriptions"):
            ZeroShot(prompt=prompt).parents(task)
    assert "text of siglip_b16" not in Recipe().parents(task)
    assert "leaves out its zero-shot" in Recipe().workload(task).warnings[0]
    described = {name: f"a photo of {noun}" for name, noun in zip(classes, ("a cat", "a dog"), strict=True)}
    assert "text of siglip_b16" in Recipe(descriptions=described).parents(task)


def test_a_prompt_may_say_that_the_images_show_numbers():
    parents = ZeroShot(prompt="the digit {}").parents(Task(("0", "1"), ("a",), (9,), 224))
    assert parents["text"].texts == (("the digit 0",), ("the digit 1",))


def test_it_serves_as_a_base_only_once_trained(tmp_path):
    data = tinted()
    with pytest.raises(ConfigError, match="Train it first"):
        dgjax.fit(DISPEL(base=RECIPE), data, tmp_path)
    base = dgjax.fit(RECIPE, data, tmp_path)
    masked = dgjax.fit(DISPEL(base=base, generator="halves", steps=2, batch_size=8), data, tmp_path)
    features = (dgjax.embed(model, data.target)["features"] for model in (base, masked))
    np.testing.assert_allclose(*features, atol=1e-6)
