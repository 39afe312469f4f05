"""The recipe's fine-tuned candidates, on pictures whose class a frozen network cannot see."""

import dataclasses
import json

import flax.linen as nn
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import LowRank, Probe, Recipe, Tuning
from dgjax.algorithms.core.folds import Fold
from dgjax.algorithms.recipe.trials import Trial
from dgjax.data import Images
from dgjax.data.pixels import cache
from dgjax.data.shifts import shifted
from dgjax.experiments.run import run
from dgjax.nets import backbones
from dgjax.nets.families import Design
from dgjax.nets.vit import ViT
from dgjax.training.solving import Context


class Red(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return self.param("gain", nn.initializers.ones, ()) * np.array([1, 0]) * x[..., :1].mean((1, 2)) + 1


class Colour(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(4)(x.mean((1, 2)))


class Green(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(4)(x[..., 1:2].mean((1, 2)))


dgjax.register_backbone("red", Red)
dgjax.register_backbone("any_colour", Colour)
TUNING = Tuning(backbone="any_colour", steps=150, batch_size=16, lr=0.05, head_rate=1.0)
RECIPE = Recipe(
    backbone="red", grey=False, fine_tune=True, tuning=TUNING, tuning_size=8, augmentations=("none",)
)


def coloured(red, green, domains="abcd"):
    """`red` and `green` are the shares of images in which that channel tells the class."""
    random, names = np.random.default_rng(0), np.repeat([*domains], 100)
    labels = np.arange(len(names)) % 2
    ranks = (np.concatenate([random.permutation(100) for _ in domains]) for _ in range(3))
    channels = [labels ^ (rank >= 100 * share) for rank, share in zip(ranks, (red, green, 0.5), strict=True)]
    images = 60 + 100 * np.stack(channels, 1)[:, None, None] + random.integers(0, 30, (len(names), 12, 12, 3))
    return dgjax.load_data(images.astype(np.uint8), labels, names, target="d", image_size=12)


def runs_in(workdir):
    records = (json.loads(path.read_text()) for path in workdir.glob("stages/tuning-*/stage.json"))
    return sorted(("".join(each["sources"]), each["settings"]["steps"]) for each in records)


def test_it_fine_tunes_where_a_head_fails_and_knows_how_well(tmp_path):
    data = coloured(red=0.5, green=0.85)
    result = run(RECIPE, data, tmp_path)
    model = dgjax.load(result["model"])
    assert (model.spec.backbone, model.spec.image_size) == ("any_colour", 8)
    assert result["image_size"] == 12  # so that a report keeps it in one row with the other targets
    assert result["accuracy"] == pytest.approx(0.85, abs=0.07)
    assert result["expected"]["accuracy"] == pytest.approx(0.85, abs=0.05)
    assert list(result["expected"]["held_out"]) == [*"abc"]
    confidence = np.mean([row["probability"] for row in dgjax.predict(model, data.target)])
    assert confidence == pytest.approx(0.85, abs=0.05)
    assert runs_in(tmp_path) == [("abc", 150), ("ac", 100), ("b", 50)]

    # Another recipe with the same runs trains none of them again.
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("stages/tuning-*/done.json")}
    dgjax.fit(dataclasses.replace(RECIPE, decays=(3.0,)), data, tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("stages/tuning-*/done.json")} == done


def test_a_nearly_perfect_head_meets_no_rival(tmp_path):
    assert dgjax.fit(RECIPE, coloured(red=1, green=1), tmp_path).spec.backbone == "red"
    assert runs_in(tmp_path) == []


def test_a_rival_that_trails_a_good_head_is_dropped_after_one_fold(tmp_path):
    idle = dataclasses.replace(RECIPE, tuning=dataclasses.replace(TUNING, steps=3, lr=1e-9))
    assert dgjax.fit(idle, coloured(red=0.88, green=0.5), tmp_path).spec.backbone == "red"
    assert runs_in(tmp_path) == [("ac", 2)]


def test_the_average_of_two_runs_can_win(tmp_path, monkeypatch):
    def leads(_, other, *__):
        return other.description.get("training") in ("fine-tuned, with none", "a head alone")

    monkeypatch.setattr(Trial, "leads", leads)
    monkeypatch.setattr(Trial, "dominates", lambda *_: False)
    data, kinds = coloured(red=0.5, green=0.85, domains="abd"), ("none", "stain")
    model = dgjax.fit(dataclasses.replace(RECIPE, augmentations=kinds), data, tmp_path)
    small = dataclasses.replace(data, sources=dataclasses.replace(data.sources, image_size=8))
    members = [dgjax.fit(dataclasses.replace(TUNING, augmentation=kind), small, tmp_path) for kind in kinds]
    mean = np.mean([dgjax.embed(member, data.target)["logits"] for member in members], 0)
    found = dgjax.embed(model, data.target)["logits"] * model.card["chosen"]["temperature"]
    np.testing.assert_allclose(found, mean, atol=1e-5)


def test_finalists_that_cannot_be_told_apart_are_averaged(tmp_path):
    """The head sees red alone and the network green alone, and each is right about as often."""
    dgjax.register_backbone("green", Green)
    recipe = dataclasses.replace(RECIPE, tuning=dataclasses.replace(TUNING, backbone="green"), tuning_size=8)
    data = coloured(red=0.8, green=0.8)
    model = dgjax.fit(recipe, data, tmp_path)
    assert model.card["chosen"]["backbone"] == "red + green"
    *_, last = model.card["tables"].values()
    assert last[1][0] == "red + green"  # it has the least loss, since their mistakes are independent

    head = dgjax.fit(dataclasses.replace(recipe, fine_tune=False), data, tmp_path)
    small = dataclasses.replace(data, sources=dataclasses.replace(data.sources, image_size=8))
    network = dgjax.fit(dataclasses.replace(recipe.tuning, augmentation="none"), small, tmp_path)
    both, *each = (np.diff(dgjax.embed(m, data.target)["logits"])[:, 0] for m in (model, head, network))
    shares, error, *_ = np.linalg.lstsq(np.transpose(each), both)
    assert all(shares > 0) and error < 1e-3 * both @ both

    dgjax.save(model, tmp_path / "saved")
    images = np.stack([cache.plain(data.target, i, 12, "squash") for i in range(4)])
    again = dgjax.load(tmp_path / "saved")({"image": images}).logits
    np.testing.assert_allclose(np.diff(again)[:, 0], both[:4], atol=1e-4)


def test_with_one_source_the_run_that_was_judged_is_the_model(tmp_path):
    model = dgjax.fit(RECIPE, coloured(red=0.5, green=1, domains="ad"), tmp_path)
    assert model.spec.backbone == "any_colour" and model.card["expected"] is None
    assert runs_in(tmp_path) == [("a", 150)]


def test_a_run_on_a_fold_meets_none_of_its_sources_or_groups():
    sources = coloured(1, 1).sources
    shared = sources.train[0].groups[:30]
    given = Context(sources, lambda algorithm, part: part).train(TUNING, 8, Fold((1,), shared))
    assert given.names == ("a", "c")
    assert set(given.train[0].groups) == set(sources.train[0].groups) - set(shared)


def test_a_shifted_copy_differs_but_keeps_its_label_and_group():
    images: Images = coloured(1, 1).sources.validation[0]
    copies = shifted(images, 12, "squash")
    np.testing.assert_array_equal([copies.labels, copies.groups], [images.labels, images.groups])
    np.testing.assert_array_equal(shifted(images.take([3]), 12, "squash").digests, copies.digests[3:4])
    pixels = [[cache.plain(each, i, 12, "squash") for i in range(len(each))] for each in (images, copies)]
    changes = abs(np.subtract(*pixels, dtype=float)).mean((1, 2, 3))
    assert np.median(changes) > 3 and changes.max() < 64


@pytest.mark.full
def test_lora_is_tried_on_the_best_frozen_transformer(tmp_path):
    backbones.define("toy_vit", Design(ViT(8, 1, 2, patch=4, grid=3)))
    low_rank = LowRank(steps=4, batch_size=8, head=Probe(steps=4, batch_size=8))
    recipe = dataclasses.replace(RECIPE, backbone="toy_vit", low_rank=low_rank)
    tables = dgjax.fit(recipe, coloured(0.5, 0.5, "abd"), tmp_path).card["tables"]
    finalists = {tuple(row[:2]) for row in tables["Finalists on held-out sources"][1:]}
    assert finalists >= {
        ("toy_vit", "a head alone"),
        ("toy_vit", "LoRA, with none"),
        ("any_colour", "fine-tuned, with none"),
    }
