from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dgjax.errors import ConfigError
from dgjax.nets import backbones, layers, ops
from dgjax.nets.backbones import get_backbone, register_backbone
from dgjax.nets.convnext import ConvNeXt
from dgjax.nets.densenet import DenseNet
from dgjax.nets.efficientnet import MobileNetV3, Unit
from dgjax.nets.families import Design
from tests.nets.references import IMAGES, assert_close, formula_weights, noise, ported, recorded
from tests.support import Tiny

KEY = jax.random.key(0)
X = noise("x", (4, 12, 12, 3))


@pytest.mark.parametrize(
    "name, width, parameters",
    # torchvision's published counts, less the ImageNet classifier.
    [
        ("resnet18", 512, 11_689_512 - 513_000),
        ("alexnet", 4096, 61_100_840 - 4_097_000),
    ],
)
def test_sizes_and_mixed_precision(name, width, parameters):
    backbone = get_backbone(name)
    params, stats = jax.eval_shape(partial(backbone.init, image_size=224), KEY)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == parameters
    assert backbone.width(224) == width
    assert set(params) | set(stats) == set(backbone.blocks) - {"pool"}

    x = jax.ShapeDtypeStruct((2, backbone.min_size, backbone.min_size, 3), jnp.bfloat16)
    features, new_stats = jax.eval_shape(partial(backbone.apply, train_bn=True), params, stats, x)
    assert (features.shape, features.dtype) == ((2, width), jnp.float32)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((params, new_stats)))
    assert jax.eval_shape(partial(backbone.apply, stop=-1), params, stats, x)[0].dtype == jnp.bfloat16


@pytest.mark.full
def test_resnet18_and_its_gradients_agree_with_torchvision():
    weights = ported("resnet18", formula_weights("resnet18"), "formula")

    def loss(params, stats):
        features, _ = get_backbone("resnet18").apply(params, stats, IMAGES["resnet18"])
        return (features**2).sum(), features

    gradient, features = jax.jit(jax.grad(loss, has_aux=True))(weights["params"], weights["stats"])
    assert_close(features, recorded("resnet18"))
    # Looser, as rounding can move a ReLU across zero, and the gradient jumps there.
    assert_close(gradient["stem"]["conv1"]["kernel"][..., :4], recorded("resnet18.stem_gradient"), 3e-3)
    assert_close(gradient["layer1"]["unit0"]["bn1"]["scale"], recorded("resnet18.scale_gradient"), 3e-3)


@pytest.mark.full
def test_alexnet_agrees_with_torchvision_and_drops_out_only_with_a_key():
    params = ported("alexnet", formula_weights("alexnet"), "formula")["params"]
    apply = jax.jit(partial(get_backbone("alexnet").apply, train_bn=True))
    features, _ = apply(params, {}, IMAGES["alexnet"])
    assert_close(features, recorded("alexnet"))
    dropped, _ = apply(params, {}, IMAGES["alexnet"], dropout_key=KEY)
    assert abs(dropped - features).mean() > 0.1 * features.mean()


@pytest.fixture(scope="module")
def small():
    return jax.jit(get_backbone("small").init, static_argnums=1)(KEY, 12)


@pytest.mark.full
def test_slices_of_blocks_compose_and_update_only_their_own_statistics(small):
    params, stats = small
    apply = partial(get_backbone("small").apply, params, train_bn=True)
    whole = jax.jit(apply)(stats, X)
    maps, halfway = jax.jit(partial(apply, stop=2))(stats, X)
    same = jax.tree.map(np.array_equal, halfway, stats)
    assert {block for block in same if jax.tree.all(same[block])} == {"layer2", "layer3"}
    jax.tree.map(assert_close, jax.jit(partial(apply, start=2, remat=True))(halfway, maps), whole)


@pytest.mark.parametrize(
    "network",
    [
        DenseNet(8, 4, (1, 1)),
        ConvNeXt(widths=(8, 16), lengths=(1, 1), v2=True),
        MobileNetV3(same_padding=True, stem=8, stages=((Unit(8, 8, 2, 8, 3),),) * 5, features=8, hidden=4),
    ],
)
def test_each_family_keeps_its_maps_in_16_bits_and_its_features_in_32(network):
    backbone = backbones._backbone(Design(network), None)
    params, stats = layers.shapes(network).values()
    x = jax.ShapeDtypeStruct((2, 32, 32, 3), jnp.bfloat16)
    with ops.stock():
        maps, _ = jax.eval_shape(partial(backbone.apply, train_bn=True, stop=-1), params, stats, x)
        features, _ = jax.eval_shape(partial(backbone.apply, start=-1), params, stats, maps)
    assert (maps.dtype, features.dtype, features.ndim) == (jnp.bfloat16, jnp.float32, 2)


