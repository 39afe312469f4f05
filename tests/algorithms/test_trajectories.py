"""Six updates of ten algorithms, against those recorded from DomainBed in float64 on a tiny network."""

import json
import pathlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dgjax import algorithms, register_backbone
from dgjax.algorithms.core.interface import Batch, Task

REFERENCE = json.loads(pathlib.Path(__file__).with_name("trajectories.json").read_text())
OUR_NAMES = {
    "irm_lambda": "penalty_weight",
    "vrex_lambda": "penalty_weight",
    "irm_penalty_anneal_iters": "anneal_steps",
    "vrex_penalty_anneal_iters": "anneal_steps",
    "groupdro_eta": "eta",
    "mmd_gamma": "gamma",
    "rsc_f_drop_factor": "feature_drop",
    "rsc_b_drop_factor": "batch_drop",
    "mldg_beta": "beta",
    "lr_g": "lr",
    "lr_d": "discriminator_lr",
    "weight_decay_g": "weight_decay",
    "weight_decay_d": "discriminator_weight_decay",
    "lambda": "adversary_weight",
    "d_steps_per_g_step": "discriminator_steps",
    "grad_penalty": "gradient_penalty",
}


class Tanh(nn.Module):
    """Reads its five inputs off the first row of an image's first channel."""

    @nn.compact
    def __call__(self, x, train):
        return jnp.tanh(nn.Dense(6, name="dense")(x[:, 0, :5, 0]))


def arrays(tree):
    return {name: jnp.array(value, jnp.float32) for name, value in tree.items()}


def reference_weights(like):
    start = REFERENCE["initial"]
    encoder = {"network": {"module": {"dense": arrays(start["encoder"])}}}
    params = {"encoder": encoder, "head": arrays(start["head"])}
    if "adversary" in like:
        mlp = {f"dense{i}": arrays(layer) for i, layer in enumerate(start["discriminator"])}
        adversary = {"mlp": mlp, "classes": jnp.array(start["class_table"])}
        params["adversary"] = {name: adversary[name] for name in like["adversary"]}
    return params


@pytest.mark.parametrize("name", REFERENCE["runs"])
def test_learner_follows_domainbed(name):
    register_backbone("tanh", Tanh, mean=(0, 0, 0), std=(1, 1, 1))
    run, key = REFERENCE["runs"][name], jax.random.key(0)
    settings = {OUR_NAMES.get(setting, setting): value for setting, value in run["hparams"].items()}
    sources = tuple("abc"[: run["domains"]])
    task = Task(tuple("wxyz"), sources, (8,) * len(sources), image_size=8)
    learner = getattr(algorithms, name)(backbone="tanh", batch_size=8, **settings).learner(task)
    state = jax.jit(learner.init)(key, {})
    state, step = state._replace(params=reference_weights(state.params)), jax.jit(learner.step)

    for x, y, logged in zip(REFERENCE["images"], REFERENCE["labels"], run["logged"], strict=True):
        x, y = (np.swapaxes(array[: len(sources)], 0, 1) for array in (x, y))
        images = np.repeat(x[:, :, None, :, None], 3, -1).astype(np.float32)
        state, metrics = step(key, state, {}, Batch({"image": images}, y))
        loss = next(value for field, value in logged.items() if field.endswith("loss"))
        # DomainBed leaves the penalty out of the loss that it logs for these two.
        assert metrics["risk" if name in ("CORAL", "MMD") else "loss"] == pytest.approx(loss, abs=1e-5)
        if "penalty" in logged:
            assert metrics["penalty"] == pytest.approx(logged["penalty"], abs=1e-5)

    params = learner.readout(state, {}).params
    final = {"encoder": params["encoder"]["network"]["module"]["dense"], "head": params["head"]}
    for part, layer in run["final"].items():
        for array, values in layer.items():
            np.testing.assert_allclose(final[part][array], values, rtol=0, atol=1e-5)
