"""The special cases for CPUs and GPUs against XLA's own operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dgjax.nets import cpu, depthwise, gpu, ops
from dgjax.nets.backbones import _backbone
from dgjax.nets.families import Design
from dgjax.nets.resnet import ResNet

full = pytest.mark.full


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def derivatives(fn, *args):
    """The value, the gradients of a loss, and the gradients of a penalty on those gradients."""
    every = tuple(range(len(args)))

    def loss(*args):
        y = fn(*args)
        return (normal(*y.shape) * y**2).sum()

    def penalty(*args):
        return sum((g**2).sum() for g in jax.grad(loss, every)(*args))

    return jax.jit(lambda *a: (fn(*a), *jax.grad(loss, every)(*a), *jax.grad(penalty, every)(*a)))(*args)


def assert_same_derivatives(special, general, *args):
    found = derivatives(special, *args)
    with ops.stock():
        expected = derivatives(general, *args)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * abs(b).max(), rtol=0, strict=True)


@pytest.mark.parametrize("height, width", [(1, 2), (7, 13)])
def test_winograd(height, width):
    x, kernel = normal(2, height, width, 5), normal(3, 3, 5, 6)
    assert_same_derivatives(cpu.winograd_conv, lambda x, k: ops.conv(x, k, 1, 1), x, kernel)


@pytest.mark.parametrize("chunk, height", [pytest.param(1, 8, marks=full), (100, 5)])
def test_narrow_convolution(chunk, height, monkeypatch):
    monkeypatch.setattr(cpu, "CHUNK", chunk)
    x, kernel = normal(4, height, 6, 4), normal(3, 3, 4, 3)
    assert_same_derivatives(cpu.narrow_conv, lambda x, k: ops.conv(x, k, 1, 1), x, kernel)


@pytest.mark.parametrize("size, stride, padding", [(1, 2, 0), (7, 2, 3), (11, 4, 2)])
def test_windowed_convolution(size, stride, padding):
    assert_same_derivatives(
        lambda x, k: cpu.stem_conv(x, k) if size == 7 else cpu.windowed_conv(x, k, stride, padding),
        lambda x, k: ops.conv(x, k, stride, padding),
        normal(2, 13, 10, 3),
        normal(size, size, 3, 4),
    )


@pytest.mark.parametrize("size, stride, padding", [(3, 1, 1), (3, 2, 1), pytest.param(5, 2, 0, marks=full)])
def test_depthwise_convolution(size, stride, padding, monkeypatch):
    def convolve(x, kernel):
        return ops.conv(x, kernel, stride, padding)

    monkeypatch.setattr(depthwise, "STRIP", 6)
    assert_same_derivatives(convolve, convolve, normal(2, 5, 6, 3), normal(size, size, 1, 3))


@pytest.mark.parametrize("special", [cpu.max_pool, pytest.param(gpu.max_pool, marks=full)])
@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0)])
def test_max_pool_with_ties_and_negative_maxima(special, window):
    x = np.round(normal(2, 7, 10, 3)) - 1
    assert_same_derivatives(lambda x: special(x, *window), lambda x: ops.max_pool(x, *window), x)


@full
@pytest.mark.parametrize(("width", "channels"), [(10, 16), (9, 3)])
def test_a_gpu_gets_its_stem_where_the_sides_are_even(width, channels, monkeypatch):
    def stem(x, kernel):
        return ops.max_pool(ops.conv(x, kernel, 2, 3), 3, 2, 1)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x, kernel = normal(2, 12, width, 3), normal(7, 7, 3, 4)
    text = jax.jit(jax.grad(lambda x: stem(x, kernel).sum())).lower(x).as_text()
    assert f"x{channels}x4xf32>) ->" in text and "select_and_scatter" not in text
    assert_same_derivatives(stem, stem, x, kernel)


def network(x, kernel):
    return ops.max_pool(ops.conv(x, kernel, 1, 1), 3, 2, 1)


X, KERNEL = normal(4, 9, 9, 16), normal(3, 3, 16, 32)


@full
def test_special_cases_work_under_vmap():
    both = np.stack([X, -X])
    assert_same_derivatives(*[jax.vmap(network, (0, None))] * 2, both, KERNEL)


def test_a_frozen_kernel_costs_no_gradient():
    def products(*wanted):
        gradient = jax.jit(jax.grad(lambda *args: (network(*args) ** 2).sum(), wanted))
        return gradient.lower(X, KERNEL).as_text().count("dot_general")

    # Three transforms and a product forward. Backward: the output's transform, then two for each argument.
    assert products(0) == 4 + 1 + 2
    assert products(0, 1) == 4 + 1 + 2 + 2


def test_stock_operations_replace_a_cached_trace_and_lower_everywhere():
    step = jax.jit(network)
    assert "convolution" not in step.lower(X, KERNEL).as_text()
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 9, 9, 16"), jnp.float32)
    with ops.stock():
        assert "convolution" in step.lower(X, KERNEL).as_text()
        exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(any_batch, KERNEL)
    np.testing.assert_allclose(exported.call(X, KERNEL), step(X, KERNEL), atol=1e-3)


def test_an_exported_depthwise_convolution_has_a_form_for_each_platform():
    kernel = normal(3, 3, 1, 16)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 9, 9, 16"), jnp.float32)
    with ops.portable():
        exported = jax.export.export(jax.jit(network), platforms=("cpu", "cuda"))(any_batch, kernel)
    compiled = jax.jit(exported.call).lower(X, kernel).compile()
    assert "convolution" in exported.mlir_module() and " convolution(" not in compiled.as_text()
    np.testing.assert_allclose(compiled(X, kernel), jax.jit(network)(X, kernel), atol=1e-5)


def test_half_precision_and_several_devices_get_stock_operations(monkeypatch):
    assert "convolution" in jax.jit(network).lower(X.astype(jnp.bfloat16), KERNEL).as_text()
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert "convolution" in jax.jit(lambda *args: network(*args)).lower(X, KERNEL).as_text()


@full
def test_a_network_that_takes_a_few_images_at_a_time_gives_each_its_own_output(monkeypatch):
    monkeypatch.setattr(ops, "CACHED_PIXELS", 2 * 32**2)
    monkeypatch.setattr(ops, "_on_one_cpu", lambda: not ops._stock.value)
    net, x = _backbone(Design(ResNet((1, 1, 1))), None), normal(6, 32, 32, 3)
    weights = jax.jit(net.init, static_argnums=1)(jax.random.key(0), 32)
    parted = jax.jit(lambda x: net.infer(*weights, x))
    with ops.stock():
        whole = jax.jit(lambda x: net.apply(*weights, x)[0])(x)
    assert "while" in parted.lower(x).as_text()
    np.testing.assert_allclose(parted(x), whole, atol=2e-5 * abs(whole).max(), strict=True)
