import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from threadpoolctl import threadpool_limits

from dgjax.analysis import divergence
from dgjax.analysis.divergence import apportion, closest_mixture, mix, mixtures, proxy_a_distance


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


def cloud(seed, rows, centre=0.0, width=8):
    return np.random.default_rng(seed).normal(size=(rows, width)) + centre


def test_one_distribution_scores_zero_on_average_even_with_unequal_sets():
    # If the sets were not cut to one size, always naming the larger would score 1.2.
    pads = [
        proxy_a_distance(cloud(2 * s, 40, width=30), cloud(2 * s + 1, 160, width=30)).pad for s in range(50)
    ]
    assert abs(np.mean(pads)) < 0.1
    assert min(pads) < 0


def test_separable_sets_score_two():
    distance = proxy_a_distance(cloud(0, 100), cloud(1, 100, 5.0))
    assert (distance.pad, distance.error, distance.test_images) == (2, 0, 100)
    # The upper limit for no errors in n solves (1 − ε)ⁿ = 0.025.
    assert distance.interval == pytest.approx((2 - 4 * (1 - 0.025 ** (1 / 100)), 2), abs=1e-4)


def test_two_gaussians_score_what_their_bayes_error_gives():
    distance = proxy_a_distance(cloud(0, 1000, width=2), cloud(1, 1000, np.array([2, 0]), width=2))
    low, high = distance.interval
    assert low < 2 * (1 - 2 * norm.cdf(-1)) < high < low + 0.2


def test_scale_and_offset_do_not_count():
    first, second = cloud(0, 100), cloud(1, 100, 0.5)
    assert proxy_a_distance(first / 1024 + 3, second / 1024 + 3) == proxy_a_distance(first, second)


def test_features_that_never_vary_score_zero():
    assert proxy_a_distance(np.ones((9, 4)), np.ones((9, 4))).pad == 0


def test_the_test_half_chooses_nothing():
    def spoiled(rows):
        return np.concatenate([rows[:30], np.full_like(rows[30:], np.nan)])

    sources, target = [cloud(0, 60), cloud(1, 60, 1.0)], cloud(2, 60, 0.5)
    assert closest_mixture(list(map(spoiled, sources)), spoiled(target)) == closest_mixture(sources, target)
    swapped = (np.concatenate([a[:30], b[30:]]) for a, b in (sources, sources[::-1]))
    straight, crossed = proxy_a_distance(*sources), proxy_a_distance(*swapped)
    assert crossed.penalty == straight.penalty
    assert crossed.pad == pytest.approx(-straight.pad) and straight.pad > 1


def test_three_sources_have_the_papers_66_mixtures():
    found = list(mixtures(3))
    assert len(set(found)) == len(found) == 66
    assert {sum(tenths) for tenths in found} == {10}


def test_largest_remainders_get_the_spare_images():
    assert apportion((1, 6, 3), 7).tolist() == [1, 4, 2]  # 0.7, 4.2, 2.1


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(list(mixtures(3))), st.lists(st.integers(8, 99), min_size=3, max_size=3))
def test_a_mixture_repeats_no_row_and_keeps_the_halves_apart(tenths, sizes):
    train, test = divergence.halves(mix([1000 * i + np.arange(n) for i, n in enumerate(sizes)], tenths))
    half = min(sizes) // 2
    assert len({*train, *test}) == 2 * half
    assert (train % 1000 < half).all() and (test % 1000 >= half).all()
    for part in (train, test):
        assert np.all(abs(np.bincount(part // 1000, minlength=3) - half * np.array(tenths) / 10) < 1)


@pytest.mark.parametrize("tenths", [(3, 7), (0, 4, 0, 6, 0)], ids=["exhaustive", "local"])
def test_the_search_finds_the_mixture_that_the_target_was_drawn_from(tenths):
    centres = 8 * np.eye(len(tenths))
    sources = [cloud(i, 160, centre, len(tenths)) for i, centre in enumerate(centres)]
    target = cloud(9, 160, centres[np.tile(np.repeat(range(len(tenths)), tenths), 16)], len(tenths))
    assert np.abs(np.subtract(closest_mixture(sources, target), tenths)).max() <= 1
