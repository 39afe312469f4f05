"""DISPEL and the global mask."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import DISPEL, ERM, SMA, SWAD, GlobalMask
from dgjax.algorithms.core.interface import Batch, Finished, Task
from dgjax.errors import ConfigError
from dgjax.inference import passes
from dgjax.model import Model, Spec
from dgjax.model.importance import keep_important, permutation_importance
from dgjax.nets import gumbel
from tests.algorithms.cases import small
from tests.support import QUICK, assert_identical, differ

KEY = jax.random.key(0)
MASK = DISPEL(
    base=ERM(**QUICK), generator="tiny", steps=6, batch_size=8, weight_decay=0.5, lr=0.01, strengths=(1.0,)
)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("masks")


def test_stable_form_equals_equation_1():
    rng = np.random.default_rng(0)
    p, (h, h2) = rng.uniform(0.01, 0.99, 1000), rng.gumbel(size=(2, 1000))
    keep, drop = np.exp((np.log(1 - p) + h) / 0.1), np.exp((np.log(p) + h2) / 0.1)  # in float64
    ours = gumbel.relax(jnp.array(np.log(p / (1 - p))), jnp.array(h - h2), 0.1)
    np.testing.assert_allclose(ours, keep / (keep + drop), atol=1e-5)


@pytest.mark.parametrize("tau", [0.1, 2.0])
def test_a_feature_is_dropped_with_probability_p(tau):
    mask = gumbel.sample(KEY, jnp.full(40_000, math.log(0.3 / 0.7)), tau)
    assert (mask < 0.5).mean() == pytest.approx(0.3, abs=0.01)


def test_extreme_logits_give_finite_gradients():
    a = jnp.tile(jnp.array([-1e4, -30, 0, 30, 1e4]), 10_000)
    assert jnp.isfinite(jax.grad(lambda a: gumbel.sample(KEY, a, 0.1).sum())(a)).all()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("expected", [0.25, 0.75]), ("noise_free", [0.1, 0.9]), ("threshold", [0, 1])],
)
def test_inference_masks(rule, expected):
    np.testing.assert_allclose(
        gumbel.infer(jnp.log(jnp.array([3, 1 / 3])), rule, 0.5, 1), expected, rtol=1e-6
    )


def test_sampled_masks_average_to_the_keep_probability_and_ignore_the_batch():
    a = jnp.log(jnp.array([[3, 1 / 3], [1, 1]]))
    np.testing.assert_allclose(gumbel.infer(a, "sampled", 0.01, 20_000)[0], [0.25, 0.75], atol=0.01)
    np.testing.assert_allclose(gumbel.infer(a, "sampled", 1.0, 1)[1:], gumbel.infer(a[1:], "sampled", 1.0, 1))


@pytest.mark.parametrize(
    ("settings", "drop", "expected"),
    [
        (dict(target="soft"), -99, 0.562335),
        (dict(target="hard"), -99, -math.log(0.75)),
        (dict(target="hard", temperature=0.5), -99, -math.log(0.9)),
        (dict(target="soft"), 99, math.log(2)),
    ],
)
def test_equation_3(settings, drop, expected):
    """The base predicts (0.75, 0.25). Keeping every feature costs its entropy; dropping all, log 2."""
    task = Task(("x", "y"), ("a",), (1,), 12)
    head = {"kernel": jnp.zeros((8, 2)).at[0, 0].set(math.log(3))}
    parents = {"base": Model(MASK.base.spec(task), {"encoder": {}, "head": head}, {})}
    learner = dataclasses.replace(MASK, **settings, centre=False, freeze_generator=True).learner(task)
    state = learner.init(KEY, parents)
    state.params["mask0"] = {"kernel": jnp.zeros((8, 8)), "bias": jnp.full(8, float(drop))}
    batch = Batch(
        {"encoder@1": jnp.ones((1, 1, 8)), "generator0@1": jnp.ones((1, 1, 8))}, jnp.ones((1, 1), int)
    )
    assert learner.step(KEY, state, parents, batch)[1]["loss"] == pytest.approx(expected, rel=1e-5)


def trained_on_features(centre, steps):
    """A frozen generator whose features are all positive, as a ResNet's are. Returns the saved layer."""
    rng = np.random.default_rng(0)
    task = Task(("x", "y"), ("a",), (64,), 12)
    head = {"kernel": rng.normal(size=(8, 2)).astype("f")}
    parents = {"base": Model(MASK.base.spec(task), {"encoder": {}, "head": head}, {})}
    z, g = rng.random((2, 64, 1, 8), "f") + np.float32(2)
    batch = Batch({"encoder@1": z - 2.5, "generator0@1": g}, np.zeros((64, 1), int))
    settings = dict(optimizer="adam", lr=0.05, weight_decay=0.0, schedule="constant", target="hard")
    learner = dataclasses.replace(MASK, centre=centre, freeze_generator=True, **settings).learner(task)
    state, step = learner.init(KEY, parents), jax.jit(learner.step)
    for key in jax.random.split(KEY, steps):
        state, _ = step(key, state, parents, batch)
    return g[:, 0], state, learner.readout(state, parents)


