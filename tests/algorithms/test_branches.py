"""Methods with parts of their own for each source: what trains, and how a prediction joins them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dgjax.algorithms import DMG, DSAM, DSON, ERM, MDSDI, PAR, SWAD, EoA, MetaVIB, Probe
from dgjax.errors import ConfigError
from dgjax.model import normalise
from dgjax.nets import chains
from dgjax.nets.backbones import get_backbone
from dgjax.nets.source_norm import SourceNorm
from dgjax.site.batch_norm import batch_statistics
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
    gradients,
    linear,
    loss_of,
    pick,
    start,
)

SMALL = TINY | dict(backbone="small")
ROWS = IMAGES.reshape(15, 12, 12, 3)


def test_dmg_masks_by_source_and_predicts_with_the_mean_of_their_logits():
    dmg, kept = (
        DMG(**TINY, penalty_weight=2),
        np.array([[1] * 4 + [0] * 4, [1] * 6 + [0] * 2, [0] * 4 + [1] * 4]),
    )
    state = start(dmg)
    state.params["keep"], head = 60.0 * kept - 30, state.params["head"]
    expected = ce(linear(head, kept * Z), LABELS) + 2 * (4 / 6 + 0 + 2 / 8) / 3
    assert_close(loss_of(dmg, state, features()).value, expected)
    assert_close(dmg.read_out(TASK, state, {}).classify(Z), sum(linear(head, Z * mask) for mask in kept) / 3)


def test_dmgs_gradient_passes_straight_through_its_draws():
    dmg = DMG(**TINY, penalty_weight=0)
    state = start(dmg)
    state.params["keep"], drawn = np.zeros((3, 8)), 1.0 * jax.random.bernoulli(KEY, 0.5, Z.shape)
    slope = jax.grad(lambda mask: ce(linear(state.params["head"], mask * Z), LABELS))(drawn)
    found = gradients(lambda state, z: loss_of(dmg, state, features(z)).value, state)[0]["keep"]
    assert_close(found, slope.sum(0) / 4)  # the sigmoid's slope at 0


def test_a_chain_shrinks_what_it_carries_and_joins_the_next_map():
    layer = {"kernel": np.array([[2.0]]), "bias": np.array([-1.0])}
    links = {"shrink0": layer, "join0": {"kernel": np.array([[1.0], [-10]]), "bias": np.zeros(1)}}
    maps = [np.arange(16.0).reshape(1, 4, 4, 1), np.ones((1, 2, 2, 1))]
    assert chains.run(links, maps).item() == (0 + 0 + 5 + 9) / 4  # 0, 2, 8, 10 become 0, 3, 15, 19


def test_d_sam_trains_each_chain_on_its_source_and_averages_their_logits():
    d_sam, backbone = DSAM(**SMALL, chain_dropout=0, batch_norm="frozen"), get_backbone("small")
    state = start(d_sam)
    encoder, head = state.params["encoder"], state.params["head"]
    head["kernel"] = 100 * head["kernel"]

    @jax.jit
    def each_chains_logits():
        x = normalise("small", ROWS)
        maps = [backbone.apply(encoder, state.stats["encoder"], x, stop=stop)[0] for stop in range(1, 5)]
        z = [chains.run(encoder["pool"][f"chain{s}"], maps) for s in range(3)]
        return jnp.stack([z[s] @ head["kernel"][128 * s : 128 * (s + 1)] + head["bias"] for s in range(3)])

    logits = np.array(each_chains_logits())
    own = np.stack([logits[s, s::3] for s in range(3)], 1)
    assert_close(jax.jit(lambda: loss_of(d_sam, state, PIXELS).value)(), ce(own, LABELS))
    assert_close(jax.jit(d_sam.read_out(TASK, state, {}))({"image": ROWS}).logits, logits.mean(0))


@pytest.mark.parametrize("backbone", ["alexnet", "resnet18", "resnet50"])
@pytest.mark.parametrize("size", [64, 112, 224, 227])
def test_d_sams_chains_fit_any_maps(backbone, size):
    network = get_backbone(backbone)
    maps = [jax.ShapeDtypeStruct((2, *shape), np.float32) for shape in network.map_shapes(size)]
    features = jax.eval_shape(lambda maps: chains.run(chains.init(KEY, network, size), maps), maps)
    assert features.shape == (2, chains.width(network, size))


@pytest.mark.parametrize("train", [False, True])
def test_dsons_layer_blends_each_sources_statistics_with_the_images(train):
    state, random = start(DSON(**SMALL)), np.random.default_rng(0)
    params, stats = state.params["encoder"], state.stats["encoder"]
    for layer in (params["stem"]["bn1"], stats["stem"]["bn1"]):
        layer |= {
            name: random.uniform(0.5, 2, array.shape).astype(np.float32) for name, array in layer.items()
        }
    kernel = params["stem"]["conv1"]["kernel"]
    y = np.array(
        jax.lax.conv_general_dilated(ROWS, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    )
    mode = dict(train_bn=train, norm_layer=SourceNorm)
    found, after = jax.jit(lambda: get_backbone("small").apply(params, stats, ROWS, stop=1, **mode))()
    for s in range(3):
        own, stored, maps = pick(params["stem"]["bn1"], s), pick(stats["stem"]["bn1"], s), y[s::3]
        batch = {"mean": maps.mean((0, 1, 2)), "var": maps.var((0, 1, 2))} if train else stored
        w, v = 1 / (1 + np.exp(-own["mix"]))
        mean = w * batch["mean"] + (1 - w) * maps.mean((1, 2), keepdims=True)
        var = v * batch["var"] + (1 - v) * maps.var((1, 2), keepdims=True)
        assert_close(
            found[s::3], np.maximum((maps - mean) / np.sqrt(var + 1e-5) * own["scale"] + own["bias"], 0)
        )
        assert_close(pick(after["stem"]["bn1"], s), {n: 0.9 * stored[n] + 0.1 * batch[n] for n in stored})


def test_dson_averages_the_logits_of_every_sources_layers():
    """With no share for the image's statistics, each branch is a plain network."""
    dson, erm = DSON(**SMALL, batch_share=1 - 1e-9), ERM(**SMALL)
    state, plain = start(dson), start(erm)
    scales = np.array([[1.0], [2], [4]], np.float32)
    state = state._replace(stats=jax.tree.map(lambda array: scales * (array + 0.1), state.stats))
    branches = [erm.read_out(TASK, plain._replace(stats=pick(state.stats, s)), {}) for s in range(3)]
    model, logits = dson.read_out(TASK, state, {}), jax.jit(lambda model: model({"image": ROWS}).logits)
    assert_close(logits(model), sum(map(logits, branches)) / 3)
    site = batch_statistics(model, ROWS)["stem"]["bn1"]["mean"]
    assert_close(site, np.stack([batch_statistics(branches[0], ROWS)["stem"]["bn1"]["mean"]] * 3))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (DSON(backbone="alexnet"), "needs batch norm"),
        (DSON(frozen_blocks=1), "frozen_blocks"),
        (DSON(batch_share=0), "above 0"),
        (PAR(frozen_blocks=1), "frozen_blocks"),
        (DSAM(frozen_blocks=6), "not its chains"),
        *((cls(head=Probe()), "head of its own") for cls in (DSAM, MDSDI, MetaVIB)),
        (SWAD(base=MDSDI(batch_norm="train")), "refresh_steps=0"),
        (EoA(base=MDSDI()), "two encoders"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, message):
    with pytest.raises(ConfigError, match=message):
        algorithm.check(dataclasses.replace(TASK, image_size=64))


def test_swad_folds_a_head_once_when_it_re_estimates_statistics():
    swad = SWAD(base=DMG(**TINY, batch_norm="train"))
    parents = {"average": swad.base.read_out(TASK, start(swad.base), {})}
    assert_close(swad.learner(TASK).readout(start(swad, parents), parents).params, parents["average"].params)
