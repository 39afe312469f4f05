import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dgjax
from dgjax.algorithms import DISPEL, LRDG, DomainSpecific, Loss, StepContext, lrdg_swap
from dgjax.algorithms.core.interface import Batch, Task, Validation, Weights
from dgjax.algorithms.core.losses import least_likely, negative_entropy
from dgjax.data.pixels import cache
from dgjax.errors import ConfigError
from dgjax.inference import passes
from dgjax.model import normalise
from dgjax.nets.backbones import get_backbone
from dgjax.training.keys.graph import task_of
from tests.support import QUICK, assert_identical, differ

KEY = jax.random.key(0)
TASK = Task(("x", "y", "z"), ("a", "b"), (50, 50), 12)
RNG = np.random.default_rng(0)
BATCH = Batch({"image": jnp.array(RNG.random((4, 2, 12, 12, 3)))}, jnp.array(RNG.integers(3, size=(4, 2))))
SMALL = LRDG(**QUICK, width=2, depth=1, specific=DomainSpecific(**QUICK))


def untrained(algorithm):
    parents = {}
    for i, (role, stage1) in enumerate(algorithm.parents(TASK).items()):
        learner = stage1.learner(TASK)
        parents[role] = learner.readout(learner.init(jax.random.key(i), {}), {})
    return algorithm.learner(TASK).init(KEY, parents), parents


def moves(tree):
    return any(np.any(leaf) for leaf in jax.tree.leaves(tree))


def test_uncertainty_losses():
    logits = jnp.log(jnp.array([[0.5, 0.3, 0.2]]))
    assert negative_entropy(logits) == pytest.approx(-1.029653, rel=1e-5)
    assert negative_entropy(jnp.zeros((2, 7))) == pytest.approx(-math.log(7))
    assert least_likely(logits) == pytest.approx(-math.log(0.2))
    assert negative_entropy(logits - jax.grad(negative_entropy)(logits)) < negative_entropy(logits)


@pytest.mark.parametrize(("kind", "expected"), [("l2", 5.0), ("l1", 2.0)])
def test_pixel_reconstruction_losses(kind, expected):
    assert LRDG(reconstruction=kind)._errors(jnp.array([1.0, -2]), jnp.array([0.0, 1]), {}).mean() == expected


def test_perceptual_loss_compares_early_maps():
    backbone, (x, y) = get_backbone("small"), BATCH.images.swapaxes(0, 1)
    weights = Weights(*backbone.init(KEY, 12))
    maps = [backbone.apply(*weights, each, stop=2)[0] for each in (x, y)]
    ours = LRDG(backbone="small", reconstruction="perceptual")._errors(x, y, {"weights": weights}).mean()
    assert ours == pytest.approx(float(np.mean((maps[0] - maps[1]) ** 2))) and ours > 0


@pytest.mark.parametrize(
    ("term", "moved"),
    [
        ("classification", {"mapper", "encoder", "head"}),
        ("uncertainty", {"mapper"}),
        ("reconstruction", {"mapper"}),
    ],
)
def test_each_term_reaches_its_networks_and_no_other(term, moved):
    state, parents = untrained(SMALL)

    def alone(net, batch, now):
        loss = SMALL.loss(net, batch, now)
        return Loss(loss.metrics[term], loss.net)

    def value(parents):
        grads, loss = SMALL.gradient(alone, TASK, state, BATCH, StepContext(KEY, 0, None, parents))
        return loss.value, grads

    frozen, grads = jax.jit(jax.grad(value, has_aux=True))(parents)
    assert {part for part in grads if moves(grads[part])} == moved
    assert not moves(frozen)


def test_stage_2_sums_over_domains_and_sends_each_through_its_own_classifier():
    algorithm = dataclasses.replace(SMALL, residual=True, batch_norm="frozen", lambda2=0.5)
    state, parents = untrained(algorithm)
    learner = algorithm.learner(TASK)
    _, metrics = jax.jit(learner.step)(KEY, state, parents, BATCH)
    expected = 0
    for i, specific in enumerate(parents.values()):  # M starts as the identity
        inputs = {"image": BATCH.images[:, i]}
        p, q = (jax.nn.softmax(each(inputs).logits) for each in (learner.readout(state, parents), specific))
        expected += np.mean(-np.log(p[np.arange(4), BATCH.labels[:, i]]) + 0.5 * (q * np.log(q)).sum(-1))
    assert metrics["loss"] == pytest.approx(float(expected), rel=1e-5) and metrics["reconstruction"] == 0


