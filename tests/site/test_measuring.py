import numpy as np
import pytest
from scipy import stats

from dgjax.model import linear
from dgjax.model.linear import Examples
from dgjax.model.reference import Classes, Thresholds
from dgjax.scoring.predictions import Predictions
from dgjax.site import measuring, operating_point
from dgjax.site.picking import spread_sample
from tests.site.test_adapt import HEAD, accuracy, cloud

NAMES = ["a", "b", "c"]


def table(right, count, groups=None):
    labels = np.repeat(["a", "b"], [right, count - right])
    groups = np.arange(count) if groups is None else groups
    return Predictions.of("ab", np.tile([1.0, 0], (count, 1)), labels=labels, groups=groups)


@pytest.mark.parametrize(
    ("groups", "others", "size"),
    [(None, np.inf, 60), (None, 60, 30), (None, 120, 40), (np.arange(60) % 10, np.inf, 10)],
)
@pytest.mark.parametrize("share", [0, 0.8, 1])
def test_the_interval_is_the_exact_one_for_both_samples_and_counts_a_patient_once(
    groups, others, size, share
):
    found = measuring.estimate(table(round(60 * share), 60, groups), others=others)
    exact = stats.binomtest(round(size * share), size).proportion_ci()
    assert (found["accuracy"], found["low"], found["high"]) == pytest.approx((share, *exact), abs=1e-9)


def test_skipped_images_are_wrong_at_the_lower_end_and_right_at_the_upper():
    found = measuring.estimate(table(30, 40), skipped=20)
    assert found["low"] == pytest.approx(stats.binomtest(30, 60).proportion_ci().low)
    assert found["high"] == pytest.approx(stats.binomtest(50, 60).proportion_ci().high)


@pytest.mark.parametrize("separation", [1, 4])
def test_an_operating_point_reaches_its_recall_on_average_and_its_interval_holds(separation):
    random = np.random.default_rng(0)
    labels = np.repeat(["a", "b"], [60, 39])
    recalls, held = [], []
    for _ in range(100):
        margins = random.normal(size=99) + separation * (labels == "b") - 1
        after = Predictions.of("ab", np.stack([np.zeros(99), margins], 1), labels=labels)
        outcome = measuring.Outcome({"bias": np.zeros(2)}, False, after, after, 0)
        moved, point = operating_point.at_recall(outcome, "b", 0.9)
        recalls.append(stats.norm.cdf(separation - 1 + moved.head["bias"][1]))
        held.append(point["recall"]["low"] <= recalls[-1])
    assert 0.885 < np.mean(recalls) < (0.915 if separation == 1 else 1)
    assert np.mean(held) >= 0.95


def test_labels_needed_by_hand():
    assert measuring.labels_needed(table(30, 60)) == 330  # 1.96² / 4 / 0.05² is 384
    assert measuring.labels_needed(table(900, 1000)) == 0


def test_a_shift_is_undone_and_a_good_head_is_kept():
    means = Classes.of(cloud([50] * 3))
    offset = np.array([5, 0, 0])
    moved = measuring.fit_and_measure(HEAD, means, cloud([20] * 3, offset), np.arange(60), NAMES)
    assert moved.refitted
    assert moved.before.correct.mean() < 0.7
    assert accuracy(moved.head, cloud([100] * 3, offset)) > 0.9

    kept = measuring.fit_and_measure(HEAD, means, cloud([20] * 3), np.arange(60), NAMES)
    z = cloud([100] * 3, offset).features
    assert not kept.refitted
    np.testing.assert_array_equal(linear.logits(kept.head, z).argmax(1), linear.logits(HEAD, z).argmax(1))


def test_labels_that_only_identify_the_patient_are_not_taken_for_accuracy():
    random = np.random.default_rng(0)
    patients = np.arange(120) // 4
    site = Examples(random.normal(size=(30, 200)).astype("f")[patients], patients % 3)
    head = {"kernel": random.normal(size=(200, 3)).astype("f") / 100, "bias": np.zeros(3, "f")}
    leaky, grouped = (
        measuring.fit_and_measure(head, None, site, g, NAMES) for g in (np.arange(120), patients)
    )
    assert leaky.after.correct.mean() > 0.95
    assert grouped.after.correct.mean() < 0.55
    assert grouped.after.confidence.mean() < 0.6
    assert grouped.thresholds.least_confidence(0.05) == np.inf


def test_nineteen_right_answers_allow_an_error_of_one_in_twenty_unless_they_are_of_few_patients():
    confidence, right = np.linspace(0.5, 1, 19), np.ones(19, bool)
    assert Thresholds.of(confidence, right).least_confidence(0.05) == 0.5
    assert Thresholds.of(confidence, right, worth=0.9).least_confidence(0.05) == np.inf


def test_matched_thresholds_answer_as_many_images():
    old = Thresholds(np.array([0.01, 0.05, 1]), np.array([np.inf, 0.8, 0]))
    new = old.matched(np.array([0.9, 0.5, 0.8]), np.array([0.3, 0.6, 0.4]))
    assert new.confidences == pytest.approx([np.inf, 0.35, 0.15])


def test_every_image_has_the_same_chance_and_every_cluster_its_share():
    site = cloud([20, 10, 5])
    z = site.features + 50 * np.eye(3)[site.labels]
    random = np.random.default_rng(0)
    samples = np.array([spread_sample(z, 7, random) for _ in range(1000)])
    assert all(np.bincount(site.labels[rows]).tolist() == [4, 2, 1] for rows in samples)
    for rows in (samples, samples[:, :2]):
        assert stats.chisquare(np.bincount(rows.ravel(), minlength=35)).pvalue > 0.001
    assert sorted(spread_sample(z, 35, random)) == list(range(35))
