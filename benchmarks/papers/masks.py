"""Draws a DISPEL model's masks on its unseen domain, with features sorted by the class that they vote for.

python -m benchmarks.papers.masks MODEL PACS docs/figures/dispel_masks.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import dgjax
from dgjax.data import Images, load_images
from dgjax.inference import passes
from dgjax.model import Model

PER_CLASS = 20


def figure(model: Model, images: Images) -> Figure:
    classes = model.spec.classes
    labels = passes.labels_for(model, images)
    rng = np.random.default_rng(0)
    drawn = [rng.choice(np.flatnonzero(labels == c), PER_CLASS, replace=False) for c in range(len(classes))]
    masks = passes.embed(model, images.take(np.concatenate(drawn))).mask
    votes = np.argmax(model.params["head"]["kernel"], 1)
    counts = np.bincount(votes, minlength=len(classes))

    canvas = Figure(figsize=(8, 3.8), layout="constrained")
    axes = canvas.subplots()
    picture = axes.imshow(masks[:, np.argsort(votes)], vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.set_xticks(np.cumsum(counts) - counts / 2, classes)
    axes.set_yticks(PER_CLASS * (np.arange(len(classes)) + 0.5), classes)
    axes.set_xlabel("The base's features, by the class whose logit they raise most")
    axes.set_ylabel(f"Images of {images.name}, by true class")
    canvas.colorbar(picture, label="Share kept", pad=0.02)
    return canvas


if __name__ == "__main__":
    folder, data, out = sys.argv[1:]
    dispel = dgjax.load(folder)
    (unseen,) = (domain for domain in load_images(data) if domain.name not in dispel.spec.sources)
    figure(dispel, unseen).savefig(out, dpi=110)
