"""What matters only on a GPU or a TPU, checked on lowered code and with stand-ins for the device."""

import dataclasses
import threading
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import CORAL, ERM, Batch, Network
from dgjax.algorithms.core.gradient import Weights
from dgjax.errors import StorageError, TrainingError
from dgjax.inference import exporting, features, passes
from dgjax.model import Model, Spec
from dgjax.nets import ops
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet
from dgjax.runtime import devices
from dgjax.training.feeding import dense
from dgjax.training.feeding.feed import Feed
from dgjax.training.folder import curves
from dgjax.training.keys.graph import task_of
from dgjax.training.loop import Loop
from dgjax.training.step import memory, steps
from dgjax.training.step.programs import Program
from tests.support import QUICK, assert_identical, rounded_products

KEY = jax.random.key(0)


def lowered(function, *arguments):
    with ops.stock():
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    return dgjax.fit(ERM(**QUICK), data, tmp_path_factory.mktemp("runs"))


def test_a_plain_product_counts_as_rounded():
    x = np.ones((2, 2), np.float32)
    assert len(rounded_products(lowered(jnp.matmul, x, x))) == 1
    assert len(rounded_products(lowered(lambda x: ops.conv(x, x, 1, 0), x[None, None]))) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("backbone", "size", "mapper"),
    [("resnet18", 32, UNet(2, 1)), ("alexnet", 63, None), ("dinov2_small", 14, None), ("tiny", 12, None)],
)
def test_predictions_are_float32_throughout(backbone, size, mapper):
    def predict(key, image):
        towers = {"encoder": Weights(*get_backbone(backbone).init(key, size))}
        towers |= {"mapper": Weights(*mapper.init(key))} if mapper else {}
        spec = Spec(("a", "b"), ("c",), backbone, size, mapper=mapper)
        params = {part: tower.params for part, tower in towers.items()}
        params["head"] = {"kernel": jnp.ones((spec.width, 2))}
        return Model(spec, params, {part: tower.stats for part, tower in towers.items()})({"image": image})

    text = lowered(predict, KEY, np.ones((2, size, size, 3), np.float32))
    assert "stablehlo.convolution" in text and rounded_products(text) == []


def test_an_export_is_float32_throughout(model, tmp_path):
    file = exporting.export(model, tmp_path / "model.jax")["function"]
    with open(file, "rb") as opened:
        text = jax.export.deserialize(bytearray(opened.read())).mlir_module()
    assert "stablehlo.convolution" in text and rounded_products(text) == []


@pytest.mark.parametrize(
    ("backend", "device", "dtype"),
    [
        ("cpu", {}, "float32"),
        ("tpu", {}, "bfloat16"),
        ("gpu", {"compute_capability": "7.0"}, "float32"),  # V100
        ("gpu", {"compute_capability": "7.5"}, "float32"),  # T4
        ("gpu", {"compute_capability": "8.0"}, "bfloat16"),
        ("gpu", {"compute_capability": "10.0"}, "bfloat16"),
        ("gpu", {"compute_capability": "gfx90a"}, "bfloat16"),
    ],
)
def test_automatic_precision_follows_the_device(backend, device, dtype, data, monkeypatch):
    plan = ERM(**QUICK).plan(task_of(data.sources))
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(**device)])
    assert steps.compute_dtype(plan) == dtype


def test_cached_maps_take_the_precision_and_finished_features_do_not(data):
    plan = ERM(**QUICK, precision="bfloat16").plan(task_of(data.sources))
    rows = {"encoder@2": np.ones((4, 3, 6, 6, 8), "f"), "generator0@5": np.ones((4, 3, 8), "f")}
    inputs = steps.to_batch(KEY, rows | {"label": np.zeros((4, 3), int)}, plan, 12).inputs
    assert [inputs[name].dtype for name in rows] == [jnp.bfloat16, jnp.float32]


@pytest.mark.full
def test_statistics_by_domain_need_no_loop_and_no_more_convolutions(data):
    task = task_of(data.sources)
    batch = Batch({"image": np.ones((4, 3, 12, 12, 3), "f")}, np.zeros((4, 3), int))

    def step(method):
        learner = method(backbone="small", batch_norm="train").learner(task)
        return lowered(learner.step, KEY, jax.eval_shape(learner.init, KEY, {}), {}, batch)

    assert step(CORAL).count("stablehlo.convolution") == step(ERM).count("stablehlo.convolution")
    assert step(CORAL).count("stablehlo.while") == step(ERM).count("stablehlo.while")


def test_a_pass_for_each_domain_gives_the_same_features_and_statistics(model):
    images = np.random.default_rng(0).random((4, 3, 12, 12, 3), "f")
    net, batch = Network(model, KEY, train_bn=True), Batch({"image": images}, np.zeros((4, 3), int))
    z, once = net.embed_each(batch)
    in_turn, columns = net, []
    for domain in range(3):
        column, in_turn = in_turn.embed(batch.domains(np.array([domain])))
        columns.append(column)
    expected = np.concatenate(columns, 1)
    assert once.train_bn is True
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), (z, once.model), (expected, in_turn.model)
    )


def test_the_estimate_counts_a_donated_array_once():
    x = jax.ShapeDtypeStruct((1000,), jnp.float32)
    sizes = [memory.needed(jax.jit(jnp.sin, donate_argnums=given).lower(x).compile()) for given in ((), 0)]
    assert sizes == [8000, 4000]


