import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

import dgjax
from dgjax.algorithms import DISPEL, Refit
from dgjax.errors import ConfigError, DgjaxError, WeightsError
from dgjax.main import main
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import hub
from dgjax.weights import load_weights
from tests.experiments.records import command
from tests.inference.classifiers import LABELS, pictures, shard, write
from tests.support import CLASSES, ROOT, assert_identical

BARE = dict(backbone="resnet18", classes=LABELS, image_size=32)


def probabilities(model, images):
    return softmax(dgjax.embed(model, images)["logits"], -1)


@pytest.mark.parametrize(
    "name",
    ["torchvision", "vit", "dinov2", "siglip", "square_then_crop"]
    + [pytest.param(name, marks=pytest.mark.full) for name in ("timm", "resnet", "part_of_a_patch")],
)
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


def test_a_large_jpeg_is_decoded_at_full_scale(saved, tmp_path):
    pictures()[0].resize((600, 400), Image.Resampling.NEAREST).save(path := tmp_path / "large.jpg")
    from_file, from_pixels = probabilities(dgjax.load(saved / "model"), [path, Image.open(path)])
    np.testing.assert_allclose(from_file, from_pixels, atol=1e-7)


@pytest.mark.parametrize("method", [pytest.param(DISPEL, marks=pytest.mark.full), Refit])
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


@pytest.mark.full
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
        (dict(backbone="convnext_tiny_hnf"), "convnext_tiny_hnf.*does not implement.*resnet34"),
        (dict(backbone="convnext_tiny"), "do not fit a ConvNeXt.*resnet18"),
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


def test_a_hub_id_brings_its_architecture_weights_and_input(saved, folder, monkeypatch, capsys):
    monkeypatch.setattr(hub, "cached", lambda name, file: saved / file)
    monkeypatch.setattr(hub, "refresh_once", lambda name: None)
    config = ROOT / "configs" / "folder.py"
    flags = [f"--config.data.root={folder}", "--print-config"]
    printed = json.loads(command(capsys, f"--config={config}:algorithm=probe,backbone=some/vit", *flags))
    assert (printed["data"]["image_size"], printed["data"]["resize"]) == (32, "squash")
    assert get_backbone("some/vit").mean == (0.5, 0.5, 0.5)
    assert_identical(load_weights("some/vit", "some/vit")[0], dgjax.load(saved / "model").params["encoder"])


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "swin"}, "swin"),
        ({"model_type": "vit", "hidden_act": "relu"}, "hidden_act='relu'"),
        ({"architecture": "resnet50d", "pretrained_cfg": {}}, "resnet50d"),
        ({"architecture": "resnet50", "pretrained_cfg": {}, "global_pool": "max"}, "global_pool"),
    ],
)
def test_another_family_is_refused_by_name(config, named, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(hub, "cached", lambda name, file: tmp_path / file)
    monkeypatch.setattr(hub, "refresh_once", lambda name: None)
    with pytest.raises(ConfigError, match=f"{named}.*resnet, vit, dinov2, siglip and clip"):
        get_backbone("some/other")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("resnet", "config", dict(downsample_in_first_stage=True), "downsample_in_first_stage=True"),
        ("vit", "config", dict(rope_theta=100), "rope_theta=100, which dgjax does not know"),
        ("vit", "config", dict(problem_type="regression"), "does regression"),
        ("siglip", "config", dict(vision_config={"window": 3}), "window=3"),
        ("timm", "config", dict(model_args={"no_embed_class": True}), "no_embed_class"),
        ("vit", "preprocessor_config", dict(do_flip_channel_order=True), "do_flip_channel_order"),
        ("vit", "preprocessor_config", dict(do_resize=False), "do_resize=False"),
        ("vit", "preprocessor_config", dict(size={"height": 32, "width": 48}), "48"),
        ("vit", "preprocessor_config", dict(size={"shortest_edge": 32}), "no centre crop"),
        ("vit", "preprocessor_config", dict(do_center_crop=True, crop_size=40), "40 px from 32"),
        ("vit", "preprocessor_config", dict(image_processor_type="DonutImageProcessor"), "Donut"),
    ],
)
def test_a_setting_that_may_change_the_answer_is_refused(name, file, change, message, tmp_path):
    write(name, tmp_path)
    edit(tmp_path / f"{file}.json", **change)
    with pytest.raises(ConfigError, match=message):
        dgjax.import_model(tmp_path)


