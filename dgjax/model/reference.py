"""What a model remembers of its sources, so that it can doubt an image and adapt without them.

It holds statistics alone, each of several distinct images, so that a model can be handed to a stranger.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from dgjax.model.baseline import Baseline
from dgjax.model.gaussian import Gaussian
from dgjax.model.heads import unit
from dgjax.model.linear import Examples
from dgjax.scoring import metrics
from dgjax.scoring.predictions import Predictions

LEAST_IMAGES = 5  # distinct images behind any mean
LEAST_FOR_A_REGION = 16  # sources with fewer images share one region
LEAST_FOR_A_SITE = 64  # with fewer images, a site's region is no wider than a source's
LEAST_A_CLASS_FOR_A_SITE = 10  # the same, for each class on average
MOST_IMAGES = 1200  # for one Gaussian
MOST_FOR_A_BASELINE = 400
FOLDS = 5
INSIDE = 0.95  # a region's radius holds this share of its domain's images
SHIFTED = 0.8  # a set has shifted if its median image is farther than this share of each domain's
LEAST_FOR_A_SHIFT = 10  # images
MAX_ERROR = 0.05  # by default
ERROR_RATES = np.concatenate([np.arange(100) / 1000, np.arange(10, 101) / 100])


class HeldOut(NamedTuple):
    """Images of one domain, as a head that was not fitted on them sees them."""

    table: Predictions
    features: np.ndarray


class Thresholds(NamedTuple):
    """For each error rate, the lowest confidence that kept within it, on held-out sources or at a site."""

    rates: np.ndarray
    confidences: np.ndarray

    @classmethod
    def of(
        cls, confidence: np.ndarray, correct: np.ndarray, worth: float = 1.0, pseudo_count: int = 1
    ) -> Thresholds:
        """The error among the answered has a pseudo-count of mistakes. Each image counts `worth` times."""
        levels, answered, wrong = metrics.error_by_coverage(confidence.astype(np.float64), correct)
        errors = (worth * wrong + pseudo_count) / (worth * answered + pseudo_count)
        least = [levels[errors <= rate].min(initial=np.inf) for rate in ERROR_RATES]
        return cls(ERROR_RATES, np.array(least))

    def matched(self, old: np.ndarray, new: np.ndarray) -> Thresholds:
        """Thresholds at which a new head answers as many images as the old, given both heads' confidences."""
        answered = (old >= self.confidences[:, None]).sum(1)
        ranked = np.concatenate([[np.inf], np.sort(new)[::-1], [0]])
        return Thresholds(self.rates, (ranked[answered] + ranked[answered + 1]) / 2)

    def least_confidence(self, max_error: float) -> float:
        """A rate between two of `rates` gets the lower one's threshold."""
        return float(self.confidences[self.rates <= max_error][-1])


class Region(NamedTuple):
    """Where one domain's features lie, once scaled to length 1."""

    gaussian: Gaussian
    radius: float  # each has its own, since sketches lie closer together than paintings
    shifted: float  # as a share of the radius

    @classmethod
    def of(cls, train: np.ndarray, validation: np.ndarray | None = None) -> Region:
        """The radius is the larger of those from cross-validated training images and validation images."""
        rows = unit(_thinned(train))
        gaussian = Gaussian.fit(rows)
        fold = np.arange(len(rows)) % FOLDS
        unseen = [Gaussian.fit(rows[fold != i]).distances(rows[fold == i]) for i in range(FOLDS)]
        samples = [np.concatenate(unseen)]
        if validation is not None and len(validation):
            samples.append(gaussian.distances(unit(validation)))
        typical, radius = np.max([np.quantile(d, [SHIFTED, INSIDE], method="higher") for d in samples], 0)
        radius += 1e-9  # for rounding
        return cls(gaussian, float(radius), float(typical / radius))

    def distances(self, features: np.ndarray) -> np.ndarray:
        return self.gaussian.distances(unit(features)) / self.radius

    def moved_to(self, features: np.ndarray) -> Region:
        moved = self._replace(gaussian=self.gaussian._replace(mean=unit(features).mean(0)))
        typical = float(np.quantile(moved.distances(features), SHIFTED, method="higher"))
        return moved._replace(shifted=min(typical, 1.0))


