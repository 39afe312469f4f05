import collections

import numpy as np
import pytest

from benchmarks.sites import __main__ as sites
from benchmarks.sites import folds
from dgjax.algorithms import ERM
from dgjax.model.linear import Examples
from tests.support import QUICK


@pytest.mark.full
def test_a_record_has_what_the_tables_read(data, tmp_path):
    found = sites.measure(ERM(**QUICK, batch_norm="train"), data, [data.sources.train[0]], tmp_path)
    for part in sites.tables.FINE_TUNED.values():
        assert found[part]["images"] == 24 and 0 < found[part]["balanced_accuracy"] <= 1
    assert found["foreign"]["a"] <= 0.05


def test_the_folds_find_that_shift_undoes_an_offset_and_spares_the_sources():
    random, labels = np.random.default_rng(0), np.arange(120) % 2

    def domain(offset):
        features = random.normal(size=(120, 8)) / 4 + np.outer(labels + offset, np.eye(8)[0]) + 1
        return Examples(features.astype("f"), labels), np.arange(120)

    gains, shares = collections.defaultdict(list), collections.defaultdict(list)
    folds.measure({name: [domain(0), domain(2), domain(4)] for name in "ab"}, gains, shares)
    assert np.mean(gains["As it is", "shift"]) > 10
    assert not any(gains["Own sources", "shift"])
