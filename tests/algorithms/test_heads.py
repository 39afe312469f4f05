"""The probe, the refitted head, and training on the cached outputs of frozen blocks."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import dgjax
from dgjax import algorithms
from dgjax.algorithms import ERM, Probe, Refit
from dgjax.algorithms.core.interface import Batch, Task, Weights
from dgjax.algorithms.core.supervised import Supervised
from dgjax.config import Text, load_config
from dgjax.errors import ConfigError
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.nets import backbones
from dgjax.nets.families import Design
from dgjax.nets.vit import ViT
from dgjax.training.feeding.feed import Feed
from dgjax.training.keys.graph import stage_of, task_of
from dgjax.training.step import steps
from tests.algorithms.cases import small
from tests.support import QUICK, assert_identical, differ

KEY = jax.random.key(0)
PROBE = small("probe")


@pytest.fixture(autouse=True)
def tiny_transformer(monkeypatch):
    vit = backbones._backbone(Design(ViT(8, 2, 2, patch=4, grid=2)), None)
    monkeypatch.setitem(backbones._registered, "tiny_vit", vit)


@pytest.mark.parametrize("balance", [False, True])
def test_the_probe_is_scikit_learns_logistic_regression(balance):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 200, p=[0.7, 0.2, 0.1])
    z = 50 + 20 * (rng.normal(size=(200, 8)) + np.eye(3, 8)[labels])
    probe = dataclasses.replace(PROBE, balance=balance, steps=500, weight_decay=0.05)
    learner, parents = probe.learner(Task(tuple("xyz"), ("a",), (200,), 12)), {"weights": Weights({}, {})}
    batch = Batch({"encoder@1": jnp.array(z[:, None])}, jnp.array(labels[:, None]))
    state = learner.init(KEY, parents)
    assert "encoder" not in state.params
    state = jax.lax.fori_loop(0, 500, lambda _, state: learner.step(KEY, state, parents, batch)[0], state)

    scaled = np.c_[(z - z.mean(0)) / np.sqrt(z.var(0).mean()), np.ones(200)]  # the bias decays too
    weights = "balanced" if balance else None
    theirs = LogisticRegression(C=1 / (0.05 * 200), class_weight=weights, fit_intercept=False, tol=1e-8)
    ours = jax.nn.softmax(learner.readout(state, parents).classify(z))
    np.testing.assert_allclose(ours, theirs.fit(scaled, labels).predict_proba(scaled), atol=1e-3)


def test_a_method_starts_from_the_probes_head(data, tmp_path):
    started = dgjax.fit(ERM(**QUICK | dict(head=PROBE, steps=1, lr=1e-30)), data, tmp_path)
    assert stage_of(PROBE, data, tmp_path).finished
    probe = dgjax.fit(PROBE, data, tmp_path)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-20), started, probe)


def test_the_command_line_names_a_starting_head():
    def head(name, value):
        return load_config("configs/folder.py:algorithm=erm", {name: Text(value)}).algorithm().head

    assert head("algorithm.head", "probe") == Probe()
    assert head("algorithm.head.steps", "7") == Probe(steps=7)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("recipe", "dinov2_base_concat", 224)),
        ("cpu", ("recipe", "dinov2_small_concat", 224)),
        ("cpu,algorithm=dispel,base=probe", ("dispel", "dinov2_small_concat", 224)),
        ("backbone=vit_b16", ("recipe", "vit_b16", 224)),
        ("cpu,algorithm=probe", ("probe", "dinov2_small_concat", 224)),
        ("cpu,algorithm=zero_shot", ("zero_shot", "siglip_b16", 224)),
        ("cpu,algorithm=erm", ("erm", "resnet18", 112)),
        ("algorithm=swad", ("swad", "resnet50", 224)),
    ],
)
def test_what_the_folder_config_runs(text, expected):
    config = load_config(f"configs/folder.py:{text}")
    spec = config.algorithm().spec(Task(("x",), ("a",), (1,), config.data_options["image_size"]))
    assert (config.algorithm().name, spec.backbone, spec.image_size) == expected


def test_refit_moves_the_bases_head_down_the_true_labels_gradient():
    """The base predicts (0.75, 0.25) and the label is 1. Nesterov's first step is 1.9 gradients."""
    task, refit = Task(("x", "y"), ("a",), (1,), 12), Refit(base=ERM(**QUICK), optimizer="sgd", lr=1.0)
    head = {"kernel": jnp.zeros((8, 2)).at[0, 0].set(math.log(3))}
    parents, learner = (
        {"base": Model(refit.spec(task), {"encoder": {}, "head": head}, {})},
        refit.learner(task),
    )
    batch = Batch({"encoder@1": jnp.ones((1, 1, 8))}, jnp.ones((1, 1), int))
    state, metrics = learner.step(KEY, learner.init(KEY, parents), parents, batch)
    assert metrics["loss"] == pytest.approx(math.log(4))
    np.testing.assert_allclose(state.params["head"]["kernel"][1], [-1.425, 1.425], rtol=1e-6)


def test_cached_blocks_give_the_model_that_running_them_does(data, tmp_path):
    class Uncached(ERM):
        name = "uncached"
        reads_pixels = True

    settings = QUICK | dict(backbone="tiny_vit", frozen_blocks=2, optimizer="sgd", steps=6)
    assert ERM(**settings).plan(task_of(data.sources)).cached == {"encoder": 2}
    cached, plain = (dgjax.fit(cls(**settings), data, tmp_path) for cls in (ERM, Uncached))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), cached, plain)
    shorter = dgjax.fit(ERM(**settings | dict(steps=1)), data, tmp_path)
    assert_identical(cached.params["encoder"]["layer0"], shorter.params["encoder"]["layer0"])
    assert differ(cached.params["encoder"]["layer1"], shorter.params["encoder"]["layer1"])
    assert passes.embed(cached, data.target).features.shape == (24, 8)


SINGLE_STAGE = [
    name
    for name in algorithms.CLASSES
    if issubclass(algorithms.get(name), Supervised) and name not in ("lrdg", "da_erm", "meta_reg", "stylized")
]


@pytest.mark.parametrize("name", SINGLE_STAGE)
def test_methods_trace_on_a_partly_frozen_transformer(name, data):
    algorithm, task = (
        dataclasses.replace(small(name), backbone="tiny_vit", frozen_blocks=2),
        task_of(data.sources),
    )
    if name in ("miro", "mixstyle", "par", "d_sam", "dson"):
        with pytest.raises(ConfigError, match="needs convolutional maps"):
            algorithm.check(task)
        return
    algorithm.check(task)
    learner, plan = algorithm.learner(task), algorithm.plan(task)
    rows = next(Feed(data.sources, plan, 0, None).batches(0))
    if plan.cached:
        del rows["image"]
        rows["encoder@2"] = jnp.zeros((*rows["label"].shape, 10, 8))
    state = jax.eval_shape(learner.init, KEY, {})
    after, _ = jax.eval_shape(lambda s: learner.step(KEY, s, {}, steps.to_batch(KEY, rows, plan, 12)), state)
    assert jax.tree.map(jnp.shape, after) == jax.tree.map(jnp.shape, state)