def test_centring_is_folded_into_a_plain_layer():
    g, state, model = trained_on_features(centre=True, steps=3)
    standardised = (g - g.mean(0)) / np.sqrt(g.var(0).mean())
    expected = jax.nn.sigmoid(-standardised @ state.params["centred_layer"]["kernel"])
    np.testing.assert_allclose(model.mask({"generator0@1": g}), expected, atol=1e-5)
    assert set(model.params) == {"encoder", "head", "generator0", "mask0"}
    assert set(model.params["mask0"]) == {"kernel", "bias"} and "centred_layer" not in model.stats


@pytest.mark.parametrize("centre", [False, True])
def test_only_a_plain_layer_can_keep_a_feature_for_every_image(centre):
    g, _, model = trained_on_features(centre, steps=100)
    always_kept = (model.mask({"generator0@1": g}) > 0.5).all(0)
    assert always_kept.any() != centre


@pytest.mark.parametrize(
    ("accuracies", "strength", "mask"),
    [((0.9, 0.8, 0.9), 1, 0.2), ((0.7, 0.8, 0.8), 0.5, 0.6), ((0.7, 0.7, 0.8), 0, 1)],
)
def test_source_validation_chooses_how_much_of_the_mask_to_apply(accuracies, strength, mask):
    """The generator keeps each feature with probability 0.2."""
    task = Task(("x", "y"), ("a",), (1,), 12)
    dispel = dataclasses.replace(MASK, strengths=(1.0, 0.5, 0.0))
    layer = {"kernel": jnp.zeros((8, 8)), "bias": jnp.full(8, math.log(4))}
    inputs = {"generator0@1": jnp.ones((1, 8))}

    def validate(model, sources):
        return {"a": {"accuracy": accuracies[[2, 6, 10].index(round(10 * model.mask(inputs).mean()))]}}

    model = Model(dispel.spec(task), {"mask0": layer}, {})
    kept = dispel.learner(task).finish(Finished(model, validate(model, ["a"])), {}, validate)
    assert kept.card == {"mask_strength": strength} and kept.validation["a"]["accuracy"] == max(accuracies)
    np.testing.assert_allclose(kept.model.mask(inputs), mask, rtol=1e-6)


def test_a_saved_model_with_no_mask_left_answers_as_its_base(data, workdir):
    base, model = (
        dgjax.fit(it, data, workdir) for it in (MASK.base, dataclasses.replace(MASK, strengths=(0.0,)))
    )
    loaded = dgjax.load(model.path)
    np.testing.assert_allclose(*(dgjax.embed(it, data.target)["logits"] for it in (loaded, base)), atol=1e-5)
    assert loaded.card["validation_accuracy"] == base.card["validation_accuracy"]


@pytest.mark.parametrize("freeze", [False, True])
def test_only_the_generator_trains(data, workdir, freeze):
    base = dgjax.fit(MASK.base, data, workdir)
    short, long = (
        dgjax.fit(dataclasses.replace(MASK, freeze_generator=freeze, steps=n), data, workdir) for n in (1, 6)
    )
    assert_identical({part: long.params[part] for part in base.params}, base.params)
    assert_identical(long.stats["encoder"], base.stats["encoder"])
    assert differ(short.params["mask0"], long.params["mask0"])
    for tree in ("params", "stats"):
        assert differ(getattr(short, tree)["generator0"], getattr(long, tree)["generator0"]) != freeze


