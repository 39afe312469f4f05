import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

import dgjax
from dgjax.algorithms import DISPEL, ERM, GlobalMask, Refit
from dgjax.errors import ConfigError, DgjaxError, WeightsError
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import hub
from dgjax.weights import load_weights
from tests.experiments.records import command
from tests.inference.classifiers import LABELS, pictures, write
from tests.support import CLASSES, ROOT, python

BARE = dict(backbone="resnet18", classes=LABELS, image_size=32)


def probabilities(model, images):
    return softmax(dgjax.embed(model, images)["logits"], -1)


@pytest.mark.parametrize("name", ["torchvision", "timm", "resnet", "vit", "dinov2", "siglip"])
def test_probabilities_are_pytorchs_with_its_own_preprocessing(name, tmp_path):
    expected = write(name, tmp_path)
    assert abs(expected[0] - expected[1]).max() > 1e-3, "the images must matter"
    bare = name == "torchvision"
    model = (
        dgjax.import_model(tmp_path / "model.safetensors", **BARE) if bare else dgjax.import_model(tmp_path)
    )
    assert model.spec.classes == tuple(LABELS)
    np.testing.assert_allclose(probabilities(model, pictures()), expected, atol=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A transformers folder, and the model that was imported from it."""
    folder = tmp_path_factory.mktemp("imported")
    write("vit", folder)
    dgjax.save(dgjax.import_model(folder), folder / "model")
    return folder


def test_a_new_process_opens_it_without_its_config(saved, folder):
    file = folder / "a" / "bars" / "0.png"
    done = python("-m", "dgjax.main", "predict", f"--model={saved / 'model'}", file, "--json")
    (expected,) = dgjax.predict(dgjax.import_model(saved), file)
    assert json.loads(done.stdout) == [expected | {"probability": pytest.approx(expected["probability"])}]


def test_a_large_jpeg_is_decoded_at_full_scale(saved, tmp_path):
    pictures()[0].resize((600, 400), Image.Resampling.NEAREST).save(path := tmp_path / "large.jpg")
    from_file, from_pixels = probabilities(dgjax.load(saved / "model"), [path, Image.open(path)])
    np.testing.assert_allclose(from_file, from_pixels, atol=1e-7)


@pytest.mark.parametrize("method", [DISPEL, GlobalMask, Refit])
def test_it_is_a_base_whatever_its_order_of_classes(method, saved, folder, tmp_path, caplog):
    base, data = dgjax.load(saved / "model"), dgjax.load_data(folder, target="d", image_size=32)
    own = {"generator": "tiny"} if method is DISPEL else {}
    model = dgjax.fit(method(base=base, steps=2, batch_size=8, **own), data, tmp_path)
    assert "unknown sources" in caplog.text and model.card["unknown_sources"]
    assert model.spec.classes == CLASSES != base.spec.classes
    if method is not Refit:
        inside, alone = dgjax.embed(model, pictures()), dgjax.embed(base, pictures())
        order = [LABELS.index(name) for name in CLASSES]
        np.testing.assert_allclose(model.classify(inside["features"]), alone["logits"][:, order], atol=1e-5)


def test_the_verbs_take_it_and_say_that_its_sources_are_unknown(saved, folder, tmp_path, capsys):
    model = tmp_path / "model"
    assert "sources are unknown" in command(capsys, "import", saved, f"--out={model}")
    assert "sources are unknown" in command(capsys, "evaluate", f"--model={model}", folder / "d")
    assert "sources are unknown" in (model / "card.md").read_text()
    assert "confusion" in command(capsys, "analyze", f"--model={model}", folder / "d", "--only=confusion")
    config = ROOT / "tests" / "experiments" / "tiny_config.py"
    flags = [f"--config.algorithm.base={model}", f"--config.data.root={folder}", "--config.data.target=d"]
    printed = command(capsys, f"--config={config}:algorithm=global_mask", *flags, f"--workdir={tmp_path}")
    assert "sources are unknown" in printed
    assert "sources are unknown" in command(capsys, "report", tmp_path)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    write("torchvision", folder := tmp_path_factory.mktemp("bare"))
    return folder / "model.safetensors"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(backbone=None), "Name it"),
        (dict(backbone="convnext_tiny"), "convnext_tiny.*does not implement.*resnet34"),
        (dict(backbone="resnet34"), "do not fit"),
        (dict(classes=["a", "b"]), "3 outputs, and 2 classes"),
        (dict(classes=["a", "b", "a"]), "names two classes"),
        (dict(image_size=None), "--image-size"),
        (dict(std=[1, 0, 1]), "No std is 0"),
    ],
)
def test_what_does_not_fit_is_named(bare, change, message):
    with pytest.raises(DgjaxError, match=message):
        dgjax.import_model(bare, **BARE | change)


def test_a_config_is_not_contradicted(saved):
    with pytest.raises(ConfigError, match="another order"):
        dgjax.import_model(saved, classes=sorted(LABELS))
    with pytest.raises(ConfigError, match="not resnet18"):
        dgjax.import_model(saved, backbone="resnet18")


def test_a_head_is_needed_to_import_and_is_not_dropped_in_silence(bare, tmp_path, caplog):
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        load_weights("resnet18", str(bare))
        assert "classifier of 3 classes" in caplog.text and "dgjax import" in caplog.text
    save_file({k: v for k, v in load_file(bare).items() if "fc" not in k}, tmp_path / "body.safetensors")
    with pytest.raises(WeightsError, match="has no classifier"):
        dgjax.import_model(tmp_path / "body.safetensors", **BARE)


def test_a_hub_id_brings_its_architecture_weights_and_input(saved, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hub, "cached", lambda name, file: saved / file)
    config = ROOT / "configs" / "folder.py"
    flags = [f"--config.data.root={folder}", "--print-config"]
    printed = json.loads(command(capsys, f"--config={config}:algorithm=probe,backbone=some/vit", *flags))
    assert (printed["data"]["image_size"], printed["data"]["resize"]) == (32, "squash")
    assert get_backbone("some/vit").mean == (0.5, 0.5, 0.5)
    erm = ERM(backbone="some/vit", steps=1, lr=1e-9, batch_size=8, augmentation="none")
    model = dgjax.fit(erm, dgjax.load_data(folder, image_size=32), tmp_path)
    ours, theirs = (dgjax.embed(each, pictures())["features"] for each in (model, dgjax.import_model(saved)))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "swin"}, "swin"),
        ({"model_type": "vit", "hidden_act": "relu"}, "hidden_act='relu'"),
        ({"architecture": "resnet50d", "pretrained_cfg": {}}, "resnet50d"),
        ({"architecture": "resnet50", "pretrained_cfg": {}, "global_pool": "max"}, "global_pool"),
        ({"architecture": "resnet50", "pretrained_cfg": {}, "model_args": {"act_layer": "silu"}}, "silu"),
    ],
)
def test_another_family_is_refused_by_name(config, named, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(hub, "cached", lambda name, file: tmp_path / file)
    with pytest.raises(ConfigError, match=f"{named}.*resnet, vit, dinov2, siglip and clip"):
        get_backbone("some/other")
