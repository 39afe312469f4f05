"""Hand-worked values for the terms that no recorded trajectory covers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dgjax.algorithms import ERM, MIRO, SMA, SWAD, ERMPlusPlus, Fishr, JiGen, MixStyle, Probe, SagNet
from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.interface import Batch, Learner, State, Task, Validation, Weights
from dgjax.algorithms.core.losses import cross_entropy, logit_gradients, ring
from dgjax.algorithms.core.network import Network
from dgjax.algorithms.domain_embedder import prototypical_loss
from dgjax.algorithms.eoa import ensemble
from dgjax.algorithms.fishr import gradient_variances
from dgjax.algorithms.jigen import permutations, shuffle_tiles
from dgjax.algorithms.mixstyle import mix_styles
from dgjax.algorithms.mixup import Mixup
from dgjax.algorithms.sagnet import mix_style, swap_content
from dgjax.algorithms.sma import averaged
from dgjax.nets.backbones import get_backbone
from tests.support import QUICK, assert_identical, differ

KEY = jax.random.key(0)
TASK = Task(("x", "y", "z"), ("a", "b"), (50, 50), 12)
RNG = np.random.default_rng(0)
BATCH = Batch({"image": jnp.array(RNG.random((4, 2, 12, 12, 3)))}, jnp.array(RNG.integers(3, size=(4, 2))))


def states(algorithm, steps=1):
    """The state before each step and after the last, and each step's metrics."""
    learner = algorithm.learner(TASK)
    history, metrics, step = [jax.jit(learner.init)(KEY, {})], [], jax.jit(learner.step)
    for _ in range(steps):
        state, logged = step(KEY, history[-1], {}, BATCH)
        history.append(state)
        metrics.append(logged)
    return history, metrics


def model_of(key):
    learner = ERM(**QUICK).learner(TASK)
    return learner.readout(learner.init(key, {}), {})


class Counting(ERM):
    """Its one weight is the number of updates so far."""

    def learner(self, task):
        def step(key, state, parents, batch):
            return state._replace(step=state.step + 1, params={"w": state.params["w"] + 1}), {}

        start = State(jnp.array(0), {"w": jnp.array(0.0)}, {}, None)
        return Learner(lambda key, parents: start, step, lambda state, parents: float(state.params["w"]))


VALLEY = [2, 1, 0.6, 0.36, 0.33, 0.30, 0.31, 0.32, 0.33, 0.35, 0.36, *[0.5] * 10]


@pytest.mark.parametrize(
    ("losses", "segments", "stop"),
    [
        (VALLEY[:17], range(5, 11), True),
        (VALLEY[:16], range(5, 11), False),
        (VALLEY[:7], range(0), False),
        ([1, 1, 1, 1.31, 1.29, 1.31], range(5), False),  # the threshold is 1.3, and a bump is forgiven
    ],
)
def test_swad_valley(losses, segments, stop):
    assert SWAD().valley(losses) == (segments, stop)


@pytest.mark.parametrize(
    ("losses", "steps", "mean"),
    [
        (VALLEY, 34, 16.5),  # segments 5 to 10 hold updates 11 to 22
        ([5, 4, 3, 2], 8, 7.5),  # no valley, so the last segment
        ([1, 1, 1, 9, 9, 9, 9, 9, 1, 9], 20, 9.5),  # five bad segments are let in once a good one follows
    ],
)
def test_swad_averages_every_update_in_the_valley(losses, steps, mean):
    learner = SWAD(base=Counting(steps=2 * len(losses)), segment_steps=2).learner(TASK)
    state = learner.init(KEY, {})
    for loss in losses:
        for _ in range(2):
            state, _ = learner.step(KEY, state, {}, None)
        assert learner.watched(state, {}) == state.step
        state, stop = learner.review(state, Validation((0,), (loss,), (0,)))
        if stop:
            break
    assert (state.step, learner.readout(state, {})) == (steps, pytest.approx(mean))


def test_sma_copies_then_averages_from_the_update_before_its_start():
    learner, seen = averaged(Counting().learner(TASK), start=4), []
    state = learner.init(KEY, {})
    for _ in range(6):
        state, _ = learner.step(KEY, state, {}, None)
        seen.append(learner.readout(state, {}))
    assert seen == [1, 2, 3, 3.5, 4, 4.5]


def test_a_wrapper_leaves_the_live_weights_alone():
    plain, wrapped = (states(each, 3)[0][-1] for each in (ERM(**QUICK), SMA(base=ERM(**QUICK), start=1)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), plain.params, wrapped.params)


def test_ensemble_averages_logits():
    members, inputs = [model_of(jax.random.key(i)) for i in range(3)], {"image": BATCH.images[:, 0]}
    expected = np.mean([member(inputs).logits for member in members], 0)
    np.testing.assert_allclose(ensemble(members)(inputs).logits, expected, atol=1e-6)


