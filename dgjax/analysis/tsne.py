"""t-SNE of the features, and how tightly each class lies (DISPEL's figures 3 and 4, and table 9)."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from dgjax.analysis import drawing, global_mask
from dgjax.analysis.masks import has_instance_masks
from dgjax.analysis.study import Finding, NotApplicableError, Study, within_class_share
from dgjax.runtime.console import progress

FEWEST_POINTS = 8
MOST_POINTS = 2000
MOST_COLOURS = 10


def tsne(study: Study) -> Finding:
    study.require_sources(1)
    domains = list(study.samples)
    return _finding(study, "t-SNE of the features of every domain", domains, study.views(domains), domains)


def tsne_target(study: Study) -> Finding:
    study.require_target()
    views = study.views(study.targets)
    used = study.targets
    if has_instance_masks(study) and study.sources:
        masked = study.rows(study.targets).features * global_mask.matching(study)
        views = {"baseline": views["baseline"], "global_mask": masked, "model": views["model"]}
        used = list(study.samples)
    return _finding(
        study, f"t-SNE of the features of {drawing.listed(study.targets)}", study.targets, views, used
    )


def project(features: np.ndarray, seed: int) -> np.ndarray:
    """Two coordinates per row, by t-SNE of the first 50 principal components."""
    centred = features - features.mean(0, dtype=np.float64)
    components = PCA(min(50, *features.shape), random_state=seed).fit_transform(centred / centred.std())
    start = "pca" if components.shape[1] > 1 else "random"
    perplexity = min(30, (len(features) - 1) / 3)
    return TSNE(perplexity=perplexity, init=start, max_iter=750, random_state=seed).fit_transform(components)


def within_class_variance(points: np.ndarray, classes: np.ndarray) -> float | None:
    """A coordinate's variance in a class, averaged over coordinates and over classes of 2 or more rows."""
    members = [points[classes == name] for name in np.unique(classes)]
    variances = [rows.var(0, ddof=1).mean() for rows in members if len(rows) > 1]
    return float(np.mean(variances)) if variances else None


def _finding(
    study: Study, title: str, domains: list[str], views: dict[str, np.ndarray], used: list[str]
) -> Finding:
    rows = study.rows(domains)
    captions = study.captions | {"global_mask": "global mask"}
    # Shuffled, so that no domain is painted over the others.
    at = np.random.default_rng(study.seed).permutation(len(rows.truth))[:MOST_POINTS]
    if len(at) < FEWEST_POINTS:
        raise NotApplicableError(f"it needs {FEWEST_POINTS} images, and has {len(at)}")
    for view, features in views.items():
        if not np.ptp(features[at], axis=0).any():
            raise NotApplicableError(f"the features ({captions[view]}) are the same for every image")
    points = {
        view: project(views[view][at], study.seed) for view in progress(views, desc="t-SNE", unit="map")
    }
    spreads = {view: _spread(views[view][at], points[view], rows.truth[at]) for view in views}
    groupings = {"class": rows.truth[at]} | ({"domain": rows.domain[at]} if len(domains) > 1 else {})
    shares = {view: _percent(spreads[view]["within_class_share"]) for view in views}
    panels = [(f"{captions[v]}\n{shares[v]} of feature variance within classes", points[v]) for v in views]
    summary = "variance within classes " + ", ".join(f"{shares[view]} {captions[view]}" for view in views)
    numbers = {"images_of": domains, "points": len(at)} | spreads
    return Finding(title, _draw(study, panels, groupings), numbers, used, summary)


def _percent(share: float | None) -> str:
    return "an unknown share" if share is None else f"{share:.1%}"


def _spread(features: np.ndarray, points: np.ndarray, classes: np.ndarray) -> dict[str, Any]:
    """The paper's measure is in t-SNE's arbitrary units. The share has none, so shrinking cannot lower it."""
    return {
        "tsne_within_class_variance": within_class_variance(points, classes),
        "within_class_share": within_class_share(features, classes),
    }


def _draw(study: Study, panels: list[tuple[str, np.ndarray]], groupings: dict[str, np.ndarray]) -> Figure:
    figure = drawing.canvas(3.3 * len(panels) + 1.8, 3.1 * len(groupings) + 0.2)
    grid = figure.subplots(len(groupings), len(panels), squeeze=False)
    for row, (kind, names) in zip(grid, groupings.items(), strict=True):
        colours = drawing.colours(drawing.commonest(names, MOST_COLOURS))
        for axes, (_, points) in zip(row, panels, strict=True):
            _scatter(axes, points, names, colours)
        labels = [
            drawing.short(name) + (f" ({study.role(name)})" if kind == "domain" else "") for name in colours
        ]
        others = len(np.unique(names)) - len(colours)
        dots = list(colours.values())
        if others > 0:
            dots.append("#dddddd")
            labels.append(f"{others} more")
        keys = [row[-1].plot([], [], "o", color=colour)[0] for colour in dots]
        row[-1].legend(
            keys, labels, title=f"by {kind}", alignment="left", loc="upper left", bbox_to_anchor=(1, 1)
        )
    for axes, (caption, _) in zip(grid[0], panels, strict=True):
        axes.set_title(caption, fontsize=9)
    return figure


def _scatter(axes: Axes, points: np.ndarray, names: np.ndarray, colours: dict[str, Any]) -> None:
    named = np.isin(names, list(colours))
    size = float(np.clip(5000 / len(points), 5, 30))
    x, y = points.T
    axes.scatter(x[~named], y[~named], s=size, color="#dddddd", linewidths=0)
    axes.scatter(x[named], y[named], s=size, color=[colours[name] for name in names[named]], linewidths=0)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color=drawing.GREY)