class Classes(NamedTuple):
    """The mean features of each class that has enough images, and their shared scatter about those."""

    labels: np.ndarray
    means: np.ndarray
    scatter: Gaussian

    @classmethod
    def of(cls, examples: Examples) -> Classes | None:
        features, labels = (column[~_is_rare(examples.labels)] for column in examples)
        if not len(labels):
            return None
        known, places = np.unique(labels, return_inverse=True)
        means = np.stack([features[labels == label].mean(0) for label in known]).astype(np.float32)
        return cls(known, means, Gaussian.fit(_thinned(features - means[places])))

    def sample(self, per_class: int, random: np.random.Generator) -> Examples:
        means = np.repeat(self.means, per_class, axis=0)
        return Examples(means + self.scatter.sample(len(means), random), np.repeat(self.labels, per_class))


@dataclass(frozen=True, eq=False)
class Reference:
    """An image is familiar if it lies in some domain's region."""

    regions: tuple[Region, ...]
    classes: Classes | None
    thresholds: Thresholds | None = None  # without them, the model cannot abstain
    baselines: tuple[Baseline, ...] = ()  # of the sites that it was adapted to, or else of the sources

    @staticmethod
    def of(
        train: Sequence[Examples], validation: Sequence[np.ndarray], thresholds: Thresholds | None = None
    ) -> Reference | None:
        """From each source's features, as the head reads them. None if there are too few for a mean."""
        train = _without_lone_images([_distinct(source) for source in train])
        small = [i for i, source in enumerate(train) if len(source.labels) < LEAST_FOR_A_REGION]
        pools = [[i] for i in range(len(train)) if i not in small]
        if sum(len(train[i].labels) for i in small) >= LEAST_IMAGES:
            pools.append(small)
        if not pools:
            return None
        pooled = [_joined([train[i] for i in pool]) for pool in pools]
        held_out = [np.concatenate([validation[i] for i in pool]) for pool in pools]
        regions = tuple(Region.of(own.features, held) for own, held in zip(pooled, held_out, strict=True))
        return Reference(regions, Classes.of(_distinct(_joined(pooled))), thresholds)

    def with_baselines(self, sources: Sequence[HeldOut]) -> Reference:
        """From each source's validation images, if it has enough."""
        baselines = [
            Baseline.of(table.replace(distances=self.distances(features)), unit(features).mean(0))
            for table, features in sources
            if len(np.unique(features, axis=0)) >= LEAST_IMAGES
        ]
        return replace(self, baselines=tuple(baselines))

    def with_sites(self, sites: Sequence[HeldOut]) -> Reference | None:
        """Familiar with each site that has enough distinct images, and with those sites as its baselines."""
        least = LEAST_IMAGES if self.regions else LEAST_FOR_A_REGION
        sites = [site for site in sites if len(np.unique(site.features, axis=0)) >= least]
        regions = [self.site_region(site.features) for site in sites]
        baselines = [
            # A mean of its own would differ from the region's by the odd images, and so reveal them.
            Baseline.of(self._cross_validated(site), region.gaussian.mean)
            for site, region in zip(sites, regions, strict=True)
        ]
        new = Reference((*self.regions, *regions), self.classes, self.thresholds, tuple(baselines))
        return new if new.regions else None

    def site_region(self, features: np.ndarray) -> Region:
        """A few images of several classes lie so far apart that their own region would take in anything.

        If it is wider than every source's, they get the source's that fits them best, moved to their mean.
        """
        rows = np.unique(features, axis=0)
        site = Region.of(rows)
        classes = len(self.classes.labels) if self.classes else 0
        few = len(rows) < max(LEAST_FOR_A_SITE, LEAST_A_CLASS_FOR_A_SITE * classes)
        if few and self.regions and site.radius > max(region.radius for region in self.regions):
            moved = (region.moved_to(rows) for region in self.regions)
            return min(moved, key=lambda region: float(np.median(region.distances(rows))))
        return site

    def _cross_validated(self, site: HeldOut) -> Predictions:
        """The site's table, with each distance measured from a region that was fitted without that group."""
        rows = np.unique(site.table.ids, return_index=True)[1][:MOST_FOR_A_BASELINE]
        table = site.table.take(rows)
        features = site.features[rows]
        folds = np.unique_inverse(table.groups).inverse_indices % FOLDS
        if np.bincount(folds).max() > len(folds) / 2:
            folds = np.arange(len(folds)) % FOLDS
        distances = np.zeros(len(table))
        for fold in np.unique(folds):
            without = Reference((*self.regions, self.site_region(features[folds != fold])), None)
            distances[folds == fold] = without.distances(features[folds == fold])
        return table.replace(distances=distances)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """From each row to the nearest region, in radii."""
        nearest = np.min([region.distances(features) for region in self.regions], 0)
        return np.where(np.isnan(nearest), np.inf, nearest)

    def unfamiliar(self, distances: np.ndarray) -> np.ndarray:
        return distances > 1

    def has_shifted(self, distances: Sequence[float] | np.ndarray) -> bool:
        return len(distances) >= LEAST_FOR_A_SHIFT and bool(np.median(distances) > self.shifted)

    @property
    def shifted(self) -> float:
        """The median distance beyond which a set has shifted enough to adapt to without labels."""
        return max(0.5, *(region.shifted for region in self.regions))

    def as_arrays(self) -> dict[str, np.ndarray]:
        tree: dict[str, Any] = {"regions": {}}
        for i, region in enumerate(self.regions):
            limits = np.array([region.radius, region.shifted])
            tree["regions"][str(i)] = {"gaussian": region.gaussian._asdict(), "limits": limits}
        if self.classes:
            tree["classes"] = self.classes._asdict() | {"scatter": self.classes.scatter._asdict()}
        if self.thresholds:
            tree["thresholds"] = self.thresholds._asdict()
        tree["baselines"] = {str(i): baseline._asdict() for i, baseline in enumerate(self.baselines)}
        return traverse_util.flatten_dict(tree, sep="/")

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray]) -> Reference:
        tree = traverse_util.unflatten_dict(arrays, sep="/")
        stored = (tree["regions"][i] for i in sorted(tree["regions"], key=int))
        regions = tuple(Region(Gaussian(**each["gaussian"]), *each["limits"].tolist()) for each in stored)
        classes = None
        if "classes" in tree:
            classes = Classes(**tree["classes"] | {"scatter": Gaussian(**tree["classes"]["scatter"])})
        thresholds = Thresholds(**tree["thresholds"]) if "thresholds" in tree else None
        baselines = tuple(
            Baseline(**tree["baselines"][i]) for i in sorted(tree.get("baselines", {}), key=int)
        )
        return Reference(regions, classes, thresholds, baselines)


def _distinct(examples: Examples) -> Examples:
    first = np.unique(examples.features, axis=0, return_index=True)[1]
    return Examples(examples.features[first], examples.labels[first])


def _joined(parts: Sequence[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_IMAGES)).round().astype(int)]


def _is_rare(labels: np.ndarray) -> np.ndarray:
    return np.bincount(labels)[labels] < LEAST_IMAGES


def _without_lone_images(sources: Sequence[Examples]) -> Sequence[Examples]:
    """Drops rare classes that have few images in all, whose features the stored means would reveal."""
    labels = _joined(sources).labels
    rare = labels[_is_rare(labels)]
    if len(rare) >= LEAST_IMAGES:
        return sources
    return [Examples(*(column[~np.isin(source.labels, rare)] for column in source)) for source in sources]
