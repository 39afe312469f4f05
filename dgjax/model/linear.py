"""Linear heads on features that are known beforehand, fitted and scored in NumPy."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy import special

from dgjax.scoring.predictions import cross_entropies

Head = dict[str, np.ndarray]  # a kernel `[feature, class]` and a bias


class Examples(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


def logits(head: Head, features: np.ndarray) -> np.ndarray:
    return features @ head["kernel"] + head["bias"]


def uncentred(layer: dict[str, Any], mean: Any, scale: Any) -> dict[str, Any]:
    """The layer that gives on z what `layer` gives on (z − mean) / scale, in NumPy or JAX."""
    kernel = layer["kernel"] / scale
    offset = (mean[:, None] * kernel).sum(0)  # no matrix product, which an accelerator would round
    return {"kernel": kernel, "bias": layer.get("bias", 0) - offset}


def sample_weights(labels: np.ndarray, balance: bool = True) -> np.ndarray:
    """A weight for each example. They sum to 1, and with `balance` each class has the same."""
    weights = 1 / np.bincount(labels)[labels] if balance else np.ones(len(labels))
    return weights / weights.sum()


def fit(examples: Examples, weights: np.ndarray, decay: float, start: Head) -> Head:
    """Logistic regression with an L2 penalty towards `start`, by L-BFGS.

        loss = Σ weight · cross-entropy(start(z) + (z − mean) / scale · W + b, y) + decay / 2 · (‖W‖² + ‖b‖²)

    One scale for all features makes a decay suit any backbone.
    """
    z, labels = examples
    weights = weights.astype(np.float32)
    mean = weights @ z
    offset = logits(start, z)
    scale = np.sqrt(weights @ np.square(z - mean).mean(1)) + np.float32(1e-12)
    x = np.concatenate([(z - mean) / scale, np.ones_like(z[:, :1])], 1)
    shape = x.shape[1], offset.shape[1]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        found = (offset + x @ flat.reshape(shape).astype(x.dtype)).astype(np.float64)
        errors = special.softmax(found, 1)
        errors[np.arange(len(x)), labels] -= 1
        gradient = x.T @ (weights[:, None] * errors).astype(x.dtype)
        value = weights @ cross_entropies(found, labels) + decay / 2 * flat @ flat
        return value, gradient.ravel() + decay * flat

    limits = {"maxiter": 200, "ftol": 1e-6}
    best = scipy.optimize.minimize(
        loss, np.zeros(np.prod(shape)), method="L-BFGS-B", jac=True, options=limits
    )
    solved = best.x.reshape(shape).astype(np.float32)
    change = uncentred({"kernel": solved[:-1], "bias": solved[-1]}, mean, scale)
    return {name: start[name] + change[name] for name in change}


def inverse_temperature(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The factor on the logits that gives the least cross-entropy."""

    def loss(power: float) -> float:
        return float(weights @ cross_entropies(np.exp(power) * logits, labels))

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-3, 1.5), method="bounded").x))
