"""Whether a batch of images differs from the model's baseline, by four two-sample tests that need no labels.

The tests of confidence, distance and features allow for the batch's own mix of classes, so that a change in
the mix alone is not taken for a change in the images. Each group counts once, as the mean of its images.
"""

from typing import NamedTuple

import numpy as np
import scipy
from scipy import special

from dgjax.model.baseline import Baseline, mixture, signs
from dgjax.model.heads import unit
from dgjax.model.reference import Reference
from dgjax.scoring.predictions import Predictions

ALPHA = 0.05  # the rate of false alarms, over all tests
TESTS = 4  # each p-value is multiplied by this (Bonferroni)
LEAST_GROUPS = 5  # in a batch that can be judged
MOST_IMAGES = 1000  # of one batch. More would add little, since the baseline is no larger
ASSUMED_SIZE = 40  # images behind each mean of a reference that has no baselines
ASSUMED_FAR = 0.3  # the share of its images that may lie beyond `shifted`, which holds 80% of a source's
SIGN_TOLERANCE = 0.2  # standard deviations, within which a change is too small to report
FEATURE_TOLERANCE = 0.005  # the same, as a share of the features' variance
MIX_ALLOWANCE = 8.0  # how far the whitened features may move for each unit of χ² between the two mixes


class Comparison(NamedTuple):
    groups: int
    shares: np.ndarray  # of each predicted class in the batch
    p_values: dict[str, float]  # of the tests of the images. None is made on too few groups
    baseline: Baseline | None = None  # the mixture of domains that is closest to the batch


def compare(reference: Reference, table: Predictions, features: np.ndarray, adapted: bool) -> Comparison:
    """Without baselines, the regions stand in for them: the last alone, if the model was `adapted`."""
    distinct = np.unique(table.ids, return_index=True)[1]
    table = table.take(distinct)
    features = features[distinct]
    members = np.unique(table.groups)[:, None] == table.groups
    averaging = members / members.sum(1, keepdims=True)
    predicted = table.logits.argmax(1)
    shares = np.bincount(predicted, averaging.mean(0), len(table.classes))
    if len(members) < LEAST_GROUPS:
        return Comparison(len(members), shares, {})

    nearest = min(reference.regions, key=lambda region: float(np.median(region.distances(features))))
    whitened = nearest.gaussian.whiten(unit(features))
    regions = reference.regions[-1:] if adapted else reference.regions
    baselines = reference.baselines or [
        Baseline.assumed(r.gaussian.mean, ASSUMED_SIZE, len(shares)) for r in regions
    ]
    means = nearest.gaussian.whiten(np.array([each.mean for each in baselines]))
    baseline = mixture(baselines, _closest_mixture(averaging.mean(0) @ whitened - means))
    divergence = _divergence(shares, len(members), baseline)

    centred = whitened - nearest.gaussian.whiten(baseline.mean)
    found = {"features": _features_test(centred, averaging, baseline, divergence)}
    if reference.baselines:
        excess = averaging @ (signs(table) - baseline.class_signs[predicted])
        found["confidence"], found["distance"] = _signs_test(excess, baseline, divergence).tolist()
    else:
        far = np.sum(averaging @ table.distances > reference.shifted)
        found["distance"] = float(special.bdtrc(far - 1, len(members), ASSUMED_FAR))
    p_values = {test: min(1.0, TESTS * p) for test, p in found.items()}
    return Comparison(len(members), shares, p_values, baseline if reference.baselines else None)


def _closest_mixture(differences: np.ndarray) -> np.ndarray:
    """The weights w ≥ 0 with Σ w = 1 that give the shortest Σ w · difference."""
    system = np.vstack([differences.T, np.ones(len(differences))])
    target = np.append(np.zeros(differences.shape[1]), 1)
    weights = scipy.optimize.nnls(system, target)[0]
    return weights / weights.sum()


def _divergence(shares: np.ndarray, count: int, baseline: Baseline) -> float:
    """The χ² divergence between the two mixes, less what chance alone gives."""
    chance = baseline.shares * (1 - baseline.shares) * (1 / count + 1 / baseline.groups)
    excess = np.square(shares - baseline.shares) - chance
    return max(0.0, float(np.sum(excess / (baseline.shares + 1 / baseline.groups))))


def _signs_test(excess: np.ndarray, baseline: Baseline, divergence: float) -> np.ndarray:
    """One-sided t-tests that the model is less sure, and the images farther out, than is usual in a class."""
    variances = np.maximum(excess.var(0, ddof=1), baseline.variances) + 1e-12
    error = np.sqrt(variances * (1 / len(excess) + (1 + divergence) / baseline.groups))
    t = (excess.mean(0) - SIGN_TOLERANCE * np.sqrt(variances)) / error
    return special.stdtr(len(excess) - 1, -t)


def _features_test(rows: np.ndarray, averaging: np.ndarray, baseline: Baseline, divergence: float) -> float:
    """Dempster's (1958) test of two means in many dimensions. `rows` are relative to the baseline's mean.

    F = ‖mean‖² / its expected value without a change, with ν = (tr Σ)² / tr Σ² degrees of freedom.
    The baseline's groups are taken to vary as the batch's do, both between and within.
    """
    groups = averaging @ rows
    count, width = groups.shape
    mean = groups.mean(0)
    products = (groups - mean) @ (groups - mean).T
    variance = np.trace(products) / (count - 1) + 1e-12
    freedom = np.clip(variance**2 / (products[np.triu_indices(count, 1)].var() + 1e-24), 1, width)

    within = np.square(rows - groups[averaging.argmax(0)]).sum() / max(len(rows) - count, 1)
    between = max(variance - within * averaging.max(1).mean(), 0)
    chance = variance / count + between / baseline.groups + within / baseline.images
    allowed = chance.item() + FEATURE_TOLERANCE * (between + within) + MIX_ALLOWANCE * divergence
    return float(special.fdtrc(freedom, freedom * (count - 1), mean @ mean / allowed))


def with_mix(comparison: Comparison, reference: Reference) -> dict[str, float]:
    """All four p-values. The mix has changed if it is neither that of one domain nor that of the mixture."""
    if comparison.baseline is None:
        return comparison.p_values
    mix = max(_mix_test(comparison, each) for each in [comparison.baseline, *reference.baselines])
    return comparison.p_values | {"mix": min(1.0, TESTS * mix)}


def _mix_test(batch: Comparison, baseline: Baseline) -> float:
    """Fisher's exact test of each class's share, in both directions, with Bonferroni's correction."""
    from scipy import stats  # slow to import, and `predict` does not test the mix

    size = round(baseline.groups.item())
    here = np.round(batch.shares * batch.groups)
    chance = stats.hypergeom(batch.groups + size, here + np.round(baseline.shares * size), batch.groups)
    tails = [chance.cdf(here), chance.sf(here - 1)]
    return float(np.size(tails) * np.min(tails))
