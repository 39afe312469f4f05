"""Penalties over pairs of domains are those of a plain loop, in a program that does not grow with them."""

from itertools import combinations

import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from dgjax.algorithms.coral import coral
from dgjax.algorithms.core.losses import mean_over_pairs
from dgjax.algorithms.dmg import soft_iou
from dgjax.algorithms.mmd import BANDWIDTHS, mmd


def coral_of_two(x, y):
    return np.mean((x.mean(0) - y.mean(0)) ** 2) + np.mean((np.cov(x.T) - np.cov(y.T)) ** 2)


def mmd_of_two(x, y):
    def kernel(a, b):
        return sum(rbf_kernel(a, b, gamma).mean() for gamma in BANDWIDTHS)

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


def overlap(z):
    return mean_over_pairs(soft_iou(z[0]))


def overlap_of_two(x, y):
    return (x[0] * y[0]).sum() / (x[0] + y[0] - x[0] * y[0]).sum()


@pytest.mark.parametrize(
    ("penalty", "of_two"), [(coral, coral_of_two), (mmd, mmd_of_two), (overlap, overlap_of_two)]
)
def test_a_penalty_is_the_mean_over_pairs_in_a_program_of_one_size(penalty, of_two):
    z = np.random.default_rng(0).random((6, 30, 4))
    expected = np.mean([of_two(z[:, i], z[:, j]) for i, j in combinations(range(30), 2)])
    assert jax.jit(penalty)(z) == pytest.approx(expected, rel=1e-4)
    few, many = (len(jax.jit(jax.grad(penalty)).lower(z[:, :k]).as_text().splitlines()) for k in (3, 30))
    assert many < 1.2 * few
