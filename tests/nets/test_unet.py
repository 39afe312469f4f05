import jax
import numpy as np
import pytest

from dgjax.errors import ConfigError
from dgjax.nets.unet import UNet, upsample
from tests.nets.references import IMAGES, assert_close, formula_weights, recorded


def test_the_papers_network_has_the_papers_size():
    params, _ = jax.eval_shape(UNet().init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 17_267_523


def test_upsampling_aligns_corners_and_pads_at_the_end():
    x = np.float32([[0, 3], [9, 12]]).reshape(1, 2, 2, 1)
    expected = [[0, 1, 2, 3, 0], [3, 4, 5, 6, 0], [6, 7, 8, 9, 0], [9, 10, 11, 12, 0]]
    np.testing.assert_allclose(upsample(x, 4, 5)[0, ..., 0], expected, atol=1e-5)
    np.testing.assert_allclose(upsample(x[:, 1:, 1:], 3, 2)[0, ..., 0], [[12, 12], [12, 12], [0, 0]])


@pytest.fixture(scope="module")
def weights():
    tensors = formula_weights("unet")
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

    def port(path, _):
        tensor = tensors[".".join(names.get(part.key, part.key) for part in path[1:])]
        return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor

    return jax.tree.map_with_path(port, jax.eval_shape(UNet(4, 2).init, jax.random.key(0)))


def test_inference_agrees_with_pytorch_at_an_odd_size(weights):
    assert_close(jax.jit(UNet(4, 2).apply)(*weights, IMAGES["unet"])[0], recorded("unet.frozen"))


def test_training_agrees_with_pytorch(weights):
    def loss(x):
        y, stats = UNet(4, 2).apply(*weights, x, train_bn=True)
        return (y**2).sum(), (y, stats)

    gradient, (y, stats) = jax.jit(jax.grad(loss, has_aux=True))(IMAGES["unet"])
    assert_close(y, recorded("unet"))
    assert_close(gradient, recorded("unet.gradient"))
    for name in ("mean", "var"):
        assert_close(stats["down2"]["bn2"][name], recorded(f"unet.{name}"), 1e-5)


@pytest.mark.full
def test_a_residual_network_starts_as_the_identity_and_can_leave_it():
    unet, x = UNet(2, 1, residual=True), IMAGES["unet"]
    params, stats = jax.jit(unet.init)(jax.random.key(0))

    def loss(params):
        y, _ = unet.apply(params, stats, x, train_bn=True)
        return (y**2).sum(), y

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(params)
    np.testing.assert_array_equal(y, x)
    assert abs(gradient["out"]["kernel"]).min() > 0


def test_an_image_too_small_for_the_depth_is_refused():
    with pytest.raises(ConfigError, match="at least 32 px, not 20"):
        UNet(depth=5).apply({}, {}, IMAGES["unet"])
