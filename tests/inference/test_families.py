"""DenseNet, EfficientNet, ConvNeXt and MobileNetV3, from timm's and torchvision's checkpoints."""

import json
from dataclasses import replace

import jax
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

import dgjax
from dgjax.algorithms import DISPEL, MIRO
from dgjax.errors import DgjaxError
from dgjax.nets import backbones
from dgjax.runtime import hub
from dgjax.weights import load_weights
from tests.inference.classifiers import LABELS, pictures, write
from tests.nets.references import FOLDER

full = pytest.mark.full


def imported(case, folder, **given):
    """The case's first word is its architecture."""
    usual = dict(backbone=case.split()[0], classes=LABELS, image_size=32)
    usual |= dict(mean=0.5, std=0.25) if "grey" in case else {}
    return dgjax.import_model(folder / "model.safetensors", **usual | given)


def probabilities(model, images):
    return softmax(dgjax.embed(model, images)["logits"], -1)


@pytest.mark.parametrize(
    "case",
    [
        "densenet121 fastai",
        "tf_efficientnetv2_b0",
        pytest.param("convnextv2_atto grey", marks=full),
        pytest.param("densenet121", marks=full),
        pytest.param("efficientnet_b0", marks=full),
        pytest.param("mobilenetv3_small_050", marks=full),
        pytest.param("mobilenet_v3_small", marks=full),
        "convnext_tiny tutorial",
    ],
)
def test_a_saved_model_gives_pytorchs_probabilities(case, tmp_path, monkeypatch):
    expected = write(case, tmp_path)
    assert abs(expected[0] - expected[1]).max() > 1e-4, "the images must matter"
    dgjax.save(imported(case, tmp_path), tmp_path / "model")
    monkeypatch.setattr(backbones, "_defined", {})
    model = dgjax.load(tmp_path / "model")
    assert not model.card["left_out"]
    images = [picture.convert("L") for picture in pictures()] if "grey" in case else pictures()
    np.testing.assert_allclose(probabilities(model, images), expected, atol=1e-5)


@pytest.mark.parametrize(
    "case, backbone, message",
    [
        ("efficientnet_b0", "efficientnet_b0_gn", "efficientnet_b0_gn, which dgjax does not implement"),
        ("efficientnet_b0", "efficientnet_lite0", "another variant of EfficientNet"),
        ("mobilenetv3_small_050", "tf_mobilenetv3_small_minimal_100", "another variant of MobileNetV3"),
        ("mobilenetv3_small_050", "densenet121", "another kind of network"),
    ],
)
def test_another_variant_is_refused(case, backbone, message, tmp_path):
    write(case, tmp_path)
    with pytest.raises(DgjaxError, match=message):
        imported(case, tmp_path, backbone=backbone)


def test_two_members_in_one_file_are_told_apart(tmp_path):
    write("densenet121", tmp_path)
    student = load_file(tmp_path / "model.safetensors")
    teacher = {f"teacher.{name}": each for name, each in student.items() if "denseblock4" not in name}
    save_file(
        {f"student.{name}": each for name, each in student.items()} | teacher, tmp_path / "model.safetensors"
    )
    with pytest.raises(DgjaxError, match="several networks: student, teacher"):
        imported("densenet121", tmp_path)
    assert imported("densenet121", tmp_path, network="student").spec.width == 9


def test_a_lightning_checkpoint_brings_its_classes_and_size_and_none_of_its_paths(tmp_path):
    assert b"/private-" in (FOLDER / "lightning.ckpt").read_bytes()
    model = dgjax.import_model(FOLDER / "lightning.ckpt", backbone="densenet121")
    assert (model.spec.classes, model.spec.image_size) == (("cat", "dog"), 40)
    dgjax.save(model, tmp_path)
    assert not any(b"private" in file.read_bytes() for file in tmp_path.iterdir())


def on_the_hub(case, folder, monkeypatch):
    write(case, folder)
    usual = dict(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], input_size=[3, 32, 32])
    (folder / "config.json").write_text(
        json.dumps({"architecture": case.split()[0], "pretrained_cfg": usual})
    )
    monkeypatch.setattr(hub, "cached", lambda name, file: folder / file)
    monkeypatch.setattr(hub, "refresh_once", lambda name: None)
    return f"some/{case.split()[0]}"


@full
def test_a_hub_id_trains_with_its_maps_generates_masks_and_exports(folder, tmp_path, monkeypatch):
    name = on_the_hub("convnext_tiny tutorial", tmp_path, monkeypatch)
    quick = dict(steps=1, batch_size=4, augmentation="none", lr=1e-3)
    dispel = DISPEL(base=MIRO(backbone=name, **quick), generator=name, freeze_generator=True, **quick)
    model = dgjax.fit(dispel, dgjax.load_data(folder, image_size=32), tmp_path)
    start, _ = load_weights(name, name)
    assert not jax.tree.all(jax.tree.map(np.array_equal, start["stem"], model.params["encoder"]["stem"]))
    dgjax.export(model, tmp_path / "model.onnx")
    images = np.stack([picture.resize((32, 32)) for picture in pictures()])
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(found, probabilities(model, images), atol=1e-5)


@full
def test_torchvisions_epsilon_is_made_up_for_in_timms_network(tmp_path):
    write("mobilenet_v3_small", tmp_path)
    design = backbones.get_backbone(imported("mobilenet_v3_small", tmp_path).spec.backbone).design
    backbones.define("timms", replace(design, network=replace(design.network, epsilon=1e-5)))
    _, stats = load_weights("timms", str(tmp_path / "model.safetensors"))
    stored = load_file(tmp_path / "model.safetensors")["features.0.1.running_var"]
    np.testing.assert_allclose(stats["stem"]["first"]["bn"]["var"] + 1e-5, stored + 1e-3, rtol=1e-6)
