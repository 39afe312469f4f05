"""Images before and after LRDG's mapping network, and where they differ."""

from typing import Any

import numpy as np
from jax import Array
from matplotlib.figure import Figure

from dgjax.analysis import drawing
from dgjax.analysis.study import Finding, NotApplicableError, Study
from dgjax.inference import passes
from dgjax.model import Inputs, Model

MEASURED = 32  # images of each domain
COLUMNS = 8


def before_and_after(model: Model, inputs: Inputs) -> tuple[Array, Array]:
    return inputs["image"], model.mapped_pixels(inputs["image"])


def mapped(study: Study) -> Finding:
    if study.model.spec.mapper is None:
        raise NotApplicableError("the model has no mapping network")
    model = study.model.members[0]
    members = len(study.model.members)
    pairs = {
        name: passes.gather(before_and_after, model, study.samples[name].take(slice(MEASURED)))
        for name in (*study.targets, *study.sources)
    }
    domains = {name: _change(*pair) for name, pair in pairs.items()}
    each = max(1, COLUMNS // len(pairs))
    columns = [
        (name, *both) for name, (x, y) in pairs.items() for both in zip(x[:each], y[:each], strict=True)
    ]
    title = "Images before and after the mapping network" + (
        f" of the first of {members} members" if members > 1 else ""
    )
    summary = f"a pixel changes by {np.mean([d['mean_change'] for d in domains.values()]):.3f} of its range"
    return Finding(title, _draw(study, columns[:COLUMNS]), {"domains": domains}, list(pairs), summary)


def _change(before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    return {
        "images": len(before),
        "mean_change": float(abs(after - before).mean()),
        "out_of_range": float(np.mean(abs(after - 0.5) > 0.5 + 0.5 / 255)),
    }


def _draw(study: Study, columns: list[tuple[str, np.ndarray, np.ndarray]]) -> Figure:
    figure = drawing.canvas(1.15 * len(columns) + 1.2, 3.6)
    grid = figure.subplots(
        3, len(columns), squeeze=False, subplot_kw=dict(xticks=[], yticks=[], frame_on=False)
    )
    changes = [abs(after - before).mean(-1) for _, before, after in columns]
    limit = max(float(np.max(changes)), 1 / 255)
    for (top, middle, bottom), (name, before, after), change in zip(grid.T, columns, changes, strict=True):
        top.set_title(f"{drawing.short(name, 14)}\n({study.role(name)})", fontsize=9)
        top.imshow(before.clip(0, 1))
        middle.imshow(after.clip(0, 1))
        picture = bottom.imshow(change, vmin=0, vmax=limit, cmap="magma")
    for axes, label in zip(grid[:, 0], ("input", "mapped", "difference"), strict=True):
        axes.set_ylabel(label)
    figure.colorbar(picture, ax=grid[2, -1], cax=grid[2, -1].inset_axes([1.06, 0, 0.08, 1]))
    return figure
