"""Whether LRDG's mapping network has removed anything, or has only fooled its frozen classifiers.

Fresh logistic regressions read the sources' images, before and after mapping, through random convolutions.
One guesses the domain. The others learn the classes of one source each, as stage 1 does. What such a
classifier gets right on its own source and not on the others is specific to that source.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dgjax.analysis import drawing
from dgjax.analysis.study import Finding, NotApplicableError, Study
from dgjax.data.images import join
from dgjax.data.splitting.folds import group_folds
from dgjax.inference import passes
from dgjax.model import Inputs, Model, normalise

FILTERS = 64
LEAST_IMAGES = 20
DOMAIN, OWN, OTHERS = "the domain", "classes of its own source", "classes of the other sources"


def random_features(model: Model, inputs: Inputs) -> dict[str, Array]:
    """Random 3×3 filters with a ReLU, averaged over each quarter of the image."""
    filters = jax.random.normal(jax.random.key(0), (3, 3, 3, FILTERS))

    def features(x: Array) -> Array:
        maps = jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        halves = jnp.array_split(jax.nn.relu(maps), 2, 1)
        return jnp.hstack([part.mean((1, 2)) for half in halves for part in jnp.array_split(half, 2, 2)])

    image = inputs["image"]
    return {"input": features(normalise(model.spec.backbone, image)), "mapped": features(model.mapped(image))}


def removed(study: Study) -> Finding:
    if study.model.spec.mapper is None:
        raise NotApplicableError("the model has no mapping network")
    study.require_sources(2)
    model = study.model.members[0]
    sets = [study.samples[name] for name in study.sources]
    labels = np.concatenate([passes.labels_for(model, each) for each in sets])
    domains = np.repeat(np.arange(len(sets)), [len(each) for each in sets])
    images = join(sets)
    train = group_folds(images.groups, domains, 2, study.seed) == 0
    for number, each in enumerate(sets):
        own = domains == number
        if len(each) < LEAST_IMAGES or len(np.unique(labels[own & train])) < 2 or all(train[own]):
            raise NotApplicableError(f"it needs more images, classes or groups of {each.name}")
    features = passes.gather(random_features, model, images)
    numbers = {name: _accuracies(features[name], labels, domains, train) for name in ("input", "mapped")}
    before, after = numbers.values()
    summary = (
        f"a fresh classifier tells the domain of {after[DOMAIN]:.0%} of mapped images, and of "
        f"{before[DOMAIN]:.0%} of the inputs. One source's classifier leads on its own source by "
        f"{100 * (after[OWN] - after[OTHERS]):.0f} points after mapping, "
        f"and by {100 * (before[OWN] - before[OTHERS]):.0f} before"
    )
    return Finding("What fresh classifiers can still read", _draw(numbers), numbers, study.sources, summary)


def _accuracies(
    z: np.ndarray, labels: np.ndarray, domains: np.ndarray, train: np.ndarray
) -> dict[str, float]:
    """On the images that no classifier was fitted on. Those for classes are means over the sources."""

    def fitted(rows: np.ndarray, targets: np.ndarray) -> Any:
        classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
        return classifier.fit(z[rows], targets[rows])

    own, others = [], []
    for source in np.unique(domains):
        is_own = domains == source
        right = fitted(train & is_own, labels).predict(z) == labels
        own.append(right[~train & is_own].mean())
        others.append(right[~train & ~is_own].mean())
    domain = fitted(train, domains).score(z[~train], domains[~train])
    return {DOMAIN: float(domain), OWN: float(np.mean(own)), OTHERS: float(np.mean(others))}


def _draw(numbers: dict[str, dict[str, float]]) -> Figure:
    figure = drawing.canvas(6.5, 2.8)
    axes = figure.subplots()
    for offset, (name, accuracies) in zip((-0.2, 0.2), numbers.items(), strict=True):
        percent = 100 * np.array([*accuracies.values()])
        axes.bar_label(axes.barh(np.arange(3) + offset, percent, 0.4, label=name), fmt="%.0f", padding=2)
    axes.set_yticks(range(3), [DOMAIN, OWN, OTHERS])
    axes.invert_yaxis()
    axes.set(xlim=(0, 108), xlabel="Accuracy on held-out images, %")
    figure.legend(loc="outside right center")
    return figure