def test_frozen_statistics_do_not_change(small):
    _, stats = jax.jit(get_backbone("small").apply)(*small, X)
    jax.tree.map(np.testing.assert_array_equal, stats, small[1])


def test_batch_norm_has_the_textbook_second_derivative():
    def textbook(y):
        return (y - y.mean((0, 1, 2))) / jnp.sqrt(y.var((0, 1, 2)) + 1e-5)

    def curvature(norm):
        slope = jax.grad(lambda y: (noise("w", X.shape) * norm(y) ** 3).sum())
        return jax.jit(jax.grad(lambda y: ((slope(y) + 1) ** 2).sum()))(X + 2)

    assert_close(curvature(lambda y: layers._normalise(y, 1.0, 0.0)[0]), curvature(textbook))


@pytest.mark.parametrize("name", [pytest.param("small", marks=pytest.mark.full), "mine"])
def test_one_pass_over_three_domains_equals_a_pass_for_each(name):
    register_backbone("mine", Tiny)
    backbone = get_backbone(name)
    params, start = backbone.init(KEY, 12)
    x = noise("x", (4, 3, 12, 12, 3)) * np.float32([1, 2, 3])[:, None, None, None] + 1

    def together(params):
        z, stats = backbone.apply(params, start, x.reshape(12, 12, 12, 3), train_bn=True, domains=3)
        return z.reshape(4, 3, -1), stats

    def in_turn(params):
        stats, features = start, []
        for domain in range(3):
            z, stats = backbone.apply(params, stats, x[:, domain], train_bn=True)
            features.append(z)
        return jnp.stack(features, 1), stats

    def with_gradient(forward):
        z, backward, stats = jax.vjp(forward, params, has_aux=True)
        return z, stats, backward(noise("g", z.shape))

    jax.tree.map(assert_close, *(jax.jit(with_gradient, static_argnums=0)(f) for f in (together, in_turn)))


@pytest.mark.parametrize(("dtype", "shift"), [(jnp.float32, 1000), (jnp.bfloat16, 10)])
def test_batch_norm_finds_the_moments_of_maps_far_from_zero(dtype, shift):
    y = (noise("y", (6, 8, 8, 4)) + shift).astype(dtype)
    y[..., 0] = 3.3  # a constant channel, whose variance must not round to below zero
    exact = y.astype(np.float64).reshape(3, 2, 8, 8, 4)
    normalised, mean, var = jax.jit(layers._normalise, static_argnums=3)(y, 1.0, 0.0, 2)
    np.testing.assert_allclose(mean, exact.mean((0, 2, 3)), rtol=1e-6)
    np.testing.assert_allclose(var, exact.var((0, 2, 3)), atol=1e-3)
    assert normalised.dtype == dtype and np.isfinite(normalised).all() and var.min() >= 0


class Mine(nn.Module):
    norm: bool = False

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(5)(x.mean((1, 2)))
        x = nn.BatchNorm(use_running_average=not train)(x) if self.norm else x
        return nn.Dropout(0.5, deterministic=not train)(x)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(backbones, "_registered", {})


def test_a_users_module_drops_out_only_with_a_key():
    register_backbone("mine", Mine)
    mine = get_backbone("mine")
    params, stats = mine.init(KEY, 12)
    assert (mine.width(12), stats, mine.weights, tuple(params)) == (5, {}, None, mine.blocks)
    assert (mine.apply(params, stats, X)[0] != 0).all()
    assert (mine.apply(params, stats, X, dropout_key=KEY, remat=True)[0] == 0).any()


def test_a_users_batch_norm_trains_only_when_asked():
    register_backbone("mine", Mine)
    register_backbone("mine", lambda: Mine(norm=True))
    mine = get_backbone("mine")
    params, stats = mine.init(KEY, 12)
    assert stats
    for train_bn in (False, True):
        _, new = mine.apply(params, stats, X, train_bn=train_bn, dropout_key=KEY)
        assert jax.tree.all(jax.tree.map(np.array_equal, new, stats)) != train_bn


class Unpooled(nn.Module):
    def __call__(self, x, train):
        return x


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: get_backbone("resnet_18"), "Did you mean 'resnet18'.*register_backbone"),
        (lambda: register_backbone("resnet18", Mine), "built-in"),
        (lambda: register_backbone("mine", Mine()), "function that returns a module"),
        (lambda: register_backbone("mine", Mine, std=(1, 0, 1)), "positive"),
        (lambda: register_backbone("mine", Unpooled), r"\[N, d\].*224, 224, 3"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
