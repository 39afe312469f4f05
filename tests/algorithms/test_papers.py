"""Three whole updates of DISPEL and of both LRDG stages, against those of `recorded/record.py`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from dgjax.algorithms import DISPEL, ERM, LRDG, DomainSpecific
from dgjax.algorithms.core.gradient import initial_optimizer
from dgjax.algorithms.core.interface import Batch, Task
from dgjax.model import Model
from tests.algorithms.recorded import inputs

KEY = jax.random.key(0)
TASK = Task(tuple("xyz"), inputs.SOURCES, (50, 50), inputs.SIZE)
SGD = dict(lr=inputs.LR, schedule="constant")
MASK = dict(base=ERM(backbone="small"), generator="small", tau=inputs.TAU, centre=False, **SGD)
CASES = {
    "soft": DISPEL(**MASK),
    "hard": DISPEL(**MASK, target="hard"),
    "stage 1": DomainSpecific(backbone="small", domain="a", lambda1=inputs.LAMBDAS[0], **SGD),
    "stage 2": LRDG(
        backbone="small", width=4, depth=1, lambda2=inputs.LAMBDAS[1], lambda3=inputs.LAMBDAS[2], **SGD
    ),
}


def filled(role, tree):
    flat = {name: inputs.array(role, name, x.shape) for name, x in flatten_dict(tree, sep="/").items()}
    return unflatten_dict({name: x.astype(np.float32) for name, x in flat.items()}, sep="/")


def started(role, algorithm, parents):
    shapes = jax.eval_shape(algorithm.learner(TASK).init, KEY, parents)
    params, stats = filled(role, shapes.params), filled(role, shapes.stats)
    return shapes._replace(step=0, params=params, stats=stats, optimizer=initial_optimizer(algorithm, params))


@pytest.mark.parametrize("name", CASES)
def test_updates_agree_with_pytorch(name, monkeypatch):
    monkeypatch.setattr(jax.random, "logistic", lambda *_: jnp.array(np.subtract(*inputs.gumbels())))
    algorithm, recorded, parents = CASES[name], json.loads(inputs.RECORD.read_text())[name], {}
    for role, parent in algorithm.parents(TASK).items():
        parents[role] = Model(parent.spec(TASK), *started(role, parent, {})[1:3])
    state = first = started("trained", algorithm, parents)
    step = jax.jit(algorithm.learner(TASK).step)
    for (images, labels), loss in zip(inputs.batches(), recorded["losses"], strict=True):
        state, metrics = step(KEY, state, parents, Batch({"image": images}, labels))
        assert metrics["loss"] == pytest.approx(loss, rel=2e-5)

    before, after = (flatten_dict(s.params, sep="/") | flatten_dict(s.stats, sep="/") for s in (first, state))
    assert after.keys() == recorded["changes"].keys()
    for path, expected in recorded["changes"].items():
        found = inputs.summary(path, np.float64(after[path]) - before[path])
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3 * expected[0] + 2e-6, err_msg=path)