@pytest.mark.parametrize("domain_statistics", [True, False])
def test_with_domain_statistics_one_sources_loss_ignores_the_other(domain_statistics):
    algorithm = dataclasses.replace(SMALL, batch_norm="train", domain_statistics=domain_statistics)
    state, parents = untrained(algorithm)

    @jax.jit
    def loss(first, second):
        batch = BATCH.replace(images=BATCH.images * jnp.array([first, second])[:, None, None, None])
        return algorithm.learner(TASK).step(KEY, state, parents, batch)[1]["loss"]

    interaction = loss(1, 1) - loss(0.1, 1) - loss(1, 0.1) + loss(0.1, 0.1)  # 0 for a sum of two parts
    assert (abs(interaction) < 1e-5) == domain_statistics


def tinted_by_source():
    """Stripes one way or the other, with a colour for each source."""
    rng, labels = np.random.default_rng(0), np.arange(240) % 2
    stripes = np.indices((12, 12))[labels][..., None] // 2 % 2
    colours = np.repeat(0.2 + 0.5 * np.eye(3), 80, 0)[:, None, None]
    images = np.clip(colours * (0.6 + 0.6 * stripes) + rng.normal(0, 0.05, (240, 12, 12, 3)), 0, 1)
    return dgjax.load_data(images, labels, np.repeat([*"abc"], 80), image_size=12)


@pytest.mark.parametrize("batch_norm", ["frozen", "train"])
def test_a_trained_stage_1_is_sure_on_its_own_source_alone(batch_norm, tmp_path):
    stage1 = DomainSpecific(**QUICK | dict(steps=200, eval_every=200), batch_norm=batch_norm, domain="b")
    scores = dgjax.fit(stage1, tinted_by_source(), tmp_path).card["validation"]
    assert scores["b"]["accuracy"] == 1 and scores["b"]["entropy"] < 0.3 * math.log(2)
    assert min(scores[other]["entropy"] for other in "ac") > 0.9 * math.log(2)


def test_stage_1_refuses_to_normalise_its_source_apart():
    with pytest.raises(ConfigError, match="domain_statistics=false"):
        DomainSpecific(**QUICK, domain="a", batch_norm="train", domain_statistics=True).check(TASK)


def test_the_gap_between_class_means_is_their_squared_distance():
    labels = np.array([[0, 0], [0, 0], [1, 1], [1, 1]])
    images = np.array([[0, 3], [0, 3], [5, 6], [5, 6]], "f")[..., None] * np.ones(7)
    assert lrdg_swap.class_mean_gap(images, labels) == pytest.approx((3**2 + 1**2) / 2)


def test_swapping_keeps_the_last_classifiers_gradient_out_of_the_mapper():
    swap = dataclasses.replace(SMALL, form="swap", lambda2=0, lambda3=0)
    state, parents = untrained(swap)
    context = StepContext(KEY, 0, None, parents)
    grads = jax.jit(lambda state: swap.gradient(swap.loss, TASK, state, BATCH, context)[0])(state)
    assert {part for part in grads if moves(grads[part])} == {"encoder", "head"}
    x = jnp.arange(8.0).reshape(4, 2, 1)
    removed = lrdg_swap.swapped(KEY, x, 0.5 * x) - 0.5 * x
    assert sorted(removed.ravel()) == list(0.5 * x.ravel()) and (removed != 0.5 * x).any()


def test_stage_1_loss_and_selection():
    stage1 = DomainSpecific(**QUICK, domain="b", lambda1=2)
    learner = stage1.learner(TASK)
    state = learner.init(KEY, {})
    own, other = (
        jax.nn.softmax(learner.readout(state, {})({"image": BATCH.images[:, i]}).logits) for i in (0, 1)
    )
    expected = np.mean(-np.log(own[np.arange(4), BATCH.labels[:, 0]]) + 2 * (other * np.log(other)).sum(-1))
    assert learner.step(KEY, state, {}, BATCH)[1]["loss"] == pytest.approx(float(expected), rel=1e-5)
    plan = stage1.plan(TASK)
    assert plan.groups == ((1,), (0,))
    assert plan.score(Validation((0.3, 0.9), (1.1, 0.3), (1.1, 0.2))) > plan.score(
        Validation((1, 1), (0, 0), (0, 0))
    )


