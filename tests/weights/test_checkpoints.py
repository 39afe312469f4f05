"""Finding the network, its head and its classes among all else that training saves."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import dgjax
from dgjax.errors import DgjaxError
from dgjax.nets.backbones import get_backbone
from dgjax.weights import fetch
from tests.nets.references import formula, formula_weights
from tests.support import assert_identical

BODY = {name: each for name, each in formula_weights("resnet18").items() if not name.startswith("fc.")}
NUMBERS = {"conv1": "0", "bn1": "1", "layer1": "4", "layer2": "5", "layer3": "6", "layer4": "7"}
NUMBERED = {f"{NUMBERS[name.split('.')[0]]}.{name.split('.', 1)[1]}": each for name, each in BODY.items()}


def under(prefix, tensors):
    return {prefix + name: each for name, each in tensors.items()}


def linear(name, inputs=512, outputs=3, seed=""):
    shapes = {"weight": (outputs, inputs), "bias": (outputs,)}
    return {f"{name}.{leaf}": formula(seed + leaf, shape) for leaf, shape in shapes.items()}


PLAIN = BODY | linear("fc")
AVERAGED = {name: 0.99 * each for name, each in PLAIN.items()}


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(tensors, notes=(), **given):
        monkeypatch.setattr(fetch, "read", lambda source: fetch.Checkpoint(tensors, dict(notes)))
        (tmp_path / "best.ckpt").touch()
        usual = dict(backbone="resnet18", classes="a,b,c", image_size=32)
        return dgjax.import_model(tmp_path / "best.ckpt", **usual | given)

    return load


SAME = {
    "any prefix": (under("state_dict.my_net.module._orig_mod.", PLAIN), {}, ""),
    "a weighted loss": (under("model.", PLAIN) | {"criterion.weight": np.ones(3)}, {}, "criterion.weight"),
    "DomainBed": (
        under("featurizer.network.", BODY)
        | linear("classifier")
        | under("network.0.network.", BODY)
        | linear("network.1"),
        {},
        "its copy network.0.network",
    ),
    "DomainBed's DANN": (
        under("featurizer.", BODY)
        | linear("classifier")
        | linear("class_embeddings", seed="x")
        | linear("discriminator.input", outputs=512),
        {},
        "discriminator.input.weight",
    ),
    "an idle ImageNet head": (
        under("net.", BODY | linear("fc", outputs=1000)) | linear("out"),
        {},
        "net.fc.weight",
    ),
    "numbered layers": (under("features.", NUMBERED) | linear("classifier"), {}, ""),
    "dropout in the head": (BODY | linear("fc.1"), {}, ""),
    "a chosen network": (
        under("model.", AVERAGED) | under("model_ema.", PLAIN),
        dict(network="model_ema"),
        "network model",
    ),
    "a chosen network with its own head": (
        under("ema.body.", BODY)
        | linear("ema.out")
        | under("live.body.", AVERAGED)
        | linear("live.out", seed="x"),
        dict(network="ema"),
        "network live.body",
    ),
    "a chosen head": (
        under("net.", BODY) | linear("one", seed="x") | linear("two"),
        dict(head="two"),
        "one.weight",
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_it_is_the_plain_files_model_and_names_what_was_left_out(case, load):
    tensors, given, left_out = SAME[case]
    model = load(tensors, **given)
    plain = load(PLAIN)
    assert_identical((model.params, model.stats), (plain.params, plain.stats))
    assert left_out in model.card["left_out"] and bool(left_out) == bool(model.card["left_out"])


REFUSED = {
    "several networks: model, model_ema.*--network=": under("model.", PLAIN) | under("model_ema.", AVERAGED),
    "between fc.0, fc.1: --activation": BODY | linear("fc.0", outputs=8) | linear("fc.1", 8),
    "fc.2 is neither linear nor": BODY
    | linear("fc.0", outputs=8)
    | {"fc.2.bias": np.ones(8)}
    | linear("fc.3", 8),
    "norm1.weight may run before": BODY
    | linear("fc1", outputs=8)
    | {"norm1.weight": np.ones(8)}
    | linear("fc2", 8),
    "fc1.weight.* may run before": under("net.", BODY) | linear("fc1", outputs=512) | linear("fc2"),
    "hidden.weight.* may run before": under("net.", BODY) | linear("hidden", outputs=512) | linear("fc"),
    "neck.weight may run before": under("net.", BODY) | {"neck.weight": np.ones(512)} | linear("fc"),
    "stain.weight may run before": under("net.", PLAIN) | {"stain.weight": np.ones((3, 3, 1, 1))},
    "temperature may run": under("net.", PLAIN) | {"temperature": np.ones(1)},
    "out takes 1000 features": under("net.", BODY | linear("fc", outputs=1000)) | linear("out", 1000),
    "fc takes 1024 features": BODY | linear("fc", 1024) | linear("aux_head"),
    "Several layers.*--head=": under("net.", BODY) | linear("one", seed="x") | linear("two"),
    "no place for layer1.0.se.weight": PLAIN | {"layer1.0.se.weight": np.ones(4)},
    "images of 4 channels": PLAIN | {"conv1.weight": np.ones((64, 4, 7, 7))},
    "grey images.*--mean=": PLAIN | {"conv1.weight": np.ones((64, 1, 7, 7))},
    "LoRA": {"base_model.conv1.lora_A.weight": np.ones(4)},
    "no named tensors": {},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_may_compute_something_else_is_refused_with_its_cause(cause, load):
    with pytest.raises(DgjaxError, match=cause) as caught:
        load(REFUSED[cause])
    assert "backbone" not in str(caught.value)


@pytest.mark.parametrize("white", [1, 255])
def test_a_module_that_normalises_its_input_gives_the_mean_and_std(white, load):
    buffers = {"mean": np.full((1, 3, 1, 1), 0.5 * white), "std": np.full((1, 3, 1, 1), 0.25 * white)}
    backbone = get_backbone(load(under("net.", PLAIN) | buffers).spec.backbone)
    assert (backbone.mean, backbone.std) == ((0.5,) * 3, (0.25,) * 3)


def test_one_logit_is_two_classes(load):
    head = linear("fc", outputs=1)
    model = load(BODY | head, classes="benign,malignant")
    features = formula("features", (4, 512)) * 20
    expected = expit(features @ head["fc.weight"][0] + head["fc.bias"])
    np.testing.assert_allclose(softmax(model.classify(features), 1)[:, 1], expected, atol=1e-6)
    for classes in ("malignant", None):
        with pytest.raises(DgjaxError, match=r"one output.*NEGATIVE,POSITIVE"):
            load(BODY | head, {"classes": ["malignant"]}, classes=classes)
    with pytest.raises(DgjaxError, match="name that class second"):
        load(BODY | head, {"classes": ["malignant"]}, classes="malignant,benign")


@pytest.mark.parametrize(
    "notes",
    [
        {"class_to_idx": {"person": 2, "dog": 0, "house": 1}},
        {"label2id": {"person": "2", "dog": "0", "house": "1"}, "domain_labels": ["x", "y", "z"]},
        {"id2label": {"0": "dog", "1": "house", "2": "person"}, "label2id": {"A": 0, "B": 1, "C": 2}},
        {"idx_to_class": {2: "person", 0: "dog", 1: "house"}},
        {"hyper_parameters.class_names": ["dog", "house", "person"], "domains": ["x", "y", "z"]},
        {"labels": ["person", "dog", "house"], "label2id": {"dog": 0, "house": 1, "person": 2}},
    ],
)
def test_the_files_classes_are_used_and_not_contradicted(notes, load):
    assert load(PLAIN, notes, classes=None).spec.classes == ("dog", "house", "person")
    assert load(PLAIN, notes, classes="Dog,House,Person").spec.classes == ("Dog", "House", "Person")
    for classes, message in {
        "Person,dog,house": "another order",
        "cat,house,person": "other classes",
    }.items():
        with pytest.raises(DgjaxError, match=f"{message}: dog, house, person"):
            load(PLAIN, notes, classes=classes)


def test_stored_numbers_may_be_named_but_not_moved(load):
    notes = {"classes": ["1", "10", "2"]}
    assert load(PLAIN, notes).spec.classes == ("a", "b", "c")
    with pytest.raises(DgjaxError, match="another order"):
        load(PLAIN, notes, classes="1,2,10")


@pytest.mark.parametrize(
    "notes, given, activate",
    [
        ({}, None, lambda x: x.clip(0)),
        ({}, "tanh", np.tanh),
        ({"fc.1.__class__": "SiLU", "fc.2.__class__": "Dropout"}, None, lambda x: x * expit(x)),
    ],
)
def test_a_hidden_layer_joins_the_encoder(notes, given, activate, load):
    head = linear("fc.0", outputs=8) | linear("fc.3", 8)
    model = load(BODY | head, notes, activation=given)
    maps = formula("maps", (2, 1, 1, 512))
    features = get_backbone(model.spec.backbone).infer(model.params["encoder"], {}, maps, start=5)
    hidden = activate(maps[:, 0, 0] @ head["fc.0.weight"].T + head["fc.0.bias"])
    np.testing.assert_allclose(features, hidden, atol=1e-6)
    np.testing.assert_array_equal(model.params["head"]["kernel"], head["fc.3.weight"].T)


@pytest.mark.parametrize(
    "notes",
    [
        {"img_size": 96, "batch_size": 64},
        {"args.input_size": [3, 96, 96], "model.pretrained_cfg.input_size": [3, 224, 224]},
        {"hyper_parameters.imageSize": "96", "input_size": 512},
    ],
)
def test_the_files_image_size_is_used_and_not_contradicted(notes, load):
    assert load(PLAIN, notes, image_size=None).spec.image_size == 96
    with pytest.raises(DgjaxError, match="is 96, not 224"):
        load(PLAIN, notes, image_size=224)


def test_an_image_size_in_doubt_is_not_guessed(load):
    both = {"img_size": 64, "crop_size": 56}
    with pytest.raises(DgjaxError, match="several image sizes"):
        load(PLAIN, both, image_size=None)
    assert load(PLAIN, both, image_size=56).spec.image_size == 56
    with pytest.raises(DgjaxError, match="only square"):
        load(PLAIN, {"img_size": [64, 96]})
