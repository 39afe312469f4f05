import dataclasses
import json
import pathlib
import re

import jax
import numpy as np
import PIL
import pytest
from PIL import Image
from scipy.special import softmax

import dgjax
from dgjax.algorithms import DSAM, DSON, ERM, GlobalMask
from dgjax.algorithms.eoa import ensemble
from dgjax.algorithms.recipe.finalists import averaged
from dgjax.data.pixels import decode
from dgjax.errors import ConfigError
from dgjax.inference import passes
from dgjax.main import main
from dgjax.model import Mask, first_reference
from dgjax.model.linear import Examples
from dgjax.model.reference import Reference, Thresholds
from dgjax.nets.unet import UNet
from dgjax.runtime import resizing
from dgjax.scoring import metrics
from tests.inference.classifiers import write
from tests.inference.test_exporting import branching_model, random_model, some_by_default
from tests.support import QUICK, ROOT

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")


def imported(name, folder):
    write(name, folder)
    return dgjax.import_model(folder)


def at_size(model, size):
    return dataclasses.replace(model, spec=dataclasses.replace(model.spec, image_size=size))


MODELS = {
    "resnet": lambda folder: imported("resnet", folder),
    "dinov2": lambda folder: imported("dinov2", folder),
    "masked": lambda _: random_model(masks=(Mask("tiny", "sampled", samples=2), Mask())),
    "mapped": lambda _: random_model(mapper=UNet(2, 1)),
    "averaged": lambda _: averaged(
        at_size(random_model(grey=True, cosine=True), 20), ensemble([random_model(0), random_model(1)])
    ),
    "context": lambda _: random_model(context="tiny"),
    "norms": lambda _: branching_model(DSON),
    "chains": lambda _: branching_model(DSAM),
}


@pytest.mark.parametrize("kind", some_by_default(MODELS, "dinov2"))
def test_onnxruntime_agrees_with_predict_on_any_batch(kind, folder, tmp_path):
    model = MODELS[kind](tmp_path)
    files = dgjax.export(model, tmp_path / "model.onnx")
    images = np.stack([Image.open(path).resize((45, 29)) for path in sorted(folder.glob("*/*/0.png"))[:5]])
    session = onnxruntime.InferenceSession(files["function"])
    extra = {}
    if kind == "context":
        (extra["context"],) = onnxruntime.InferenceSession(files["context"]).run(None, {"images": images})
    context = images if extra else None
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    expected = softmax(dgjax.embed(model, images, context=context)["logits"], -1)
    assert np.ptp(expected, axis=0).max() > 1e-4, "the images must matter"
    for count in (1, 5):
        (found,) = session.run(["probabilities"], {"images": images[:count], **extra})
        np.testing.assert_allclose(found, expected[:count], atol=1e-5)
    rows = dgjax.predict(model, images, context=context)
    assert [row["label"] for row in rows] == [classes[i] for i in found.argmax(-1)]


def test_a_fixed_size_export_has_only_the_types_that_tensorrt_takes(doubting, folder, tmp_path):
    """NVIDIA's manual: a uint8 input must be cast to float at once, and there is no float64."""
    import onnx

    files = dgjax.export(doubting, tmp_path / "model.onnx", doubt=True, fixed_size=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(files["function"]), strict_mode=True).graph
    inner = {each.type.tensor_type.elem_type for each in graph.value_info if each.name != "images"}
    assert inner <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
    assert {node.op_type for node in graph.node if "images" in node.input} == {"Cast"}
    session = onnxruntime.InferenceSession(files["function"])
    assert session.get_inputs()[0].shape == ["batch", 12, 12, 3]
    spec = json.loads(session.get_modelmeta().custom_metadata_map["spec"])
    assert spec["pixel_range"] is None
    images = enlarged(folder)[::10]
    prepared = np.stack([decode.resize(Image.fromarray(image), 12, spec["resize"]) for image in images])
    found = session.run(["probabilities"], {"images": prepared})[0].max(1)
    np.testing.assert_allclose(
        found, [row["probability"] for row in dgjax.predict(doubting, images)], atol=1e-5
    )