def test_the_papers_lengths_on_pacs():
    task = Task(tuple("abcdefg"), ("art", "cartoon", "photo"), (1840, 2107, 1499), 224)
    assert (LRDG().plan(task).steps, DomainSpecific(domain="photo").plan(task).steps) == (178_800, 7_000)


def test_finished_classifiers_are_matched_by_name_and_dispel_follows(folder, tmp_path):
    data = dgjax.load_data(folder, target="d", sources="a,b", image_size=12)
    model = dgjax.fit(SMALL, data, tmp_path)
    stage1 = [dgjax.fit(DomainSpecific(**QUICK, domain=name), data, tmp_path) for name in "ba"]
    assert differ(*stage1)
    assert_identical(dgjax.fit(dataclasses.replace(SMALL, specific=tuple(stage1)), data, tmp_path), model)
    accuracies = next(iter(model.card["tables"].values()))
    assert accuracies[2][:3] == ["b", *(stage1[0].card["validation"][name]["accuracy"] for name in "ab")]
    mapped = dataclasses.replace(
        model, params=model.params | stage1[0].params, stats=model.stats | stage1[0].stats
    )
    right = passes.predict(mapped, data.sources.validation[1]).correct.mean()
    assert accuracies[2][3] == model.card["stage_1_mapped_accuracy"]["b"] == right

    masked = dgjax.fit(DISPEL(base=SMALL, generator="tiny", steps=2, batch_size=4), data, tmp_path)
    assert_identical(masked.params["mapper"], model.params["mapper"])
    elsewhere = dgjax.load_data(folder, target="d", sources="a,c", image_size=12)
    with pytest.raises(ConfigError, match="each of a, c, and was given ones trained on b, a"):
        dgjax.fit(dataclasses.replace(SMALL, specific=tuple(stage1)), elsewhere, tmp_path)


def test_no_convolution_runs_inside_a_loop():
    """There their gradients are four times slower on a CPU, and the backward pass keeps float32 maps."""
    state, parents = untrained(SMALL)
    program = jax.jit(SMALL.learner(TASK).step).lower(KEY, state, parents, BATCH).compile().as_text()
    convolutions = [line for line in program.splitlines() if "conv_general_dilated" in line]
    assert convolutions and not any("while/body" in line for line in convolutions)


def test_the_warm_start_teaches_the_mapper_to_copy_and_stage_2_starts_from_it(data, tmp_path):
    warmed = dataclasses.replace(SMALL, width=8, identity_steps=60)
    task = task_of(data.sources)
    fitted = dgjax.fit(warmed.parents(task)["identity"], data, tmp_path)
    x = np.stack([cache.plain(data.target, i, 12, "squash") for i in range(8)]) / np.float32(255)
    assert np.mean((fitted.mapped(x) - normalise("tiny", x)) ** 2) < 0.1 * normalise("tiny", x).var()
    start = warmed.initial(KEY, task, {"identity": fitted})
    assert_identical(start.params["mapper"], fitted.params["mapper"])
    assert_identical(start.params["encoder"], SMALL.initial(KEY, task, {}).params["encoder"])


def test_the_mapper_has_a_rate_of_its_own():
    plain = dataclasses.replace(SMALL, optimizer="sgd", lr=1.0, schedule="constant")
    state, parents = untrained(plain)

    def moved(algorithm):
        after, _ = jax.jit(algorithm.learner(TASK).step)(KEY, state, parents, BATCH)
        return {
            part: optax.tree.norm(optax.tree.sub(after.params[part], old))
            for part, old in state.params.items()
        }

    usual, quick = moved(plain), moved(dataclasses.replace(plain, mapper_rate=30))
    ratios = {part: float(quick[part] / usual[part]) for part in usual}
    assert ratios == pytest.approx({"mapper": 30, "encoder": 1, "head": 1}, rel=1e-3)
