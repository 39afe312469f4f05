"""The settings that every gradient method has for fine-tuning, and DiWA."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import dgjax
from dgjax.algorithms import DANN, DISPEL, DSON, ERM, LRDG, DiWA, Probe, Refit
from dgjax.algorithms.core.interface import Batch, Task, Weights
from dgjax.errors import ConfigError
from dgjax.model import Model
from dgjax.nets import backbones
from dgjax.nets.families import Design
from dgjax.nets.vit import ViT
from dgjax.training.keys.graph import stage_of, task_of
from dgjax.training.stages import load_stage
from tests.support import QUICK, differ

backbones.define("little_vit", Design(ViT(8, 2, 2, patch=4, grid=2)))
TASK = Task(("x", "y"), ("a", "b"), (9, 9), 8)
KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
BATCH = Batch({"image": RANDOM.random((4, 2, 8, 8, 3), np.float32)}, RANDOM.integers(0, 2, (4, 2)))
VIT = dict(backbone="little_vit", optimizer="sgd", lr=0.1)


def before_and_after(algorithm, steps, parents=None):
    learner = algorithm.learner(TASK)
    first = state = jax.jit(learner.init)(KEY, parents or {})
    step = jax.jit(learner.step)
    for _ in range(steps):
        state, _ = step(KEY, state, parents or {}, BATCH)
    return first, state


def test_lora_takes_the_steps_of_a_network_that_has_its_factors_as_weights():
    erm = ERM(**VIT, lora_rank=2)
    first, last = before_and_after(erm, 3)
    start = flatten_dict(first.params)

    def merged(trained):
        factors = flatten_dict(trained["factors"])
        adapted = {path[:-1] for path in factors}
        changed = {path: start[path] + factors[*path, "a"] @ factors[*path, "b"] for path in adapted}
        return unflatten_dict(start | changed) | {"head": trained["head"]}

    def loss(trained):
        logits = Model(erm.spec(TASK), merged(trained), {})(
            {"image": BATCH.images.reshape(8, 8, 8, 3)}
        ).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, BATCH.labels.ravel()).mean()

    trained = {"factors": first.optimizer.factors, "head": first.params["head"]}
    sgd, gradient = optax.sgd(0.1, 0.9, nesterov=True), jax.jit(jax.grad(loss))
    momentum = sgd.init(trained)
    for _ in range(3):
        updates, momentum = sgd.update(gradient(trained), momentum)
        trained = optax.apply_updates(trained, updates)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), last.params, merged(trained))
    change = flatten_dict(optax.tree.sub(last.params["encoder"], first.params["encoder"]))
    ranks = {path[1]: np.linalg.matrix_rank(each, 1e-6) for path, each in change.items() if each.any()}
    assert ranks == {"query": 2, "value": 2}


def test_lora_serves_a_method_with_two_optimizers():
    first, last = before_and_after(DANN(**VIT, lora_rank=1, mlp_width=4), 4)
    layers = first.params["encoder"]["layer0"], last.params["encoder"]["layer0"]
    assert {name for name in layers[0] if differ(layers[0][name], layers[1][name])} == {"query", "value"}
    assert differ(first.params["adversary"], last.params["adversary"])


def test_each_block_trains_at_a_multiple_of_the_next_ones_rate():
    first, plain = before_and_after(ERM(**VIT), 1)
    _, decayed = before_and_after(ERM(**VIT, layer_decay=0.5), 1)

    def moved(state):
        change = optax.tree.sub(state.params, first.params)
        return {
            name: optax.tree.norm(part)
            for name, part in (change["encoder"] | {"head": change["head"]}).items()
        }

    ratios = {name: float(norm / moved(plain)[name]) for name, norm in moved(decayed).items()}
    assert ratios == pytest.approx(
        {"stem": 1 / 8, "layer0": 1 / 4, "layer1": 1 / 2, "pool": 1, "head": 1}, 1e-3
    )


@pytest.mark.parametrize("method", [ERM, DSON])
def test_the_model_is_blended_with_the_pretrained_weights(method):
    shapes = jax.eval_shape(lambda: backbones.get_backbone("small").init(KEY, 8))
    parents = {"weights": Weights(*jax.tree.map(lambda x: np.ones(x.shape, np.float32), shapes))}
    learner = method(backbone="small", weight_blend=0.25).learner(TASK)
    state = jax.tree.map(lambda x: np.full(x.shape, 5, x.dtype), jax.eval_shape(learner.init, KEY, parents))
    model = learner.readout(state, parents)
    for path, array in flatten_dict({"params": model.params, "stats": model.stats}).items():
        is_new = path[1] == "head" or path[-1] == "mix"
        np.testing.assert_array_equal(array, 5 if is_new else 4)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (ERM(backbone="small", lora_rank=2), "only for transformers"),
        (ERM(backbone="small", weight_blend=0.5), "no pretrained weights"),
        (ERM(backbone="small", balanced_batches=True, replacement=False), "only with replacement"),
        (DISPEL(generator="small", freeze_generator=True, lora_rank=2), "fine-tunes no backbone"),
        (Refit(layer_decay=0.5), "fine-tunes no backbone"),
        (Probe(backbone="small", weight_blend=0.5), "fine-tunes no backbone"),
        (DiWA(base=LRDG(backbone="small")), "only an encoder and a head"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(algorithm, message):
    with pytest.raises(ConfigError, match=message):
        algorithm.check(TASK)


def test_diwa_is_the_mean_of_runs_from_one_probe(data, tmp_path):
    probe = Probe(steps=10, batch_size=8, lr=0.1)
    diwa = DiWA(base=ERM(**QUICK, head=probe, batch_norm="train"), members=2)
    model = dgjax.fit(diwa, data, tmp_path)
    stages = list(stage_of(diwa, data, tmp_path).walk())
    assert [stage.algorithm.name for stage in stages] == ["probe", "erm", "erm", "diwa"]
    assert [stage.algorithm.lr for stage in stages[1:3]] == pytest.approx([0.03, 0.018])
    one, other = map(load_stage, stages[1:3])
    assert differ(one, other) and model.card["validation_accuracy"] > 0.5
    jax.tree.map(
        lambda mean, a, b: np.testing.assert_allclose(mean, (a + b) / 2, atol=1e-6), model, one, other
    )
    unprobed = dataclasses.replace(diwa, base=ERM(**QUICK))
    assert unprobed.parents(task_of(data.sources))["member 1"].head == Probe()
