import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import ERM, Refit
from dgjax.errors import StorageError
from dgjax.model import saving
from dgjax.model.card import LEFT_OUT, public
from dgjax.runtime import storage
from dgjax.training.folder import references
from tests.support import QUICK, assert_identical


@pytest.fixture(scope="module")
def erm(data, tmp_path_factory):
    return dgjax.fit(ERM(**QUICK), data, tmp_path_factory.mktemp("saving"))


def names(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize("name", saving.FILES)
def test_a_file_of_the_users_is_replaced_only_on_request(erm, tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(StorageError, match="--overwrite"):
        dgjax.save(erm, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"mine": true}']
    dgjax.save(erm, tmp_path, overwrite=True)
    assert dgjax.load(tmp_path).spec == erm.spec


def test_a_card_that_the_user_wrote_for_a_model_stays(erm, tmp_path):
    dgjax.save(erm, tmp_path)
    (tmp_path / "card.md").write_text("mine")
    with pytest.raises(StorageError, match="--overwrite"):
        dgjax.save(erm, tmp_path)
    assert (tmp_path / "card.md").read_text() == "mine"


def test_a_class_that_one_source_has_gets_its_mean_from_a_small_sample(erm, data, monkeypatch):
    monkeypatch.setattr(references, "SAMPLE", 1)
    first, *others = data.sources.train
    train = (first, *(images.take(images.labels > 0) for images in others))
    sources = dataclasses.replace(data.sources, train=train)
    assert references.with_reference(erm, sources, {}, None).reference.classes.labels.tolist() == [0, 1, 2]


def test_saving_over_a_model_leaves_nothing_of_it(erm, tmp_path):
    dgjax.save(erm, tmp_path)
    assert json.loads((tmp_path / "spec.json").read_text())["version"] == 3
    storage.write_record(tmp_path / "analysis/analysis.json", "analysis", 1, {"results": {"mapped": {}}})
    for name in ("analysis/mapped.png", "analysis/mine.png", "notes.txt"):
        (tmp_path / name).write_text("something")
    dgjax.save(dataclasses.replace(erm, reference=None), tmp_path)
    assert names(tmp_path) == [
        "analysis",
        "card.json",
        "card.md",
        "notes.txt",
        "spec.json",
        "weights.safetensors",
    ]
    assert names(tmp_path / "analysis") == ["mine.png"]


def test_models_that_differ_only_in_the_site_that_they_know_do_not_replace_each_other(erm, tmp_path):
    sites = np.random.default_rng(0).integers(0, 256, (2, 16, 12, 12, 3), np.uint8)
    first, second = (dgjax.adapt(erm, site) for site in sites)
    for _ in range(2):
        dgjax.save(first, tmp_path)
    for other in (second, erm):
        with pytest.raises(StorageError, match="holds another model"):
            dgjax.save(other, tmp_path)


def test_of_two_models_saved_at_once_in_one_folder_one_is_refused(erm, tmp_path):
    models = [erm, dataclasses.replace(erm, params=jax.tree.map(np.negative, erm.params))]
    with ThreadPoolExecutor() as pool:
        errors = [each.exception() for each in [pool.submit(dgjax.save, each, tmp_path) for each in models]]
    (refusal,) = filter(None, errors)
    assert "holds another model" in str(refusal)
    assert_identical(dgjax.load(tmp_path).params, models[errors.index(None)].params)


def test_a_model_on_a_saved_base_holds_no_path(erm, data, tmp_path):
    model = dgjax.fit(Refit(base=erm, steps=1, batch_size=8), data, tmp_path)
    for file in storage.resolve(model.path).iterdir():
        assert b"pytest" not in file.read_bytes(), file


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("weights", "/home/someone/start.pth"),
        ("weights", "gone/start.safetensors"),
        ("weights", "https://example.org/start.pth?token=1"),
        ("generator_weights", "start.pth"),
        ("pretrained", "here/classifier"),
        ("base", "runs/model"),
        ("prior", "~/prior.npy"),
        ("prior", "C:\\Users\\someone\\prior.npy"),
        ("prior", "gs://bucket/prior.npy"),
        ("prior", "here/classifier"),
        ("style_folder", "paintings"),
    ],
)
def test_a_public_card_has_no_path(key, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here/classifier").mkdir(parents=True)
    assert public({"settings": {"base": {key: [value]}}}) == {"settings": {"base": {key: [LEFT_OUT]}}}


def test_a_public_card_keeps_names_and_public_weights():
    settings = {"weights": "default", "backbone": "timm/resnet34.a1_in1k", "descriptions": [["/m/01", "a/b"]]}
    pretrained = ["facebook/dinov2-small", "someone/their-model", "sha256:" + "0" * 64]
    card = {"classes": ["/m/01", "cat.png"], "settings": settings, "pretrained": pretrained}
    assert public(card | {"command": "python train.py"}) == card
