"""Methods with a reversed gradient: each term, and what each part descends, against loops over the batch."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dgjax.algorithms import CIDDG, MDSDI, PAR, EntropyReg
from dgjax.algorithms.core.gradient import StepContext
from dgjax.algorithms.mdsdi import SPECIFIC
from dgjax.model import normalise
from dgjax.nets.backbones import get_backbone
from tests.algorithms.terms import (
    IMAGES,
    KEY,
    LABELS,
    PIXELS,
    TASK,
    TINY,
    Z,
    assert_close,
    balanced_ce,
    ce,
    features,
    gradients,
    linear,
    loss_of,
    mlp,
    pick,
    start,
)

DOMAINS = np.tile(np.arange(3), (5, 1))
RAMP = 2 / (1 + math.exp(-10 * 0.2)) - 1  # a fifth of the way


def check(algorithm, reference, encoders, others, batch=features, z=Z):
    """`encoders` and `others` weigh the terms that the features and all weights descend."""
    state = start(algorithm)

    def total(weights):
        return lambda state, z: sum(
            weight * reference(state.params, z)[name] for name, weight in weights.items()
        )

    expected = jax.jit(reference)(state.params, z)
    assert min(expected.values()) > 0.1
    assert_close(jax.jit(lambda: loss_of(algorithm, state, batch(z), 2).metrics)(), expected)
    in_weights, in_z = gradients(lambda state, z: loss_of(algorithm, state, batch(z), 2).value, state, z)
    assert_close(in_weights, gradients(total(others), state, z)[0])
    assert_close(in_z, encoders(lambda weights: gradients(total(weights), state, z)[1]))


def test_entropy_regularisation():
    def terms(params, z):
        def own(part):
            return sum(balanced_ce(mlp(pick(params[part], s), z[:, s]), LABELS[:, s]) for s in range(3)) / 3

        fixed = jax.lax.stop_gradient(params["teachers"])
        others = (balanced_ce(mlp(pick(fixed, s), z[s != DOMAINS]), LABELS[s != DOMAINS]) for s in range(3))
        return {
            "risk": ce(linear(params["head"], z), LABELS),
            "discriminator": ce(mlp(params["discriminator"], z), DOMAINS),
            "entropy": own("adversaries"),
            "teachers": own("teachers"),
            "transfer": sum(others) / 3,
        }

    weights = dict(adversary_weight=0.3, entropy_weight=0.5, transfer_weight=0.7)
    check(
        EntropyReg(**TINY, **weights, hidden=(6,), mlp_dropout=0),
        terms,
        lambda slope: slope(dict(risk=1, discriminator=-0.3, entropy=-0.5, transfer=0.7)),
        dict(risk=1, discriminator=1, entropy=1, teachers=1),
    )


def test_ciddg_gives_each_class_its_own_discriminator():
    def terms(params, z):
        def mean(guess):
            each = [[ce(guess(k, z[LABELS[:, s] == k, s]), s) for k in set(LABELS[:, s])] for s in range(3)]
            return sum(sum(cells) / len(cells) for cells in each) / 3

        return {
            "risk": ce(linear(params["head"], z), LABELS),
            "conditional": mean(lambda k, rows: mlp(pick(params["class_discriminators"], k), rows)),
            "normalised": mean(lambda k, rows: mlp(params["discriminator"], rows)),
        }

    check(
        CIDDG(**TINY, adversary_weight=3, hidden=(6,), steps=10),
        terms,
        lambda slope: slope(dict(risk=1, conditional=-3 * RAMP, normalised=-3 * RAMP)),
        dict(risk=1, conditional=1, normalised=1),
    )


def test_mdsdi_terms():
    def terms(params, z):
        a, b = (each.reshape(15, 8) - each.mean((0, 1)) for each in z)
        return {
            "risk": ce(linear(params["head"], jnp.concatenate([*z], -1)), LABELS),
            "discriminator": ce(mlp(params["discriminator"], z[0]), DOMAINS),
            "domain": ce(linear(params["domain_head"], z[1]), DOMAINS),
            "penalty": ((a[:, :, None] * b[:, None]) ** 2).mean(),
        }

    weights = dict(risk=1, discriminator=1, domain=0.5, penalty=0.25)
    check(
        MDSDI(**TINY, adversary_weight=3, domain_weight=0.5, penalty_weight=0.25, steps=10),
        terms,
        lambda slope: slope(weights | dict(discriminator=-3 * RAMP)),
        weights,
        lambda z: features(z[0], **{f"{SPECIFIC}@1": z[1]}),
        np.stack([Z, Z[::-1] ** 2]),
    )


def test_mdsdis_second_update_holds_each_source_out_and_spares_the_invariant_encoder():
    """Nesterov's first step is 1.9 gradients."""
    mdsdi, backbone = MDSDI(**TINY, optimizer="sgd", lr=0.2, beta=0.5), get_backbone("tiny")
    state, ctx, x = start(mdsdi), StepContext(KEY, jnp.array(0), None, {}), normalise("tiny", IMAGES)

    def logits(params, chosen):
        both = [
            backbone.apply(params[part], state.stats[part], x[chosen])[0] for part in ("encoder", SPECIFIC)
        ]
        return linear(params["head"], jnp.concatenate(both, -1))

    def slope(params, chosen):
        return jax.grad(lambda params: ce(logits(params, chosen), LABELS[chosen]))(params)

    def step(params, grads):
        moved = jax.tree.map(lambda p, g: p - 1.9 * 0.2 * g, params, grads)
        return params | {part: moved[part] for part in (SPECIFIC, "head")}

    def expected():
        params, grads = mdsdi.descend(TASK, state, PIXELS, ctx, 0.2, optimizer="all")[0].params, []
        for held in range(3):
            first = slope(params, held != DOMAINS)
            grads += [first, jax.tree.map(lambda g: 0.5 * g, slope(step(params, first), held == DOMAINS))]
        params = step(params, jax.tree.map(lambda *each: sum(each) / 3, *grads))
        return params, logits(params, DOMAINS == 0)

    after, _ = jax.jit(mdsdi.learner(TASK).step)(KEY, state, {}, PIXELS)
    predicted = jax.jit(lambda: mdsdi.read_out(TASK, after, {})({"image": IMAGES[:, 0]}).logits)()
    assert_close((after.params, predicted), jax.jit(expected)())


def test_par_turns_the_first_block_against_a_guess_at_each_position():
    par, backbone = PAR(**TINY | dict(backbone="small"), adversary_weight=2), get_backbone("small")
    state, x, labels = start(par), normalise("small", IMAGES.reshape(15, 12, 12, 3)), LABELS.ravel()

    def local(state, _):
        maps, _ = backbone.apply(state.params["encoder"], state.stats["encoder"], x, stop=1)
        return ce(linear(state.params["adversary"], maps), labels[:, None, None])

    def risk(state, _):
        z, _ = backbone.apply(state.params["encoder"], state.stats["encoder"], x)
        return ce(linear(state.params["head"], z), labels)

    found = gradients(lambda state, _: loss_of(par, state, PIXELS).value, state)[0]
    expected = gradients(lambda state, _: risk(state, _) - 2 * local(state, _), state)[0]
    assert_close(found, expected | {"adversary": jax.tree.map(lambda g: g / -2, expected["adversary"])})
    assert np.abs(found["adversary"]["kernel"]).max() > 1e-3
    assert par.rate(("adversary", "kernel")) == pytest.approx(1e-3 / par.lr)
