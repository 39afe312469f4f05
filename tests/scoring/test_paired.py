import numpy as np
import pytest
from scipy import stats

from dgjax.scoring import paired
from dgjax.scoring.paired import Pair, difference
from dgjax.scoring.predictions import Predictions


def pair(gains, places=None):
    gains = np.asarray(gains)
    return Pair(gains.mean(), np.arange(len(gains)) if places is None else places, gains)


def simulate(rng, seeds, images, seed_spread, shared, effect=0.0, targets=1):
    """Each image favours one model on every seed with probability `shared`, and is noise otherwise.

    Every seed shifts the odds of all images, and scores its own four fifths of them, as DomainBed does.
    The true difference is `effect`.
    """
    shifts = effect + seed_spread * rng.standard_normal(seeds)
    found = []
    for _ in range(targets):
        fixed, lasting = rng.random(images) < shared, rng.choice([-1, 1], images)
        pairs = []
        for shift in shifts / (1 - shared):
            draw, places = rng.random(images), rng.permutation(images)[: images * 4 // 5]
            noise = (draw < 0.1 + shift / 2).astype(int) - (draw > 0.9 + shift / 2)
            pairs.append(pair(np.where(fixed, lasting, noise)[places], places))
        found.append(pairs)
    return found


def coverage(rounds, **world):
    rng, truth = np.random.default_rng(0), world.get("effect", 0.0)
    intervals = (difference(simulate(rng, **world)) for _ in range(rounds))
    return np.mean([each.low <= truth <= each.high for each in intervals])


@pytest.mark.parametrize(
    "world",
    [
        dict(seeds=2, images=500, seed_spread=0.04, shared=0.0),
        dict(seeds=3, images=500, seed_spread=0.04, shared=0.1, effect=0.03),
        dict(seeds=10, images=200, seed_spread=0.0, shared=0.3),
        dict(seeds=5, images=200, seed_spread=0.04, shared=0.1, targets=3),
    ],
)
def test_the_interval_covers_the_truth_without_being_useless(world):
    assert 0.93 <= coverage(600, **world) <= 0.995


def test_seeds_alone_would_miss_the_luck_of_the_test_set():
    rng = np.random.default_rng(0)
    worlds = (simulate(rng, seeds=10, images=200, seed_spread=0.0, shared=0.3) for _ in range(200))
    intervals = [difference([[Pair(each.difference) for each in world[0]]]) for world in worlds]
    assert np.mean([each.low <= 0 <= each.high for each in intervals]) < 0.6


def test_without_images_it_is_the_paired_t_interval():
    values = [0.02, 0.035, 0.03, 0.041]
    found = difference([[Pair(value) for value in values]])
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert (found.covers, found.verdict) == ("seeds", "better")
    assert difference([[Pair(-value) for value in values]]).verdict == "worse"


def test_one_seed_gives_no_error_bar_and_no_verdict():
    found = difference([[pair([1] * 300 + [-1] * 100 + [0] * 600)]])
    assert found.low == pytest.approx(0.2 - 1.96 * np.sqrt(400 - 1000 * 0.2**2 + 2) / 1000, abs=1e-5)
    assert (found.covers, found.verdict) == ("test images", "cannot tell")


@pytest.mark.parametrize("wins", range(9))
def test_seeds_that_agree_on_a_few_images_decide_as_the_sign_test_does(wins):
    found = difference([[pair([1] * wins + [0] * (1000 - wins))] * 3])
    assert (found.verdict == "better") == (2 * 0.5**wins < 0.05)


def test_a_patient_counts_once_in_a_paired_interval():
    gains = np.array([1] * 6 + [-1] * 2 + [0] * 12)
    alone = difference([[pair(gains)]])
    repeated = difference([[pair(np.repeat(gains, 30), np.repeat(np.arange(20), 30))]])
    assert repeated[:3] == pytest.approx(alone[:3])


def test_seeds_stored_by_place_and_by_id_do_not_pass_for_other_images():
    gains = np.array([1] * 6 + [-1] * 2 + [0] * 12)
    by_id = pair(gains, np.arange(20, dtype=np.uint64) + 1000)
    assert difference([[pair(gains), by_id]])[:3] == pytest.approx(difference([[pair(gains)] * 2])[:3])


def predictions(right):
    logits = np.eye(2)[np.asarray(right, int)]
    return Predictions.of("xy", logits, labels=np.full(len(logits), "y"))


def test_the_gain_of_two_given_models_is_worked_by_hand():
    """Six wins and two losses in twenty: the squared deviations sum to 7.2, and the pseudo-counts add 2."""
    model = predictions([1] * 6 + [0] * 2 + [1] * 12)
    baseline = predictions([0] * 6 + [1] * 14)
    half = stats.t.ppf(0.975, 19) * np.sqrt(9.2) / 20
    assert paired.accuracy_gain(model, baseline)[:3] == pytest.approx((0.2, 0.2 - half, 0.2 + half))
    assert paired.in_loss(model, baseline).difference == pytest.approx(0.2)  # each logit differs by 1


@pytest.mark.parametrize("confidence", [0.85, 0.975])
def test_equal_models_are_told_apart_as_seldom_as_the_confidence_says(confidence):
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(100), 3)
    weights = rng.dirichlet(np.full(300, 10))
    pairs = (Pair.of(rng.normal(size=100)[patients], patients, weights) for _ in range(1000))
    mistakes = np.mean([paired.is_clear([each], confidence) for each in pairs])
    assert mistakes == pytest.approx(1 - confidence, rel=0.4)


def test_a_gain_that_differs_between_domains_is_not_clear():
    def domains(*means):
        return [pair(mean + np.tile([-0.01, 0.01], 50)) for mean in means]

    assert paired.is_clear(domains(0.1, 0.12, 0.11), 0.85)
    assert not paired.is_clear(domains(0.5, -0.1, -0.07), 0.85)
