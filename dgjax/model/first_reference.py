"""Opens version 1 of a reference, which stored the features of single images and a radius for each."""

from dataclasses import dataclass

import numpy as np

from dgjax.model.heads import unit
from dgjax.model.linear import Examples
from dgjax.model.reference import INSIDE, LEAST_IMAGES, Reference, Thresholds

SITE = -1  # the label of the images that a model had been adapted to


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstReference(Reference):
    """Marks images exactly as the stored model did. Only its statistics are ever saved or adapted."""

    directions: np.ndarray
    radii: np.ndarray
    stored_shifted: float

    def distances(self, features: np.ndarray) -> np.ndarray:
        nearest = ((1 - unit(features) @ self.directions.T) / self.radii).min(1)
        return np.where(np.isnan(nearest), np.inf, nearest)

    @property
    def shifted(self) -> float:
        return self.stored_shifted


def migrate(arrays: dict[str, np.ndarray]) -> Reference | None:
    finite = np.isfinite(arrays["features"]).all(1) & np.isfinite(arrays["radii"])
    features, labels, radii = (arrays[name][finite] for name in ("features", "labels", "radii"))
    thresholds = Thresholds.of(arrays["confidence"], arrays["right"]) if "right" in arrays else None
    source_radii = np.unique(radii[labels != SITE])  # all images of a source had its radius
    members = [(radii == radius) & (labels != SITE) for radius in source_radii]
    sources = [Examples(features[own], labels[own]) for own in members]
    reference = Reference.of(sources, [features[:0]] * len(sources), thresholds) if sources else None
    if reference is None:
        return None

    regions = reference.regions
    if len(regions) == len(sources):
        # The validation images are gone, but each radius shows how much farther out they lay.
        stretches = (
            radius / _own_radius(own.features) for radius, own in zip(source_radii, sources, strict=True)
        )
        regions = tuple(r._replace(radius=r.radius * s) for r, s in zip(regions, stretches, strict=True))
    reference = Reference(regions, reference.classes)
    site = np.unique(features[labels == SITE], axis=0)
    return FirstReference(
        (*regions, reference.site_region(site)) if len(site) >= LEAST_IMAGES else regions,
        reference.classes,
        thresholds,
        directions=unit(features),
        radii=radii,
        stored_shifted=arrays["shifted"].item(),
    )


def _own_radius(features: np.ndarray) -> float:
    """The radius that a source's training images alone would have given it."""
    cosines = unit(features) @ unit(features).T
    np.fill_diagonal(cosines, -1)
    return float(np.quantile(1 - cosines.max(1), INSIDE, method="higher")) + 1e-6
