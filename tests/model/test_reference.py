import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

from dgjax.model.gaussian import Gaussian
from dgjax.model.heads import unit
from dgjax.model.linear import Examples
from dgjax.model.reference import HeldOut, Reference, Thresholds
from dgjax.scoring.predictions import Predictions

WIDTH = 64
CENTRES = np.random.default_rng(0).normal(size=(12, WIDTH)) + 1


def cloud(counts, scatter=0.3, offset=0, seed=1):
    labels = np.repeat(range(len(counts)), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
    return Examples((CENTRES[labels] + offset + scatter * noise).astype("f"), labels)


def reference_of(*sources):
    return Reference.of(sources, [source.features[:0] for source in sources])


def with_site(reference, features):
    return reference.with_sites([HeldOut(Predictions.of("ab", features[:, :2]), features)])


def unfamiliar(reference, rows):
    return reference.unfamiliar(reference.distances(rows)).mean()


def test_the_least_confidence_by_hand():
    found = Thresholds.of(np.array([0.9, 0.8, 0.7, 0.6, 0.6, 0.5]), np.array([1, 1, 1, 1, 0, 0], bool))
    # With the imagined mistake, the errors are 1/2, 1/3, 1/4, 2/6 with both at 0.6, and 3/7.
    assert [found.least_confidence(rate) for rate in (0.2, 0.25, 0.34, 0.5)] == [np.inf, 0.7, 0.6, 0.5]


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1), st.floats(0, 1))
def test_the_held_out_answers_keep_to_the_rate(rows, rate):
    confidence, correct = np.array([p / 10 for p, _ in rows]), np.array([right for _, right in rows])
    answered = correct[confidence >= Thresholds.of(confidence, correct).least_confidence(rate)]
    assert np.sum(~answered) <= rate * len(answered) + 1e-9


def test_a_gaussian_is_scikit_learns_probabilistic_pca():
    rows = np.random.default_rng(0).normal(size=(400, 10)) * np.geomspace(5, 1, 10) + 3
    ours, theirs = Gaussian.fit(rows), PCA(5).fit(rows)
    expected = cdist(rows, theirs.mean_[None], "mahalanobis", VI=theirs.get_precision())[:, 0] ** 2
    np.testing.assert_allclose(ours.distances(rows), expected * theirs.noise_variance_, rtol=1e-3)
    drawn = ours.sample(20_000, np.random.default_rng(1))
    np.testing.assert_allclose(np.cov(drawn.T), theirs.get_covariance(), atol=0.6)


def test_an_odd_image_cannot_be_read_from_the_components():
    rows = np.vstack([cloud([99]).features, CENTRES[1:2]])
    gaussian = Gaussian.fit(rows)
    assert np.square(gaussian.components @ unit(rows[-1] - gaussian.mean)).sum() < 0.5


def test_each_source_has_its_own_radius():
    def sources(seed, factor=1.0):
        return cloud([100] * 3, 0.05 * factor, seed=seed), cloud([100] * 3, 0.3 * factor, -2, seed)

    reference = Reference.of(sources(1), [source.features for source in sources(2)])
    for usual, wider in zip(sources(3), sources(3, factor=2), strict=True):
        assert 0 < unfamiliar(reference, usual.features) < 0.08
        assert unfamiliar(reference, wider.features) > 0.95
        assert not reference.has_shifted(reference.distances(usual.features))
        assert [reference.has_shifted(reference.distances(wider.features[:n])) for n in (9, 10)] == [
            False,
            True,
        ]
    assert unfamiliar(reference, np.full((1, WIDTH), np.nan)) == 1


@pytest.mark.parametrize("shots", [1, 2, 5, 9])
def test_few_images_of_a_site_leave_foreign_ones_unfamiliar(shots):
    reference = with_site(reference_of(cloud([40] * 12)), cloud([shots] * 12, offset=1).features)
    foreign = np.random.default_rng(5).normal(size=(100, WIDTH)) + 2
    assert unfamiliar(reference, foreign) == 1


def test_a_site_with_enough_images_becomes_familiar():
    reference, site = reference_of(cloud([40] * 3)), cloud([60] * 3, 0.5, offset=1).features
    assert unfamiliar(reference, site[::2]) > 0.9
    assert unfamiliar(with_site(reference, site[1::2]), site[::2]) < 0.15


@pytest.mark.parametrize("counts", [[30, 30, 1], [30, 2, 2], [1] * 12, [4, 1]])
def test_no_array_is_an_images_features_or_the_mean_of_two(counts):
    source = cloud(counts, scatter=1)
    with_copies = Examples(np.tile(source.features, (5, 1)), np.tile(source.labels, 5))
    lone_source, site = cloud([1], scatter=1, seed=2), cloud([1, 1], scatter=1, seed=3).features
    reference = reference_of(with_copies, lone_source)
    if counts == [4, 1]:  # the source's mean less the first class's would be the lone image
        assert reference.classes.labels.tolist() == [0]
    arrays = with_site(reference, site).as_arrays().values()
    stored = np.vstack([array for array in arrays if array.shape[-1] == WIDTH])
    images = np.vstack([source.features, lone_source.features, site])
    pairs = (images[:, None] + images).reshape(-1, WIDTH)
    assert (unit(stored) @ unit(pairs).T).max() < 0.96


def test_a_lone_image_is_in_no_mean_from_which_the_others_could_be_taken():
    with_it, without = (reference_of(cloud(counts)).as_arrays() for counts in ([30, 30, 1], [30, 30]))
    np.testing.assert_equal(with_it, without)
    assert reference_of(cloud([2, 2])) is None


def test_with_many_classes_it_is_about_as_large_as_the_head():
    random, labels = np.random.default_rng(0), np.arange(1800) % 1000
    sources = [
        Examples(random.normal(size=(1800, 256)).astype("f"), (labels + i * 800) % 1000) for i in range(3)
    ]
    reference = reference_of(*sources)
    assert len(reference.classes.labels) == 1000
    assert sum(array.nbytes for array in reference.as_arrays().values()) < 1.2 * 1000 * 256 * 4
