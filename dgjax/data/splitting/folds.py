"""Folds for cross-validation that divide no group."""

import warnings

import numpy as np


def group_folds(groups: np.ndarray, labels: np.ndarray, folds: int, seed: int = 0) -> np.ndarray:
    """Each image's fold, stratified by label. With fewer groups than `folds`, each group is a fold."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    values, group_of = np.unique(groups, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(values))[group_of]
    if len(values) <= folds or np.unique(labels, return_counts=True)[1].max() < folds:
        return shuffled % folds  # scikit-learn refuses so few
    fold_of = np.zeros(len(groups), np.int64)
    with warnings.catch_warnings(action="ignore"):  # of a class that has fewer images than there are folds
        splits = StratifiedGroupKFold(folds).split(labels, labels, shuffled)
        if len(values) == len(groups):  # far quicker
            splits = StratifiedKFold(folds, shuffle=True, random_state=seed).split(labels, labels)
        for fold, (_, held_out) in enumerate(splits):
            fold_of[held_out] = fold
    return fold_of
