import math

import numpy as np
import pytest
import sklearn.metrics
from scipy import special, stats

from dgjax.scoring import metrics, paired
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
    assert (scores["low"], scores["high"]) == pytest.approx(stats.binomtest(2, 4).proportion_ci())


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
    assert 0.95 <= np.mean(held) < 1


def test_a_new_domain_has_students_prediction_interval():
    half = stats.t(3).ppf(0.975) * np.std([0.5, 0.55, 0.6, 0.65], ddof=1) * math.sqrt(1.25)
    found = metrics.new_domain_interval([0.5, 0.55, 0.6, 0.65], [1000, None, 1000, 1000])
    assert found == pytest.approx((0.575 - half, 0.575 + half))


def test_a_few_images_that_agree_promise_little_of_a_new_domain():
    assert metrics.new_domain_interval([1, 1], [10, 10]) == pytest.approx((0.025 ** (1 / 10), 1))


def binary(margins, positive, groups=None):
    logits = np.stack([np.zeros(len(margins)), margins], 1)
    columns = {} if groups is None else {"groups": np.asarray(groups)}
    return Predictions.of("ny", logits, labels=np.where(positive, "y", "n"), **columns)


def test_the_recall_of_one_image_promises_little():
    recalls = metrics.recall_scores(binary([1, -1, -1, 1], [True, False, False, False], [0, 1, 1, 2]))
    assert recalls["y"] == pytest.approx((1, 0.025, 1, 1, 1))
    assert (recalls["n"].images, recalls["n"].groups) == (3, 2)


def auroc(table, name="y"):
    return metrics.detection(table, name).get("auroc")


def test_auroc_by_hand():
    mixed = binary([0.1, 0.4, 0.4, 0.8, 0.3], [False, False, True, True, True])
    assert auroc(mixed).value == auroc(mixed, "n").value == pytest.approx(4.5 / 6)
    z = stats.norm.ppf(0.975)  # with one image of each class, the interval is Wilson's for one trial
    assert auroc(binary([-1, 1], [False, True]))[:3] == pytest.approx((1, 1 / (1 + z**2), 1))
    assert auroc(binary([1, -1], [False, True]))[:3] == pytest.approx((0, 0, z**2 / (1 + z**2)))
    assert auroc(binary([90, 80], [True, False])).value == 1  # though both probabilities round to 1
    assert auroc(binary([1, 2], [True, True])) is None


def test_each_class_is_scored_as_scikit_learn_scores_it():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=90)
    logits = np.eye(3)[labels] + random.normal(size=(90, 3))
    table = Predictions.of("abc", logits, labels=np.array([*"abc"])[labels])
    precision, recall, f1, _ = sklearn.metrics.precision_recall_fscore_support(labels, logits.argmax(1))
    areas = sklearn.metrics.roc_auc_score(labels, special.softmax(logits, 1), multi_class="ovr", average=None)
    for key, expected in dict(precision=precision, recall=recall, f1=f1, auroc=areas).items():
        scores = [metrics.detection(table, name)[key] for name in "abc"]
        assert [score.value for score in scores] == pytest.approx(expected)
        assert all(score.low < score.value < score.high for score in scores)


def test_intervals_hold_the_truth_for_a_rare_class_among_patients():
    random = np.random.default_rng(0)
    recall = stats.norm.cdf(0.75)
    truths = [stats.norm.cdf(1.5 / math.sqrt(2)), recall, stats.norm.cdf(0.75) - stats.norm.cdf(0.25)]
    found = []
    for _ in range(200):
        groups = np.repeat(np.arange(60), random.integers(1, 12, 60))
        positive = (np.arange(60) < 12)[groups]
        noise = random.normal(size=60)[groups]
        sign = np.where(positive, 1, -1)
        good = binary(0.75 * sign + noise, positive, groups)
        poor = binary(0.25 * sign + noise, positive, groups)
        scores = [auroc(good), metrics.balanced_score(good), paired.accuracy_gain(good, poor)]
        found.append([(score.low, score.high) for score in scores])
    low, high = np.transpose(found, (2, 0, 1))
    assert ((low <= truths) & (truths <= high)).mean(0).min() >= 0.92
    assert (high - low).mean(0).max() < 0.35


def test_images_of_equal_confidence_are_answered_together():
    found = metrics.error_by_coverage(np.array([0.7, 0.9, 0.7, 0.6]), np.array([True, True, False, False]))
    assert np.array(found).tolist() == [[0.9, 0.7, 0.6], [1, 3, 4], [0, 1, 2]]
