"""A fixed batch, and a way to call a method's loss on it, for tests of single terms."""

import jax
import jax.numpy as jnp
import numpy as np

from dgjax.algorithms.core.gradient import StepContext, network_of
from dgjax.algorithms.core.interface import Batch, Task
from tests.support import QUICK

KEY = jax.random.key(0)
TASK = Task(("x", "y", "z"), ("a", "b", "c"), (50, 50, 50), 12)
# Classes are uneven, and the last source has no "z".
LABELS = np.array([[0, 0, 0, 1, 2], [0, 1, 1, 2, 2], [1, 0, 0, 0, 1]]).T
Z = np.random.default_rng(0).normal(size=(5, 3, 8)).astype(np.float32)
IMAGES = np.random.default_rng(1).random((5, 3, 12, 12, 3), np.float32) * np.abs(Z[..., None, None, :3]) / 3
PIXELS = Batch({"image": jnp.array(IMAGES)}, jnp.array(LABELS))
TINY = dict(backbone=QUICK["backbone"], batch_size=5, dropout=0.0)


def features(z=Z, **more):
    """A batch that has been through the encoder already."""
    return Batch({"encoder@1": z, **more}, jnp.array(LABELS))


def start(algorithm, parents=None):
    return jax.device_get(jax.jit(algorithm.learner(TASK).init)(KEY, parents or {}))


def loss_of(algorithm, state, batch, step=0, parents=None, key=KEY):
    net = network_of(algorithm, algorithm.model(TASK, state.params, state.stats, {}), KEY)
    return algorithm.loss(net, batch, StepContext(key, jnp.array(step), state.memory, parents or {}))


def gradients(function, state, z=Z):
    """Of `function(state, z)`, in the weights and in z."""
    return jax.jit(jax.grad(lambda p, z: function(state._replace(params=p), z), (0, 1)))(state.params, z)


def assert_close(found, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=10 * tolerance, atol=tolerance), found, expected
    )


def ce(logits, labels):
    """The mean cross-entropy, written out."""
    picked = (logits * np.eye(logits.shape[-1])[labels]).sum(-1)
    return (jnp.log(jnp.exp(logits).sum(-1)) - picked).mean()


def balanced_ce(logits, labels):
    return sum(ce(logits[labels == k], k) for k in np.unique(labels)) / len(np.unique(labels))


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def mlp(layers, x):
    *hidden, last = (layers[name] for name in sorted(layers))
    for layer in hidden:
        x = jnp.maximum(linear(layer, x), 0)
    return linear(last, x)


def pick(stacked, index):
    return jax.tree.map(lambda array: array[index], stacked)
