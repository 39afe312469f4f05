"""A model's masks by class, beside a global mask (DISPEL's figure 5)."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dgjax.analysis import drawing, global_mask
from dgjax.analysis.study import Finding, NotApplicableError, Rows, Study, within_class_share

MOST_CLASSES = 12
PER_CLASS = 8


def has_instance_masks(study: Study) -> bool:
    return any(mask.generator for mask in study.model.spec.masks)


def masks(study: Study) -> Finding:
    if not study.model.spec.masks:
        raise NotApplicableError("the model has no mask")
    if not has_instance_masks(study):
        return _one_mask(study)
    rows = study.rows(study.shown)
    keep = global_mask.matching(study) if study.sources else None
    numbers: dict[str, Any] = {
        "images_of": study.shown,
        "mean": float(rows.mask.mean()),
        "spread": float(rows.mask.std(0).mean()),
        "within_class_share": within_class_share(rows.mask, rows.truth),
        "mean_by_class": {str(c): float(rows.mask[rows.truth == c].mean()) for c in np.unique(rows.truth)},
        "global_mask": None if keep is None else {"ranked_on": study.sources, "dropped": _dropped(keep)},
    }
    summary = f"mean mask {numbers['mean']:.2f}, which varies by {numbers['spread']:.2g} between images"
    title = f"Instance masks on {drawing.listed(study.shown)}, by class"
    return Finding(title, _draw(study, rows, keep), numbers, list(study.samples), summary)


def _dropped(keep: np.ndarray) -> list[int]:
    return np.flatnonzero(keep == 0).tolist()


def _one_mask(study: Study) -> Finding:
    keep = np.asarray(study.model.mask({}))
    figure = drawing.canvas(9, 0.8)
    axes = figure.subplots()
    _strip(axes, keep)
    axes.set_xlabel("feature (dark: dropped)")
    numbers = {"mean": float(keep.mean()), "global_mask": {"dropped": _dropped(keep)}}
    summary = f"drops {len(_dropped(keep))} of {keep.size} features"
    return Finding(f"The model's global mask {summary}", figure, numbers, [], summary)


def _strip(axes: Axes, keep: np.ndarray) -> None:
    axes.imshow(keep[None], vmin=0, vmax=1, aspect="auto")
    axes.set_yticks([0], ["every image"])


def _draw(study: Study, rows: Rows, keep: np.ndarray | None) -> Figure:
    classes = drawing.commonest(rows.truth, MOST_CLASSES)
    groups = {name: np.flatnonzero(rows.truth == name)[:PER_CLASS] for name in classes}
    ranking = rows.mask.mean(0) if keep is None else study.once(global_mask.importance)
    order = np.argsort(ranking, kind="stable")
    # Every class gets a band of one height, however few images it has.
    at = np.concatenate([each[np.arange(PER_CLASS) * len(each) // PER_CLASS] for each in groups.values()])
    height = max(1.3, 0.24 * len(classes))
    figure = drawing.canvas(9, 2 * height + 1.6)
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=[0.25, height, height])
    if keep is None:
        top.set_axis_off()
        top.set_title("no global mask: it needs images of a source")
    else:
        _strip(top, keep[order])
        top.set_title(f"global mask from the sources, dropping as much ({1 - keep.mean():.0%})")
    total = len(np.unique(rows.truth))
    some = f", for the {len(classes)} commonest of {total} classes" if len(classes) < total else ""
    middle.set_title(f"instance masks, up to {PER_CLASS} images a class{some}")
    _bands(middle, rows.mask[at][:, order], classes, "share kept", vmin=0, vmax=1)
    # Masks can be nearly the same for all images, which the full scale would hide.
    change = (rows.mask[at] - rows.mask.mean(0))[:, order]
    limit = max(float(np.quantile(abs(change), 0.995)), 1e-3)
    bottom.set_title("the same, minus the mean mask")
    _bands(bottom, change, classes, "difference", vmin=-limit, vmax=limit, cmap="RdBu_r")
    bottom.set_xlabel(f"features, by rising {'mean mask' if keep is None else 'importance on the sources'}")
    return figure


def _bands(axes: Axes, values: np.ndarray, classes: list[str], unit: str, **scale: Any) -> None:
    picture = axes.imshow(values, aspect="auto", interpolation="nearest", **scale)
    edges = PER_CLASS * np.arange(len(classes)) - 0.5
    axes.set_yticks(edges + PER_CLASS / 2, list(map(drawing.short, classes)))
    for edge in edges[1:]:
        axes.axhline(edge, color="black", lw=0.6)
    axes.figure.colorbar(picture, ax=axes, label=unit, pad=0.015)
