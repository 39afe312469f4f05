"""How far apart the domains lie in feature space, baseline against model (LRDG's figure 2 and table 4)."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dgjax.analysis import divergence, drawing
from dgjax.analysis.study import Finding, NotApplicableError, Study
from dgjax.runtime.console import progress

MOST_IMAGES = 2000  # of a domain: an SVM's cost grows faster than their square
MOST_ROWS = 28

Entry = dict[str, Any]


def source_distance(study: Study) -> Finding:
    study.require_sources(2)
    views = {name: _distinct(study, name) for name in study.sources}
    entries: list[Entry] = [
        {"domains": [a, b]} | {view: _measure(views[a][view], views[b][view]) for view in study.captions}
        for a, b in progress(list(itertools.combinations(study.sources, 2)), desc="source pairs", unit="pair")
    ]
    labels = [" / ".join(map(drawing.short, entry["domains"])) for entry in entries]
    figure = _draw(study, entries, labels)
    summary = _summary(study, entries)
    return Finding("Proxy A-distance between sources", figure, {"pairs": entries}, study.sources, summary)


def target_distance(study: Study) -> Finding:
    study.require_target()
    study.require_sources(1)
    entries = [_to_closest_mixture(study, name) for name in progress(study.targets, desc="mixtures")]
    numbers = {
        "targets": entries,
        "mixture_chosen_on": next(iter(study.captions)),
        "search": "exhaustive" if divergence.is_exhaustive(len(study.sources)) else "local",
    }
    title = "Proxy A-distance from the target to its closest mixture of sources"
    figure = _draw(study, entries, list(map(_mixture_label, entries)))
    return Finding(title, figure, numbers, list(study.samples), _summary(study, entries))


def _distinct(study: Study, domain: str) -> dict[str, np.ndarray]:
    """A domain's views with one image of each group. A patient or a copy could fall in both halves."""
    first = np.sort(np.unique(study.samples[domain].groups, return_index=True)[1])[:MOST_IMAGES]
    if len(first) < divergence.FEWEST:
        raise NotApplicableError(
            f"it needs {divergence.FEWEST} distinct images of each domain, and {domain} has {len(first)} "
            "when a group counts once"
        )
    return {view: features[first] for view, features in study.views([domain]).items()}


def _measure(first: np.ndarray, second: np.ndarray) -> Entry:
    distance = divergence.proxy_a_distance(first, second)
    return distance._asdict() | {"interval": list(distance.interval)}


def _to_closest_mixture(study: Study, target: str) -> Entry:
    """As in the paper, the baseline's features choose the mixture, and both models are measured on it."""
    domains = [_distinct(study, name) for name in (target, *study.sources)]
    size = min(len(views["model"]) for views in domains)
    sets = {view: [views[view][:size] for views in domains] for view in study.captions}
    unseen, *sources = next(iter(sets.values()))
    tenths = divergence.closest_mixture(sources, unseen)
    weights = {name: share / 10 for name, share in zip(study.sources, tenths, strict=True)}
    measured = {view: _measure(divergence.mix(rest, tenths), own) for view, (own, *rest) in sets.items()}
    return {"target": target, "mixture": weights} | measured


def _mixture_label(entry: Entry) -> str:
    parts = [f"{weight:g}×{drawing.short(name, 16)}" for name, weight in entry["mixture"].items() if weight]
    return f"{drawing.short(entry['target'])} /\n{textwrap.fill(' + '.join(parts), 45)}"


def _summary(study: Study, entries: Sequence[Entry]) -> str:
    means = {view: np.mean([entry[view]["pad"] for entry in entries]) for view in study.captions}
    return "mean PAD " + ", ".join(f"{means[view]:.2f} {name}" for view, name in study.captions.items())


def _draw(study: Study, entries: Sequence[Entry], labels: Sequence[str]) -> Figure:
    """A row per pair. The paper's scatter plot hides its points when they all lie near (2, 2)."""
    shown = sorted(np.argsort([-entry["model"]["pad"] for entry in entries], kind="stable")[:MOST_ROWS])
    lines = max(label.count("\n") + 1 for label in labels)
    figure = drawing.canvas(7.5, 0.9 + len(shown) * max(0.4, 0.2 * lines + 0.1))
    axes = figure.subplots()
    rows = np.arange(len(shown))
    for i, (view, caption) in enumerate(study.captions.items()):
        pad, low, high = np.array([[entries[k][view]["pad"], *entries[k][view]["interval"]] for k in shown]).T
        y = rows + 0.3 * (i - (len(study.captions) - 1) / 2)
        colour = "C0" if view == "model" else "#666666"
        axes.hlines(y, low, high, color=colour)
        axes.plot(pad, y, "o" if view == "model" else "s", color=colour, label=caption)
    axes.set_yticks(rows, [labels[k] for k in shown])
    axes.set(xlim=(min(0, axes.get_xlim()[0]), 2.05), ylim=(len(shown) - 0.5, -0.5))
    axes.set_xlabel("PAD and its 95% interval (0: alike, 2: separable)")
    axes.grid(axis="x")
    cut = f"the {len(shown)} farthest of {len(entries)} pairs" if len(shown) < len(entries) else None
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, title=cut)
    return figure
