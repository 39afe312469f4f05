"""Ways to move a linear head to a new site, from the site's features z and the sources' class means μ."""

import jax
import numpy as np
from scipy import special

from dgjax.model import Model, linear
from dgjax.model.heads import unit
from dgjax.model.linear import Examples, Head
from dgjax.model.reference import Classes

SUPPORTS = 50  # of each class, for prototypes
REPLAYED = 1200  # features drawn from the sources' classes, and at least two of each


def of(model: Model) -> Head:
    return {"bias": np.zeros(len(model.spec.classes), np.float32)} | jax.device_get(model.params["head"])


def widened(head: Head, classes: int) -> Head:
    """With a column for each new class, whose logit starts as the mean of the others."""
    new = classes - len(head["bias"])
    return {
        name: np.concatenate([array, np.repeat(array.mean(-1, keepdims=True), new, -1)], -1)
        for name, array in head.items()
    }


def shift(head: Head, classes: Classes, z: np.ndarray) -> Head:
    """Subtracts from every image how far the site's features lie from the sources' of the same classes.

        δ = mean(z − Σ p(class | z) · μ(class))

    An unsure head thus centres the site's features, which assumes that its classes are about equally common.
    """
    probabilities = special.softmax(linear.logits(head, z)[:, classes.labels], 1)
    return _moved(head, np.mean(z - probabilities @ classes.means, 0))


def with_labels(head: Head, classes: Classes | None, site: Examples) -> Head:
    """Fits the head again, half on the site's images and half on features drawn from the sources' classes.

        δ = mean(z − μ(label)), and each drawn feature is μ(class) + δ + the sources' scatter

    A class that has neither images nor a mean is left out of the fit, which would only learn to avoid it.
    """
    if classes is None:
        return _fitted(head, site, linear.sample_weights(site.labels), 1.0)
    delta = _offset(classes, site)
    drawn = classes.sample(max(2, REPLAYED // len(classes.labels)), np.random.default_rng(0))
    features = np.concatenate([site.features, drawn.features + delta])
    labels = np.append(site.labels, drawn.labels)
    weights = np.append(linear.sample_weights(site.labels), linear.sample_weights(drawn.labels))
    weights /= np.bincount(labels, weights)[labels]  # even for a class that the site lacks
    return _fitted(_moved(head, delta), Examples(features, labels), weights / weights.sum(), 0.1)


def _fitted(head: Head, examples: Examples, weights: np.ndarray, decay: float) -> Head:
    """Only the columns of the classes that have examples change."""
    present, labels = np.unique(examples.labels, return_inverse=True)
    new = {name: np.array(array) for name, array in head.items()}
    start = {name: array[..., present] for name, array in new.items()}
    for name, array in linear.fit(Examples(examples.features, labels), weights, decay, start).items():
        new[name][..., present] = array
    return new


def prototypes(head: Head, z: np.ndarray) -> Head:
    """T3A (Iwasawa and Matsuo, 2021): a class's template is the mean of its weights and its surest images.

    Here the templates are made once. They are scaled to the old head's logits, and averaged with it.
    """
    old = linear.logits(head, z)
    entropy = special.entr(special.softmax(old, 1)).sum(1)
    surest = np.argsort(entropy, kind="stable")
    predicted = old.argmax(1)[surest]
    supports = [unit(z[surest[predicted == k][:SUPPORTS]]) for k in range(old.shape[1])]
    kernel = unit(unit(head["kernel"].T) + np.stack([own.sum(0) for own in supports])).T
    scale = old.std(1).mean() / ((z @ kernel).std(1).mean() + 1e-12)
    return {"kernel": (head["kernel"] + scale * kernel) / 2, "bias": head["bias"] / 2}


def _offset(classes: Classes, site: Examples) -> np.ndarray:
    known = np.isin(site.labels, classes.labels)
    labels = site.labels[known]
    differences = site.features[known] - classes.means[np.searchsorted(classes.labels, labels)]
    return linear.sample_weights(labels).astype(np.float32) @ differences


def _moved(head: Head, delta: np.ndarray) -> Head:
    return {"kernel": head["kernel"], "bias": head["bias"] - delta @ head["kernel"]}