@pytest.mark.parametrize("resize", some_by_default(["squash", "pad"], "pad"))
def test_a_new_model_agrees_with_its_export_on_plainly_decoded_large_jpegs(resize, folder, tmp_path):
    """So does its validation, and a method on a stored model that still decodes at reduced scale."""
    for file in folder.rglob("*.png"):
        large = (tmp_path / "large" / file.relative_to(folder)).with_suffix(".jpg")
        large.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tile(np.asarray(Image.open(file)), (10, 16, 1))).save(large)
    data = dgjax.load_data(tmp_path / "large", target="d", image_size=12, resize=resize)
    erm = dgjax.fit(ERM(**QUICK | dict(steps=2, augmentation="crop")), data, tmp_path)
    scores = metrics.scores(passes.predict(erm, data.sources.validation[0]))
    assert scores["loss"] == pytest.approx(erm.card["validation"]["a"]["loss"], abs=1e-6)

    stored = dataclasses.replace(erm, spec=dataclasses.replace(erm.spec, resize=resize))
    model = dgjax.fit(GlobalMask(base=stored, steps=1, shares=(0.0,)), data, tmp_path)
    files = sorted(tmp_path.glob("large/d/*/0.jpg"))
    session = onnxruntime.InferenceSession(dgjax.export(model, tmp_path / "model.onnx")["function"])
    (found,) = session.run(None, {"images": np.stack([Image.open(file) for file in files])})
    np.testing.assert_allclose(found, softmax(dgjax.embed(model, files)["logits"], -1), atol=1e-6)
    assert abs(dgjax.embed(stored, files)["logits"] - dgjax.embed(erm, files)["logits"]).max() > 1e-4


def resizer(size, mode):
    from onnx import inliner

    from dgjax.inference.onnx import convert, resize

    session = convert.session(inliner.inline_local_functions(resize.graph(size, mode)))
    return lambda image: session.run(None, {"images": image[None]})[0][0]


