"""What every registered algorithm promises, through the real training loop."""

import dataclasses
import functools
import shutil
import signal

import jax
import numpy as np
import pytest

import dgjax
from dgjax.algorithms.core.interface import setting_types
from dgjax.nets import ops
from dgjax.training.feeding.feed import Feed
from dgjax.training.keys.graph import stage_of, task_of
from dgjax.training.stages import load_stage
from dgjax.training.step import steps
from tests.algorithms.cases import TRAINED, load, small
from tests.support import assert_identical, python, rounded_products

METHODS = list(dict.fromkeys([*TRAINED, "eoa"]))
# Between them: a plain loss, a frozen parent, several stages, two optimizers, state between steps, an inner
# update, averaged weights and matched batches.
DISTINCT = ["erm", "dispel", "lrdg", "dann", "group_dro", "mldg", "swad", "match_dg"]
TIERED = [pytest.param(name, marks=() if name in DISTINCT else pytest.mark.full) for name in METHODS]
ON_FOUR_DEVICES = """
import sys, dgjax
from tests.algorithms.cases import load, small
folder, workdir, *names = sys.argv[1:]
for name in names:
    dgjax.fit(small(name), load(folder), workdir)
"""


def takes_steps(stage, data):
    plan = stage.algorithm.plan(task_of(data.sources))
    return plan is not None and plan.steps > 0


@pytest.fixture(scope="module")
def data(folder):
    return load(folder)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("contract")


@pytest.fixture(scope="module", params=TIERED)
def algorithm(request):
    return small(request.param)


@pytest.fixture(scope="module")
def trained(algorithm, data, workdir):
    """The model, the stages that it had to train, and how often a training step was traced."""
    stages = [stage for stage in stage_of(algorithm, data, workdir).walk() if not stage.finished]
    traces, to_batch = [], steps.to_batch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "to_batch", lambda *arguments: traces.append(1) or to_batch(*arguments))
        return dgjax.fit(algorithm, data, workdir), stages, len(traces)


@pytest.fixture(scope="module")
def on_four_devices(folder, tmp_path_factory, request):
    """One process trains the methods of all the tests that were selected to ask for this."""
    tests = [test for test in request.session.items if "on_four_devices" in test.fixturenames]
    names = [test.callspec.params["algorithm"] for test in tests]
    workdir = tmp_path_factory.mktemp("four")
    finished = python("-c", ON_FOUR_DEVICES, folder, workdir, *names, JAX_NUM_CPU_DEVICES="4")
    assert finished.returncode == 0, finished.stderr
    return workdir


def test_learns(trained, data):
    model = trained[0]
    context = data.target_holdouts[0] if model.spec.context else None
    assert dgjax.evaluate(model, data.target, context=context)["accuracy"] > 0.6  # chance is a third


def test_traces_once_for_each_stage(trained, data):
    _, stages, traces = trained
    assert traces == sum(takes_steps(stage, data) for stage in stages)


def test_resumes_exactly(algorithm, trained, data, workdir, tmp_path, monkeypatch):
    shutil.copytree(workdir, tmp_path, dirs_exist_ok=True)
    stages = list(stage_of(algorithm, data, tmp_path).walk())
    # SWAD averages, and EoA trains, in the stage before the last.
    redone = stages[-2:] if algorithm.name in ("swad", "eoa") else stages[-1:]
    for stage in redone:
        shutil.rmtree(stage.folder)
    batches, starts = Feed.batches, []

    def interrupting(feed, start):
        starts.append(start)
        for index, batch in enumerate(batches(feed, start), start):
            if index == feed.plan.steps * 2 // 3 and start == 0:
                signal.raise_signal(signal.SIGINT)
            yield batch

    monkeypatch.setattr(Feed, "batches", interrupting)
    for _ in range(sum(takes_steps(stage, data) for stage in redone)):
        with pytest.raises(KeyboardInterrupt):
            dgjax.fit(algorithm, data, tmp_path)
    resumed = dgjax.fit(algorithm, data, tmp_path)
    assert starts[1] > 0
    assert_identical(resumed, trained[0])
    assert resumed.card["validation"] == trained[0].card["validation"]


def test_saved_model_scores_what_training_validated(trained, data, tmp_path):
    dgjax.save(trained[0], tmp_path)
    model = dgjax.load(tmp_path)
    assert_identical(model, trained[0])
    for name, score in dgjax.evaluate(model, data.sources.validation)["domains"].items():
        assert score["loss"] == pytest.approx(model.card["validation"][name]["loss"], rel=1e-4, abs=1e-6)


def test_four_devices_agree_with_one(algorithm, trained, data, on_four_devices):
    other = load_stage(stage_of(algorithm, data, on_four_devices))
    assert other.card["hardware"]["devices"] == 4
    # Sums in another order differ by 2e-6 at most here.
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=3e-5, atol=3e-5), other, trained[0])


def test_step_lowers_for_accelerators_in_mixed_precision(algorithm, trained, data, workdir):
    stage, task = stage_of(algorithm, data, workdir), task_of(data.sources)
    if not takes_steps(stage, data):  # its members take the steps
        stage = next(iter(stage.parents.values()))
        algorithm = stage.algorithm
    parents = {role: load_stage(parent) for role, parent in stage.parents.items()}
    plan = dataclasses.replace(
        algorithm.plan(task), steps=1, precision="bfloat16", augmentation="lrdg", cached={}
    )
    learner, rows = algorithm.learner(task), next(Feed(data.sources, plan, 0, None).batches(0))
    state = jax.eval_shape(learner.init, jax.random.key(0), parents)
    step = jax.jit(functools.partial(steps.step, learner, plan, task.image_size))
    with ops.stock():
        traced = step.trace(np.zeros(2, np.uint32), state, parents, rows)
        text = traced.lower(lowering_platforms=("tpu", "cuda")).as_text()
    assert "bf16" in text
    assert rounded_products(text) == []
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info)} <= {"float32", "int32"}


@pytest.mark.parametrize("name", METHODS)
def test_search_ranges_draw_valid_settings(name):
    algorithm = small(name)
    assert algorithm.search.keys() <= setting_types(type(algorithm)).keys()
    for seed in range(20):
        drawn = {name: draw(np.random.RandomState(seed)) for name, draw in algorithm.search.items()}
        changed = dataclasses.replace(algorithm, **drawn)
        for setting in drawn.keys() - getattr(algorithm, "milestones", {}):  # a share becomes steps
            assert getattr(changed, setting) == drawn[setting]