def test_erm_plus_plus_moves_only_the_head_at_first():
    (start, _, warm, after), _ = states(ERMPlusPlus(**QUICK, head_steps=2, head_lr=0.01), 3)
    assert_identical(start.params["encoder"], warm.params["encoder"])
    assert differ(start.params["head"], warm.params["head"]) and differ(start.stats, warm.stats)
    # A fresh Adam's first step has the length of its rate in every coordinate.
    np.testing.assert_allclose(
        np.abs(after.params["head"]["bias"] - warm.params["head"]["bias"]), 0.03, rtol=1e-3
    )


def test_miro_starts_at_half_the_log_variance_for_each_level_and_moves_it_ten_times_as_fast():
    (start, after), (metrics,) = states(MIRO(**QUICK | dict(backbone="small", lr=1e-3)))
    assert metrics["penalty"] == pytest.approx(4 * 0.5 * math.log(0.1), abs=1e-4)
    np.testing.assert_allclose(
        start.params["variances"]["stem"] - after.params["variances"]["stem"], 1e-2, rtol=1e-3
    )


@pytest.mark.parametrize("weights", ["none", "some/weights"])
def test_miro_weighs_each_channels_distance_from_the_starting_maps_by_its_variance(weights):
    backbone, rng = get_backbone("small"), np.random.default_rng(1)
    learner = MIRO(**QUICK | dict(backbone="small", weights=weights, penalty_weight=0.3)).learner(TASK)
    parents = {} if weights == "none" else {"weights": Weights(*backbone.init(jax.random.key(1), 12))}
    start = jax.jit(learner.init)(KEY, parents)
    moved = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f"), start.params)
    _, metrics = jax.jit(learner.step)(KEY, start._replace(params=moved), parents, BATCH)
    x = (np.reshape(BATCH.images, (8, 12, 12, 3)) - np.float32(backbone.mean)) / np.float32(backbone.std)

    @jax.jit
    def maps(params):
        return [backbone.apply(params["encoder"], start.stats["encoder"], x, stop=n)[0] for n in (1, 2, 3, 4)]

    distance = logs = 0.0
    for block, f, f0 in zip(backbone.blocks, maps(moved), maps(start.params), strict=False):
        variance = np.log1p(np.exp(np.float64(moved["variances"][block]))) + 1e-5
        distance += np.mean(np.square(np.float64(f) - f0).mean((0, 1, 2)) / variance) / 2
        logs += np.log(variance).mean() / 2
    assert distance > 1
    assert metrics["penalty"] == pytest.approx(distance + logs, rel=1e-4)
    assert metrics["loss"] == pytest.approx(float(metrics["risk"]) + 0.3 * (distance + logs), rel=1e-4)


def test_miro_from_scratch_with_a_probes_head_stays_near_the_probes_encoder():
    probe = Probe(backbone="small").learner(TASK)
    parents = {"head": jax.jit(lambda key: probe.readout(probe.init(key, {}), {}))(jax.random.key(1))}
    learner = MIRO(**QUICK | dict(backbone="small"), head=Probe()).learner(TASK)
    state = jax.jit(learner.init)(KEY, parents)
    assert_identical(state.memory.params, parents["head"].params["encoder"])
    assert "penalty" in jax.eval_shape(learner.step, KEY, state, parents, BATCH)[1]


def test_miro_has_five_levels_on_a_resnet():
    state = jax.eval_shape(MIRO(weights="none").learner(Task(("x",), ("a",), (1,), 64)).init, KEY, {})
    assert sorted(len(v) for v in state.params["variances"].values()) == [64, 256, 512, 1024, 2048]


def test_ring_gives_every_domain_one_other_partner():
    first, second = ring(KEY, 5)
    assert sorted(first) == sorted(second) == list(range(5)) and (first != second).all()


def test_mixup_weighs_both_labels():
    model, (a, b) = model_of(KEY), (BATCH.domains(jnp.array([i])) for i in (0, 1))
    log_p = jax.nn.log_softmax(model({"image": 0.25 * a.images[:, 0] + 0.75 * b.images[:, 0]}).logits)
    expected = -np.mean([0.25 * log_p[i, a.labels[i, 0]] + 0.75 * log_p[i, b.labels[i, 0]] for i in range(4)])
    loss = Mixup().mixed_loss(Network(model, KEY), a, b, jnp.array([0.25]))
    assert loss.value == pytest.approx(expected, rel=1e-5)


def test_fishr_variances_are_those_of_per_example_gradients():
    z, kernel = RNG.normal(size=(4, 2, 5)), RNG.normal(size=(5, 3))
    one = jax.grad(lambda kernel, z, y: cross_entropy(z @ kernel, y))
    each = jax.vmap(jax.vmap(one, (None, 0, 0)), (None, 0, 0))(kernel, z, BATCH.labels)
    ours = gradient_variances(logit_gradients(z @ kernel, BATCH.labels), z)
    np.testing.assert_allclose(ours, each.var(0), atol=1e-5)


