"""The rule that chooses among the recipe's candidates, and its time limit."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgjax.algorithms import LowRank, Recipe
from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.recipe.trials import Trial, choose, expected
from dgjax.errors import ConfigError
from dgjax.nets.backbones import get_backbone
from dgjax.scoring.metrics import beats_guessing
from dgjax.scoring.predictions import Predictions


def trial(*accuracies, images=200, patients=None, seed=0):
    """On each source it is right on so many of the images, and equally sure of all."""
    random, scored = np.random.default_rng(seed), []
    groups = np.arange(images) // (images // (patients or images))
    labels = groups % 2
    for source, accuracy in enumerate(accuracies):
        right = random.permutation(groups[-1] + 1)[groups] < accuracy * (groups[-1] + 1)
        logits = np.eye(2)[np.where(right, labels, 1 - labels)]
        scored.append((source, Predictions.of("xy", logits, labels=np.array([*"xy"])[labels], groups=groups)))
    return Trial({}, scored)


def test_a_trials_loss_is_the_entropy_of_its_accuracy():
    found = trial(0.8, 0.8)
    assert found.loss() == pytest.approx(-0.8 * np.log(0.8) - 0.2 * np.log(0.2), abs=1e-4)
    assert found.adjusted_accuracy == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("accuracies", "size", "clear"),
    [
        ((0.9, 0.9), {}, True),
        ((0.71, 0.71), {}, False),
        ((0.99, 0.65), {}, False),  # better on the mean, by one source alone
        ((0.8, 0.8), {"images": 10}, False),
        ((0.8, 0.8), {"images": 1000}, True),
        ((0.8, 0.8), {"images": 1000, "patients": 10}, False),
    ],
)
def test_a_lead_is_clear_only_over_enough_sources_and_patients(accuracies, size, clear):
    preferred, rival = trial(0.7, 0.7, **size), trial(*accuracies, **size, seed=1)
    assert rival.loss() < preferred.loss()
    assert rival.leads(preferred) == clear


def test_the_preferred_candidate_stays_unless_it_is_behind_on_every_measure():
    preferred = trial(0.7, 0.7)
    more_accurate = trial(0.71, 0.71, seed=1)
    assert choose([preferred, more_accurate]) is more_accurate
    sharper = dataclasses.replace(preferred, scored=[(i, t.scaled(1 + i)) for i, t in trial(0.6, 0.8).scored])
    assert sharper.loss() < preferred.loss() and choose([preferred, sharper]) is preferred


def test_the_estimate_is_not_the_winners_own_score():
    """Each candidate is good on one source alone, so whichever the other source chooses does poorly."""
    assert expected("ab", [trial(1.0, 0.5), trial(0.5, 1.0)])["accuracy"] == 0.5


def test_finding_a_rare_class_beats_guessing_but_being_less_accurate_does_not():
    def table(common_right):
        labels = np.array([*"x" * 90, *"y" * 10])
        predicted = np.arange(100) >= common_right
        return Predictions.of("xy", np.eye(2)[predicted.astype(int)], labels=labels)

    assert beats_guessing([table(83)])  # 93% against 90%, with every y found
    assert not beats_guessing([table(75)])
    assert not beats_guessing([table(100)])


def task_of(images, sources=4):
    return Task(("cat", "dog"), tuple(map(str, range(sources))), (images * 4 // 5 // sources,) * sources, 224)


@pytest.mark.parametrize(
    ("backbone", "published"), [("resnet18", 1.81e9), ("resnet50", 4.09e9), ("vit_b16", 17.56e9)]
)
def test_a_networks_cost_is_near_torchvisions_count_of_multiplications(backbone, published):
    assert get_backbone(backbone).operations(224) == pytest.approx(2 * published, rel=0.25)


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.integers(100, 3000), st.integers(1, 6), st.floats(6, 300), st.booleans())
def test_the_work_fits_the_minutes_and_more_minutes_never_give_less(images, sources, minutes, lora):
    recipe, task = Recipe(minutes=minutes, low_rank=LowRank() if lora else None), task_of(images, sources)
    planned = recipe.budget(task).minutes(recipe.gflops)
    assert planned <= minutes
    assert dataclasses.replace(recipe, minutes=2 * minutes).budget(task).minutes(recipe.gflops) >= planned


def test_what_does_not_fit_is_not_fetched_and_too_little_time_is_refused():
    task = task_of(1000)
    assert {"tuning", "siglip_b16"} <= Recipe(minutes=60).parents(task).keys()
    assert [*Recipe(minutes=2).parents(task)] == ["dinov2_small_concat"]
    with pytest.raises(ConfigError, match="Set minutes to at least 2,"):
        Recipe(minutes=0.5).check(task)


@pytest.mark.parametrize(("images", "steps"), [(100, 300), (1000, 300), (4000, 600), (100_000, 900)])
def test_a_larger_set_is_fine_tuned_for_longer(images, steps):
    assert Recipe().budget(task_of(images)).tunings[0].steps == steps


def test_images_too_small_for_the_network_are_enlarged_for_it():
    task = dataclasses.replace(task_of(1000), image_size=28)
    Recipe().check(task)
    assert {part.image_size for _, part in Recipe().workload(task).runs} == {32}


@pytest.mark.parametrize("own", [{"backbone": "resnet50"}, {"weights": "none"}, {"fine_tune": False}])
def test_a_network_that_was_asked_for_gets_no_rival(own):
    assert not Recipe(**own).workload(task_of(1000)).runs
