"""Folds for cross-validation that divide no group."""

import numpy as np


def group_folds(groups: np.ndarray, labels: np.ndarray, folds: int, seed: int = 0) -> np.ndarray:
    """Each image's fold, from 0 to `folds` - 1. With fewer groups than folds, the last folds are empty.

    The largest groups come first, and groups of one size in random order. Each goes to the fold that has
    least of its labels so far, and of those to the smallest. A label may stand for any stratum, such as a
    class within a domain.
    """
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    strata, stratum_of = np.unique(labels, return_inverse=True)
    members = np.split(np.argsort(group_of, kind="stable"), np.cumsum(sizes)[:-1])
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]

    counts = np.zeros((folds, len(strata)), np.int64)
    fold_of = np.zeros(len(groups), np.int64)
    for group in order:
        own = np.bincount(stratum_of[members[group]], minlength=len(strata))
        fold = np.lexsort((counts.sum(axis=1), counts @ own))[0]
        counts[fold] += own
        fold_of[members[group]] = fold
    return fold_of
