import math

import numpy as np
import pytest
from scipy import stats

from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions, concatenate


def table(correct, groups):
    logits = np.eye(2)[np.where(correct, 0, 1)]
    return Predictions.of("xy", logits, labels=np.full(len(logits), "x"), groups=np.asarray(groups))


def test_scores_by_hand():
    logits = np.log([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]])
    scores = metrics.scores(
        Predictions.of(["cat", "dog"], logits, labels=np.array(["cat", "dog", "dog", "elk"]))
    )
    assert (scores["images"], scores["accuracy"], scores["guessing_accuracy"]) == (4, 0.5, 0.5)
    assert scores["balanced_accuracy"] == pytest.approx((1 + 0.5 + 0) / 3)
    assert scores["loss"] == pytest.approx(-math.log(0.9 * 0.1 * 0.7) / 3)
    assert scores["entropy"] == pytest.approx((0.325083 + 0.610864) / 2, rel=1e-5)
    assert scores["calibration_error"] == pytest.approx((0.4 + 0.2) / 2)
    assert (scores["low"], scores["high"]) == pytest.approx(stats.beta(2.5, 2.5).interval(0.95))


def test_copies_do_not_narrow_an_interval():
    once = table(np.arange(20) < 15, np.arange(20))
    alone, copied = metrics.scores(once), metrics.scores(concatenate([once] * 30))
    assert copied["images"] == 600 and copied["effective_images"] == 20
    assert (copied["low"], copied["high"]) == pytest.approx((alone["low"], alone["high"]))


def test_the_interval_holds_the_truth_when_patients_are_right_or_wrong_whole():
    random = np.random.default_rng(0)
    held = []
    for _ in range(400):
        sizes = random.integers(1, 40, 25)
        groups = np.repeat(np.arange(25), sizes)
        accuracy = (random.random(25) < 0.7)[groups].mean()
        low, high = metrics.accuracy_interval(accuracy, metrics.effective_size(groups))
        held.append(low <= 0.7 <= high)
    assert 0.92 <= np.mean(held) <= 0.98


def test_a_new_domain_has_students_prediction_interval():
    half = stats.t(3).ppf(0.975) * np.std([0.5, 0.55, 0.6, 0.65], ddof=1) * math.sqrt(1.25)
    found = metrics.new_domain_interval([0.5, 0.55, 0.6, 0.65], [1000, None, 1000, 1000])
    assert found == pytest.approx((0.575 - half, 0.575 + half))


def test_a_few_images_that_agree_promise_little_of_a_new_domain():
    assert metrics.new_domain_interval([1, 1], [10, 10]) == pytest.approx(
        (stats.beta(10.5, 0.5).ppf(0.025), 1)
    )
