"""Accuracy by class, and which classes are taken for which."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dgjax.analysis import drawing
from dgjax.analysis.study import Finding, Study

MOST_CLASSES = 25
MOST_DOMAINS = 12

Counts = collections.Counter[tuple[str, str]]  # of (true class, predicted class)


def _count(study: Study, domains: Sequence[str]) -> Counts:
    rows = study.rows(domains)
    predicted = np.array(study.model.spec.classes)[rows.logits.argmax(-1)]
    return collections.Counter(zip(rows.truth.tolist(), predicted.tolist(), strict=True))


def _sizes(counts: Counts) -> collections.Counter[str]:
    return collections.Counter(true for true, _ in counts.elements())


def _scores(counts: Counts) -> dict[str, Any]:
    sizes = _sizes(counts)
    classes = {name: {"images": n, "accuracy": counts[name, name] / n} for name, n in sorted(sizes.items())}
    right = sum(counts[name, name] for name in sizes)
    return {"images": counts.total(), "accuracy": right / counts.total(), "classes": classes}


def troubled(counts: Counts, names: set[str]) -> tuple[list[str], str]:
    """As many of the classes as a figure can name, and the words for its title if that is not all."""
    wrong = collections.Counter(name for pair in counts.elements() if pair[0] != pair[1] for name in pair)
    shown = sorted(sorted(names, key=lambda name: (-wrong[name], name))[:MOST_CLASSES])
    return shown, (
        f": the {len(shown)} of {len(names)} classes in most mistakes" if len(shown) < len(names) else ""
    )


def class_accuracy(study: Study) -> Finding:
    domains = {name: _scores(_count(study, [name])) for name in (*study.targets, *study.sources)}
    names = {name for scores in domains.values() for name in scores["classes"]}
    classes, cut = troubled(_count(study, study.shown), names)
    shown = dict(list(domains.items())[:MOST_DOMAINS])
    title = f"Accuracy by class{cut}" + (
        f", in {len(shown)} of {len(domains)} domains" if shown != domains else ""
    )
    scores = _scores(_count(study, study.shown))
    summary = f"{scores['accuracy']:.1%} on {scores['images']:,} images of {drawing.listed(study.shown)}"
    return Finding(title, _draw_accuracy(study, shown, classes), {"domains": domains}, list(domains), summary)


def _draw_accuracy(study: Study, domains: dict[str, dict[str, Any]], classes: list[str]) -> Figure:
    cells = [[*(each["classes"].get(name) for name in classes), each] for each in domains.values()]
    accuracy = np.array([[cell["accuracy"] if cell else np.nan for cell in column] for column in cells]).T
    texts = [[f"{cell['accuracy']:.0%} of {cell['images']}" if cell else "none" for cell in c] for c in cells]
    figure = drawing.canvas(1.15 * len(domains) + 2, 0.27 * len(classes) + 1)
    axes = _table(figure, accuracy, np.array(texts).T)
    axes.set_xticks(range(len(domains)), [f"{drawing.short(d, 14)}\n({study.role(d)})" for d in domains])
    axes.set_yticks(range(len(classes) + 1), [*map(drawing.short, classes), "(all classes)"])
    axes.axhline(len(classes) - 0.5, color="white", lw=3)
    axes.xaxis.tick_top()
    axes.set_xlabel("The model was trained on images of the sources." if study.sources else "")
    return figure


def confusion(study: Study) -> Finding:
    counts = _count(study, study.shown)
    cells = [{"true": true, "predicted": taken, "images": n} for (true, taken), n in sorted(counts.items())]
    worst = max((cell for cell in cells if cell["true"] != cell["predicted"]), key=_images, default=None)
    summary = "most often {true} taken for {predicted} ({images})".format(**worst) if worst else "no mistakes"
    classes, cut = troubled(counts, {name for pair in counts for name in pair})
    where = drawing.listed(study.shown) + (" (trained on)" if not study.targets else "")
    numbers = {"images_of": study.shown, "cells": cells}
    return Finding(
        f"Confusion on {where}{cut}", _draw_confusion(counts, classes), numbers, study.shown, summary
    )


def _images(cell: dict[str, Any]) -> int:
    return cell["images"]


def _draw_confusion(counts: Counts, classes: list[str]) -> Figure:
    matrix = np.array([[counts[true, taken] for taken in classes] for true in classes])
    sizes = _sizes(counts)
    names = list(map(drawing.short, classes))
    totals = np.array([[sizes[name]] for name in classes])
    elsewhere = totals - matrix.sum(1, keepdims=True)
    matrix, columns = (
        (np.hstack([matrix, elsewhere]), [*names, "(others)"]) if elsewhere.any() else (matrix, names)
    )
    side = 2.4 + 0.24 * len(classes) + 0.05 * max(map(len, names))
    figure = drawing.canvas(side + 1.2, side)
    axes = _table(figure, matrix / np.maximum(totals, 1), np.where(matrix > 0, matrix.astype(str), ""))
    axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="true")
    figure.colorbar(axes.images[0], ax=axes, label="share of the true class", pad=0.02)
    return figure


def _table(figure: Figure, shares: np.ndarray, texts: np.ndarray) -> Any:
    """Axes with a cell for each share, shaded by it and with its text inside."""
    axes = figure.subplots()
    axes.imshow(shares, vmin=0, vmax=1, cmap="Blues", aspect="auto", interpolation="nearest")
    for row, column in np.argwhere(texts != ""):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(
            column, row, texts[row, column], ha="center", va="center", color=colour, size=8, in_layout=False
        )
    return axes
