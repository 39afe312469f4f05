"""Methods that weigh, match or redraw their images."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

from dgjax.algorithms import ERM, MatchDG, Matcher, StableNet, StyleTransfer, Stylized, stable_net
from dgjax.algorithms.match_dg import contrastive
from dgjax.algorithms.stylized import encode
from dgjax.inference import passes
from dgjax.model.linear import Examples
from dgjax.nets import decoder
from dgjax.training.feeding.feed import Feed
from dgjax.training.feeding.matching import nearest
from dgjax.training.keys.graph import task_of
from tests.algorithms.terms import (
    IMAGES,
    KEY,
    LABELS,
    PIXELS,
    TASK,
    TINY,
    Z,
    assert_close,
    ce,
    features,
    linear,
    loss_of,
    start,
)

ROWS = Z.reshape(15, 8)


def test_stable_nets_fourier_features_span_a_quarter_turn():
    found = stable_net.fourier(jnp.array([[0.0, 1, 1]]), jnp.array(2.0), jnp.array([5.0, 4, 6]))
    assert_close(found, np.sqrt(2) * np.array([[1, np.cos(np.pi / 6) + 0.5, 1]]))  # at 5, 6 and 8


def test_stable_net_descends_the_weighted_covariances(monkeypatch):
    monkeypatch.setattr(stable_net, "fourier", lambda z, frequency, phases: z)
    net = StableNet(**TINY, uniformity=0.5, balancing_steps=2, balancing_lr=3)
    old_z, old_v = ROWS[::-1] ** 2, ROWS[:, 0]

    def objective(v):
        covariance = np.cov(np.r_[ROWS, old_z].T, aweights=np.exp(np.r_[v, old_v]), bias=True)
        return (covariance[~np.eye(8, dtype=bool)] ** 2).sum() / 0.5 + (special.softmax(v) ** 2).sum()

    first = optimize.approx_fprime(np.ones(15), objective)
    v = 1 - 3 * first
    v -= 0.3 * (0.9 * first + optimize.approx_fprime(v, objective))
    assert np.ptp(v) > 0.5

    state = start(net)._replace(memory=(old_z, old_v))
    loss = jax.jit(lambda: loss_of(net, state, features(), step=50))()
    losses = -special.log_softmax(linear(state.params["head"], ROWS), 1)[range(15), LABELS.ravel()]
    assert_close(loss.value, special.softmax(v) @ losses, 1e-4)
    assert_close(loss.memory, (0.9 * old_z + 0.1 * ROWS, 0.9 * old_v + 0.1 * v), 1e-4)


MATCHED = [(r, i, j) for r, i, j in np.ndindex(5, 3, 3) if i != j and LABELS[r, i] == LABELS[r, j]]


def test_the_matcher_sets_each_match_against_all_other_classes():
    z = Z / np.linalg.norm(Z, axis=-1, keepdims=True)
    losses = []
    for r, i, j in MATCHED:
        match, others = np.exp(z[r, i] @ z[r, j] / 0.5), np.exp(z[LABELS[r, i] != LABELS] @ z[r, i] / 0.5)
        losses.append(-np.log(match / (match + others.sum())))
    assert contrastive(Z, LABELS, 0.5) == pytest.approx(np.mean(losses), rel=1e-5)
    assert contrastive(Z, 0 * LABELS, 0.5) == 0


def test_match_dg_draws_matched_logits_together_more_and_more():
    match_dg = MatchDG(**TINY, penalty_weight=2, steps=10)
    state = start(match_dg)
    logits = linear(state.params["head"], Z)
    distance = np.mean([((logits[r, i] - logits[r, j]) ** 2).sum() for r, i, j in MATCHED])
    assert_close(loss_of(match_dg, state, features(), step=3).value, ce(logits, LABELS) + 0.6 * distance)


def test_a_match_is_the_nearest_of_its_class_in_direction():
    own = Examples(np.array([[1.0, 0], [0, 1], [1, 1]]), np.array([0, 0, 5]))
    other = Examples(np.array([[1.0, 0], [9, 9], [0.1, 0.01], [0, 1]]), np.array([1, 0, 0, 1]))
    assert nearest(own, other)[:2].tolist() == [2, 1]


def test_each_round_starts_from_the_last_and_trains_on_its_matches(data):
    task, matcher = task_of(data.sources), Matcher(**TINY, rounds=2, steps=3, augmentation="none")
    first = matcher.parents(task)["matcher"]
    assert first == dataclasses.replace(matcher, rounds=1) and "matcher" not in first.parents(task)
    model = first.read_out(task, first.learner(task).init(jax.random.key(5), {}), {})
    assert_close(start(matcher, {"matcher": model}).params, model.params)

    def unit(z):
        return z / np.linalg.norm(z, axis=-1, keepdims=True)

    everyone = [unit(passes.embed(model, images).features) for images in data.sources.train]
    for step, batch in enumerate(Feed(data.sources, matcher.plan(task), 0, None, model).batches(0)):
        z = unit(jax.jit(jax.vmap(model))({"image": batch["image"]}).features)
        for row, source in itertools.product(range(5), range(3)):
            anchor, labels = np.array(z[row, (row + step) % 3]), data.sources.train[source].labels
            best = (everyone[source][labels == int(batch["label"][row, source])] @ anchor).max()
            assert z[row, source] @ anchor == pytest.approx(best, abs=1e-6)
    labels = next(Feed(data.sources, first.plan(task), 0, None).batches(0))["label"]
    assert (labels == labels[:, :1]).all() and len(np.unique(labels)) > 1


def test_the_decoder_gives_each_position_its_square_of_pixels():
    params = {"conv0": {"kernel": np.zeros((9, 12), np.float32), "bias": np.zeros(12, np.float32)}}
    params["conv0"]["kernel"][4] = np.repeat([1, 2, 3, 4], 3)  # the centre of the window
    image = decoder.apply(params, jnp.array([[1.0, 10], [100, 1000]]).reshape(1, 2, 2, 1), 4)
    assert_close(image[0, ..., 1], np.kron([[1, 10], [100, 1000]], [[1, 2], [3, 4]]))


@pytest.fixture(scope="module")
def transfer():
    stage = StyleTransfer(**TINY | dict(backbone="small"), width=4, style_weight=2)
    state = start(stage)
    last = state.params["decoder"]["conv2"]  # which starts at zero
    last["kernel"] = np.random.default_rng(0).normal(size=last["kernel"].shape).astype(np.float32)
    model = stage.read_out(TASK, state, {})
    f = jax.jit(lambda x: encode(model, x))
    return stage, state, model, f, jax.jit(lambda t: decoder.apply(model.params["decoder"], t, 12))


def moments(maps):
    maps = np.array(maps)
    return maps.mean((1, 2), keepdims=True), np.sqrt(maps.var((1, 2), ddof=1, keepdims=True) + 1e-6)


def adain(maps, partners):
    mean, deviation = moments(maps)
    return (maps - mean) / deviation * deviation[partners] + mean[partners]


def test_style_transfers_terms(transfer):
    stage, state, _, f, g = transfer
    x, partners = IMAGES.reshape(15, 12, 12, 3), np.array(jax.random.permutation(KEY, 15))
    t = adain(f(x)[1], partners)
    drawn = f(x + g(t - f(x)[1]))
    pairs = [
        pair
        for new, old in zip(drawn, f(x), strict=True)
        for pair in zip(moments(new), moments(old), strict=True)
    ]
    content, style = np.mean((drawn[1] - t) ** 2), sum(np.mean((a - b[partners]) ** 2) for a, b in pairs)
    loss = jax.jit(lambda: loss_of(stage, state, PIXELS))()
    assert_close(loss.metrics, {"content": content, "style": style})
    assert_close(loss.value, content + 2 * style)


def test_stylized_is_erm_on_images_of_which_some_are_redrawn(transfer):
    _, _, model, f, g = transfer
    stylized = Stylized(**TINY, probability=0.5, strength=0.25, batch_norm="frozen")
    state, x, keys = start(stylized), IMAGES.reshape(15, 12, 12, 3), jax.random.split(KEY)
    t = 0.75 * f(x)[1] + 0.25 * adain(f(x)[1], np.array(jax.random.permutation(keys[0], 15)))
    images = np.where(jax.random.bernoulli(keys[1], 0.5, (15, 1, 1, 1)), (x + g(t - f(x)[1])).clip(0, 1), x)
    expected = loss_of(ERM(**TINY), state, PIXELS.replace(images=images.reshape(IMAGES.shape))).value
    assert_close(jax.jit(lambda: loss_of(stylized, state, PIXELS, 0, {"transfer": model}).value)(), expected)