def test_fishr_divides_its_average_by_a_constant_and_waits_for_the_anneal_step():
    _, (first, second) = states(Fishr(**QUICK | dict(lr=1e-12, ema=0.5, anneal_steps=1, penalty_weight=7)), 2)
    assert second["penalty"] == pytest.approx(1.5**2 * float(first["penalty"]), rel=1e-3)  # v, then v + v/2
    assert first["loss"] == first["risk"]
    assert second["loss"] == pytest.approx(float(second["risk"] + 7 * second["penalty"]))


def test_mixstyle_mixes_deviations_and_stops_their_gradients():
    maps = jnp.array([[0.0, 1, 2], [7, 10, 13]])[:, None, :, None]  # means 1 and 10, deviations 1 and 3

    def mixed(maps):
        return mix_styles(maps, jnp.array([1, 0]), jnp.array(0.5))

    np.testing.assert_allclose(mixed(maps).ravel(), [3.5, 5.5, 7.5] * 2, rtol=1e-5)
    np.testing.assert_allclose(
        jax.grad(lambda x: mixed(x).sum())(maps).ravel(), [2] * 3 + [2 / 3] * 3, rtol=1e-5
    )


def test_mixstyle_partners_cross_domains():
    partners = MixStyle(cross_domain=True).partners(KEY, 4, 3)
    assert sorted(partners) == list(range(12)) and (partners % 3 == (np.arange(12) + 1) % 3).all()


def test_sagnet_mixes_variances_and_swaps_content():
    z, partners = jnp.array([[0.0, 1, 2], [17, 10, 3]]), jnp.array([1, 0])  # variances 1 and 49
    np.testing.assert_allclose(mix_style(z, partners, 0.5), [[0.5, 5.5, 10.5], [10.5, 5.5, 0.5]], atol=1e-4)
    np.testing.assert_allclose(swap_content(z, partners), [[2, 1, 0], [3, 10, 17]], atol=1e-4)


def test_sagnet_advances_the_encoder_twice_and_each_head_once():
    (_, after), _ = states(SagNet(**QUICK))
    counts = {part: next(x for x in jax.tree.leaves(s) if x.ndim == 0) for part, s in after.optimizer.items()}
    assert counts == {"encoder": 2, "head": 1, "style_head": 1}


def test_jigen_moves_tiles_and_leaves_the_remainder():
    image = jnp.arange(16.0).reshape(4, 4, 1) * jnp.array([1.0, 0, 0])
    shuffled = shuffle_tiles(image, jnp.array([8, 1, 2, 3, 4, 5, 6, 0, 7]), jnp.arange(9) == 8)
    np.testing.assert_allclose(
        shuffled[..., 0], [[2.99, 1, 2, 3], [4, 5, 6, 7], [8, 0, 9, 11], [12, 13, 14, 15]], rtol=1e-6
    )


def test_jigen_puzzles_are_far_apart():
    orders = permutations(30)
    distances = (orders[:, None] != orders).sum(-1)[~np.eye(31, dtype=bool)]
    assert list(orders[0]) == list(range(9)) and distances.min() >= 7


def test_jigen_survives_a_batch_with_no_ordered_image():
    _, (metrics,) = states(JiGen(**QUICK, beta=0, puzzles=60, ordered_only=True))
    assert metrics["risk"] == 0 and metrics["loss"] == pytest.approx(0.7 * float(metrics["puzzle"]))


def test_prototypical_loss():
    phi = jnp.array([[0.0, 2], [1, 2]])[..., None]  # prototypes 0 and 2; queries 1 and 2
    assert prototypical_loss(phi) == pytest.approx((math.log(2) + math.log(1 + math.exp(-4))) / 2)


@pytest.mark.parametrize(
    ("schedule", "steps", "rates"),
    [
        ("steps", 12000, {0: 1, 8499: 1, 8500: 0.1, 10899: 0.1, 10900: 0.01}),
        (
            "triangular",
            178800,
            {0: 0.01, 148: 0.01, 149 * 100: 0.505, 149 * 200: 1, 149 * 400: 0.01, 149000: 1},
        ),
        ("cosine", 100, {0: 1, 50: 0.5}),
    ],
)
def test_schedules(schedule, steps, rates):
    assert {t: float(optimizers.factor(schedule, jnp.array(t), steps)) for t in rates} == pytest.approx(rates)


def test_nesterov_sgd_keeps_the_rate_outside_its_momentum():
    sgd, params = optimizers.direction("sgd", 0.5), {"w": jnp.array(1.0)}
    params, state = optimizers.descend(sgd, sgd.init(params), params, {"w": 3.0}, 0.1)
    assert params["w"] == pytest.approx(1 - 0.1 * 1.9 * 3.5)
    params, _ = optimizers.descend(sgd, state, {"w": 0.0}, {"w": 0.0}, 1.0)
    assert params["w"] == pytest.approx(-0.81 * 3.5)