def test_the_settings_that_old_configs_all_carry_are_harmless(tmp_path):
    write("vit", tmp_path)
    expected = dgjax.import_model(tmp_path).spec
    old = dict(num_beams=1, max_length=20, pruned_heads={}, is_decoder=False, torchscript=False, dropout=0.0)
    edit(tmp_path / "config.json", **old, _name_or_path="", output_scores=False, length_penalty=1.0)
    assert dgjax.import_model(tmp_path).spec == expected


def test_resizing_that_is_refused_can_be_replaced(tmp_path):
    write("vit", tmp_path)
    edit(tmp_path / "preprocessor_config.json", do_resize=False, image_mean=0.25)
    spec = dgjax.import_model(tmp_path, resize="crop").spec
    assert (spec.resize, spec.image_size) == ("crop:whole", 32)
    assert get_backbone(spec.backbone).mean == (0.25, 0.25, 0.25)


def test_shards_a_nested_processor_and_a_file_beside_its_config_give_the_same_model(tmp_path):
    write("dinov2", tmp_path)
    expected = dgjax.import_model(tmp_path)
    assert dgjax.import_model(tmp_path / "model.safetensors").spec == expected.spec
    shard(tmp_path)
    old = tmp_path / "preprocessor_config.json"
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(old.read_text())})
    )
    old.unlink()
    found = dgjax.import_model(tmp_path)
    assert found.spec == expected.spec
    assert_identical(found.params, expected.params)
    with pytest.raises(WeightsError, match="one shard of several"):
        dgjax.import_model(tmp_path / "model-00001-of-00002.safetensors", **BARE)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(WeightsError, match="lacks model-00002-of-00002"):
        dgjax.import_model(tmp_path)


def test_a_trainers_folder_names_its_checkpoints(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    write("vit", tmp_path / "checkpoint-1")
    with pytest.raises(WeightsError, match=r"Give one of these: \S+checkpoint-1"):
        dgjax.import_model(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_the_input_is_never_replaced(flags, bare, tmp_path, capsys):
    (tmp_path / "weights.safetensors").hardlink_to(bare)
    (tmp_path / "card.md").write_text("mine")
    arguments = [
        f"{tmp_path}/weights.safetensors",
        "--backbone=resnet18",
        "--image-size=32",
        "--classes=a,b,c",
    ]
    assert main(["import", *arguments, f"--out={tmp_path}", *flags]) == 2
    assert "is an input" in capsys.readouterr().err
    assert (tmp_path / "weights.safetensors").samefile(bare)
    assert (tmp_path / "card.md").read_text() == "mine"


def test_a_file_of_the_users_is_not_replaced_and_the_card_holds_no_path(saved, tmp_path):
    (tmp_path / "card.md").write_text("mine")
    assert main(["import", str(saved), f"--out={tmp_path}"]) == 2
    assert (tmp_path / "card.md").read_text() == "mine"
    assert str(saved.parent) not in (saved / "model" / "card.json").read_text()


def test_the_check_prints_the_accuracy_and_stops_at_chance(saved, folder, tmp_path, capsys):
    images = sorted(folder.glob("d/*/*.png"))
    truth = np.eye(3)[[LABELS.index(path.parent.name) for path in images]]
    features = dgjax.embed(dgjax.load(saved / "model"), images)["features"]
    kernel = np.linalg.lstsq(features, truth)[0].astype("f")
    write("vit", tmp_path)
    flags = [str(tmp_path), f"--check={folder / 'd'}", f"--out={tmp_path / 'model'}"]

    def with_head(weight):
        head = {"classifier.weight": weight.copy(), "classifier.bias": np.zeros(3, "f")}
        save_file(load_file(saved / "model.safetensors") | head, tmp_path / "model.safetensors")

    for wrong in (np.roll(kernel.T, 1, 0), 0 * kernel.T):  # the classes in another order, and one answer
        with_head(wrong)
        assert main(["import", *flags]) == 2
        assert "cannot be told from chance (33.3%)" in capsys.readouterr().err
        assert not (tmp_path / "model").exists()
    with_head(kernel.T)
    accuracy = np.mean((features @ kernel).argmax(1) == truth.argmax(1))
    assert f"accuracy {accuracy:.1%} on 30 images" in command(capsys, "import", *flags)
