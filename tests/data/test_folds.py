import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dgjax.data.splitting.folds import group_folds


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2)), min_size=1), st.integers(2, 5))
def test_no_group_is_divided_and_no_fold_is_needlessly_empty(rows, count):
    groups, labels = np.array(rows).T
    folds = group_folds(groups, labels, count)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert set(folds) == set(range(min(count, len(set(groups)))))


def test_folds_are_stratified_and_follow_the_seed():
    labels = np.repeat([0, 1], [30, 6])
    first, second = (group_folds(np.arange(36) // 2, labels, 3, seed) for seed in (0, 1))
    assert [np.bincount(labels[first == fold]).tolist() for fold in range(3)] == [[10, 2]] * 3
    assert first.tolist() != second.tolist()