def test_the_last_block_alone_trains_beside_the_mask(data, workdir):
    dispel = dataclasses.replace(
        MASK, generator="small", generator_weights="none", generator_blocks=1, steps=1
    )
    slow, fast = (
        dgjax.fit(dataclasses.replace(dispel, lr=lr), data, workdir).params["generator0"] for lr in (0.1, 1.0)
    )
    assert [block for block in slow if differ(slow[block], fast[block])] == ["layer3"]


def test_the_frozen_encoder_sees_each_image_once(data, tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path))
    base, seen, stream = dgjax.fit(MASK.base, data, tmp_path), [], passes.stream

    def counting(forward, model, images, read=None, **constants):
        seen.append(0 if read and read.cached else len(images))
        return stream(forward, model, images, read, **constants)

    monkeypatch.setattr(passes, "stream", counting)
    for tau in (0.1, 0.5):
        dgjax.fit(dataclasses.replace(MASK, base=base, tau=tau), data, tmp_path)
    assert sum(seen) == 90


@pytest.mark.parametrize("base", ["da_erm", "eoa", "global_mask"])
def test_masks_follow_any_finished_model(data, workdir, base):
    for follower in (
        dataclasses.replace(MASK, base=small(base)),
        GlobalMask(base=small(base), steps=2, batch_size=8),
    ):
        model = dgjax.fit(follower, data, workdir)
        plain, masked = (
            passes.embed(m, data.sources.train[0]) for m in (dgjax.fit(small(base), data, workdir), model)
        )
        np.testing.assert_allclose(masked.features, plain.features, atol=1e-6)
        assert (masked.mask <= plain.mask).all() and len(model.spec.masks) == 1 + (base == "global_mask")


@pytest.mark.parametrize("average", [SMA(base=MASK, start=2), SWAD(base=MASK, refresh_steps=2)])
def test_averaging_wraps_dispel_without_touching_its_base(average, data, workdir):
    model = dgjax.fit(average, data, workdir)
    assert_identical(model.params["encoder"], dgjax.fit(MASK.base, data, workdir).params["encoder"])
    assert differ(model.params["mask0"], dgjax.fit(MASK, data, workdir).params["mask0"])


def test_a_base_that_has_seen_other_domains_is_refused(folder, data, workdir):
    base = dgjax.fit(MASK.base, data, workdir)
    with pytest.raises(ConfigError, match="was trained with sources"):
        dgjax.fit(
            dataclasses.replace(MASK, base=base), dgjax.load_data(folder, target="a", image_size=12), workdir
        )


def test_permutation_importance_equals_shuffling_each_column():
    rng = np.random.default_rng(0)
    z, kernel, labels = rng.normal(size=(20, 4)), rng.normal(size=(4, 3)), rng.integers(3, size=20)
    order = jax.random.permutation(KEY, 20)

    def loss(z):
        return -jax.nn.log_softmax(z @ kernel)[np.arange(20), labels].mean()

    expected = [loss(np.where(np.arange(4) == k, z[order], z)) - loss(z) for k in range(4)]
    model = Model(Spec(tuple("xyz"), ("a",), "tiny", 12), {"head": {"kernel": kernel}}, {})
    np.testing.assert_allclose(
        permutation_importance(KEY, model, jnp.array(z), labels, {}), expected, atol=1e-5
    )


def test_least_important_features_go_first_and_ties_by_index():
    assert list(keep_important(jnp.array([0.5, 0.1, 0.9, 0.1, 0.1]), 0.4)) == [1, 0, 1, 0, 1]


def test_the_share_is_chosen_on_validation(data, workdir):
    model = dgjax.fit(
        GlobalMask(base=MASK.base, steps=4, batch_size=16, shares=(0.99, 0.0, 0.98)), data, workdir
    )
    assert model.params["mask0"]["keep"].all()