def test_a_step_that_cannot_fit_is_refused_before_it_runs(data, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1000)
    monkeypatch.setattr(Loop, "advance", lambda *_: pytest.fail("it trained"))
    with pytest.raises(TrainingError, match=r"A step of erm needs .* GB .*remat is not enough.*batch_size"):
        dgjax.fit(ERM(**QUICK), data, tmp_path)


def test_a_step_that_fits_only_with_remat_trains_with_it(model, data, tmp_path, monkeypatch, caplog):
    limits = iter([1000, None])
    monkeypatch.setattr(memory, "available", lambda: next(limits))
    lean = dgjax.fit(ERM(**QUICK), data, tmp_path)
    assert "trains with remat" in caplog.text
    assert lean.card["stage"] == model.card["stage"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), lean.params, model.params)


def test_a_step_that_the_compiler_refuses_trains_with_remat(data, tmp_path, monkeypatch, caplog):
    def step(program, *arguments, real=Program.step):
        if not program.algorithm.remat:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.")
        return real(program, *arguments)

    monkeypatch.setattr(Program, "step", step)
    assert dgjax.fit(ERM(**QUICK), data, tmp_path).card["steps"] == QUICK["steps"]
    assert "too large to compile" in caplog.text and "trains with remat" in caplog.text


@pytest.mark.full
def test_remat_saves_memory_on_a_cpu_too():
    unet, x = UNet(8, 2), jax.ShapeDtypeStruct((16, 32, 32, 3), jnp.float32)
    params, stats = jax.eval_shape(unet.init, KEY)

    def size(remat):
        def loss(params, stats, x):
            return (unet.apply(params, stats, x, train_bn=True, remat=remat)[0] ** 2).mean()

        with ops.stock():
            return memory.needed(jax.jit(jax.grad(loss)).lower(params, stats, x).compile())

    assert size(True) < 0.9 * size(False)


@pytest.mark.parametrize(
    ("message", "raised"), [("RESOURCE_EXHAUSTED: Out of memory", TrainingError), ("other", RuntimeError)]
)
def test_running_out_of_memory_is_explained(message, raised, data, tmp_path, monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(Loop, "advance", fail)
    with pytest.raises(raised, match=r"erm ran out of memory.*remat|other"):
        dgjax.fit(ERM(**QUICK), data, tmp_path)


@pytest.mark.parametrize(("batch", "files"), [(64, [26, 64]), (8, [18, 24, 24, 24])])
def test_features_are_padded_once_however_large_a_batch_is(batch, files, model, data, tmp_path, monkeypatch):
    sets, sent, assemble = [*data.sources.train, *data.sources.validation], [], devices.assemble
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(features, "IMAGES_PER_FILE", 20)
    monkeypatch.setattr(passes, "batch_size", lambda _: batch)
    monkeypatch.setattr(devices, "assemble", lambda rows: sent.append(1) or assemble(rows))
    rows = features.features(model, "encoder", 1, sets)
    assert len(sent) == -(-90 // batch)
    assert sorted(len(np.load(file)) for file in tmp_path.glob("features/*/*.npy")) == files
    for images in sets:
        found = [rows[digest] for digest in images.digests.tolist()]
        np.testing.assert_allclose(found, passes.embed(model, images).features, atol=1e-6)


def test_no_step_waits_for_the_curves_and_a_failed_write_is_reported(tmp_path, monkeypatch):
    written, may_end = [], threading.Event()

    def slow(folder, history):
        assert may_end.wait(60)
        written.append(history)
        raise StorageError("the bucket refused")

    monkeypatch.setattr(curves, "write_curves", slow)
    monkeypatch.setattr(curves, "EVERY", 0)
    history = []
    with curves.Curves(tmp_path) as writer:
        for step in range(3):
            history.append({"step": step})
            writer.offer(history)
        may_end.set()
    assert written == [[{"step": 0}]]
    with pytest.raises(StorageError, match="refused"):
        writer.offer(history)


@pytest.mark.full
@pytest.mark.parametrize(
    "changes",
    [{}, dict(augmentation="domainbed", replacement=False), dict(groups=((0, 1, 2),)), dict(matched=True)],
)
def test_a_dense_copy_gives_the_same_batches(data, changes, monkeypatch):
    plan = dataclasses.replace(ERM(**QUICK).plan(task_of(data.sources)), **changes)
    feed = Feed(data.sources, plan, 0, None)
    assert_identical(list(feed.dense_batches(3, 2**20)), list(feed.batches(3)))
    monkeypatch.setattr(dense, "disk_room", lambda: 2**20)
    assert_identical(list(feed.dense_batches(3, 1000)), list(feed.batches(3)))  # from a file
    monkeypatch.setattr(dense, "disk_room", lambda: 1000)
    assert feed.dense_batches(3, 1000) is None
    assert feed.dense_batches(plan.steps - 1, 2**20) is None  # one step would not repay the copy


@pytest.mark.full
def test_a_device_with_room_keeps_the_images_and_trains_the_same_model(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 2**30)
    with mock.patch.object(dense.Resident, "fill", autospec=True, side_effect=dense.Resident.fill) as fill:
        assert_identical(dgjax.fit(ERM(**QUICK), data, tmp_path), model)
    assert fill.call_count == QUICK["steps"]