@pytest.mark.skipif(int(PIL.__version__.split(".")[0]) < 13, reason="it rounds tall images another way")
@pytest.mark.parametrize("method", some_by_default(resizing.FILTERS, "bicubic"))
def test_the_graph_resizes_to_pillows_very_pixels(method):
    random = np.random.default_rng(0)
    shapes = [(1, 1), (14, 15), (28, 28), (21, 42), (3, 200), (333, 500), *random.integers(2, 90, (25, 2))]
    images = [random.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    fitting = random.integers(0, 256, (14, 14, 3), np.uint8)
    forms = (
        "squash:%",
        "squash:0.8:%",
        "crop:%",
        "crop:0.875:%:floor",
        "crop:0.7:%:whole",
        "pad:%",
        "pad:%:floor",
    )
    for mode in (form.replace("%", method) for form in forms):
        resize = resizer(14, mode)
        for image in images:
            expected = decode.resize(Image.fromarray(image), 14, mode)
            np.testing.assert_array_equal(resize(image), expected, f"{mode} {image.shape}")
        np.testing.assert_array_equal(resize(fitting), fitting)


def enlarged(folder):
    return np.stack([Image.open(path).resize((24, 30)) for path in sorted(folder.rglob("*.png"))])


@pytest.fixture(scope="module")
def doubting(folder):
    """A model that knows two domains, and abstains on half of all images."""
    model = random_model(backbone="small", resize="crop:0.875:bicubic")
    features = [dgjax.embed(model, enlarged(folder / name))["features"] for name in "ab"]
    middle = np.median([row["probability"] for row in dgjax.predict(model, enlarged(folder))])
    thresholds = Thresholds.of(np.full(99, middle), np.ones(99, bool))
    reference = Reference.of([Examples(each, np.arange(30) // 10) for each in features], features, thresholds)
    card = {"command": "python train.py", "settings": {"weights": "/home/secret/start.pth"}}
    return dataclasses.replace(model, reference=reference, card=card)


def test_the_manuals_example_gives_predicts_labels_and_marks(doubting, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dgjax.save(doubting, "model")
    assert main(["export", "--model=model", "--out=model.onnx", "--doubt"]) == 0
    assert "probabilities, unfamiliar, abstain =" in capsys.readouterr().out
    for file in tmp_path.glob("model.onnx*"):
        assert not re.search(rb"\w\.py\b|secret|site-packages", file.read_bytes()), file

    page = (ROOT / "docs" / "shipping.md").read_text("utf-8")
    Image.open(folder / "d" / "bars" / "0.png").resize((31, 23)).save("dog.jpg")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    (row,) = dgjax.predict(doubting, "dog.jpg")
    assert capsys.readouterr().out.split() == [row["label"], str(row["unfamiliar"]), str(row["abstain"])]

    images = enlarged(folder)
    rows = dgjax.predict(doubting, images)
    probabilities, *marks = names["session"].run(None, {"images": images})
    np.testing.assert_allclose(probabilities.max(1), [row["probability"] for row in rows], atol=1e-5)
    for mark, found in zip(("unfamiliar", "abstain"), marks, strict=True):
        assert found.tolist() == [row[mark] for row in rows] and 0 < found.mean() < 1


def test_a_smaller_file_is_checked_against_the_full_one(doubting, folder, tmp_path):
    full = sum(leaf.nbytes for leaf in jax.tree.leaves(doubting))
    images = np.stack([Image.open(path) for path in folder.glob("*/*/0.png")])
    doubting = dataclasses.replace(doubting, spec=dataclasses.replace(doubting.spec, resize="squash"))
    expected = softmax(dgjax.embed(doubting, images)["logits"], -1)
    for bits, share in ((16, 0.6), (8, 0.4)):
        files = dgjax.export(doubting, tmp_path / f"{bits}.onnx", bits=bits, check_on=images, fixed_size=True)
        assert pathlib.Path(files["function"]).stat().st_size < share * full + 30_000 < 0.9 * full
        (found,) = onnxruntime.InferenceSession(files["function"]).run(None, {"images": images})
        check = json.loads(pathlib.Path(files["description"]).read_text())["check"]
        assert check["largest_change"] == pytest.approx(abs(found - expected).max(), abs=1e-6)
        assert check["images"] == 12 and check["largest_change"] < 0.01

    # A head so steep that rounding decides every answer.
    kernel = 1e6 * doubting.params["head"]["kernel"]
    head = {"kernel": kernel, "bias": -dgjax.embed(doubting, images)["features"][0] @ kernel}
    steep = dataclasses.replace(doubting, params=doubting.params | {"head": head})
    with pytest.raises(ConfigError, match="more bits"):
        dgjax.export(steep, tmp_path / "steep.onnx", bits=8, check_on=images[:1])
    assert not list(tmp_path.glob("steep*"))


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("model.tflite", {}, r"\.tflite.*\.onnx or \.jax"),
        ("model.jax", {"bits": 16}, "for ONNX"),
        ("model.onnx", {"bits": 8}, "--check-on"),
        ("model.onnx", {"max_error": 0.1}, "Add --doubt"),
        ("model.onnx", {"doubt": True}, "no statistics"),
    ],
)
def test_what_cannot_be_exported_is_refused(name, settings, reason, tmp_path):
    with pytest.raises(ConfigError, match=reason):
        dgjax.export(random_model(), tmp_path / name, **settings)
    assert not list(tmp_path.iterdir())


def test_single_images_features_are_never_exported(doubting, tmp_path):
    rows = np.random.default_rng(0).random((20, doubting.spec.width))
    arrays = {"features": rows, "labels": np.zeros(20, int), "radii": np.ones(20), "shifted": np.ones(1)}
    stored = dataclasses.replace(doubting, reference=first_reference.migrate(arrays))
    with pytest.raises(ConfigError, match="single images"):
        dgjax.export(stored, tmp_path / "model.onnx", doubt=True)
