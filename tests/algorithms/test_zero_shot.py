import json

import numpy as np
import pytest
from scipy.special import softmax

import dgjax
from dgjax.algorithms import ERM, Probe, Recipe, ZeroShot
from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.recipe.trials import Trial
from dgjax.algorithms.zero_shot import words
from dgjax.config import Text, load_config
from dgjax.errors import ConfigError
from dgjax.model import Model, Spec
from dgjax.model.heads import unit
from dgjax.runtime import hub
from dgjax.weights import load_weights, text
from tests.experiments.records import command
from tests.inference.classifiers import pictures
from tests.nets import towers
from tests.support import CLASSES

DESCRIPTIONS = dict(zip(CLASSES, towers.TEXTS, strict=True))
SMALL = ("siglip", "clip", "open_clip")


@pytest.fixture(scope="module")
def small_hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for name in SMALL:
        (root / "small" / name).mkdir(parents=True)
        towers.write(name, root / "small" / name)
    with pytest.MonkeyPatch.context() as patch:
        cached = hub.cached
        patch.setattr(hub, "cached", lambda n, f: root / n / f if n.startswith("small/") else cached(n, f))
        yield root


@pytest.mark.parametrize("name", SMALL)
def test_both_towers_and_the_probabilities_are_those_of_transformers(
    name, small_hub, folder, tmp_path, capsys
):
    flags = [f"--config.algorithm.descriptions.{label}={each}" for label, each in DESCRIPTIONS.items()]
    config = f"--config=configs/folder.py:algorithm=zero_shot,backbone=small/{name}"
    result = json.loads(
        command(capsys, config, f"--config.data.root={folder}", f"--workdir={tmp_path}", *flags, "--json")
    )
    model, expected = dgjax.load(result["model"]), towers.recorded(name)
    assert set(model.params) == {"encoder", "head"}
    np.testing.assert_allclose(unit(model.params["head"]["kernel"].T), expected["text"], atol=1e-5)
    # dgjax crops a large image before it resizes, unless it is told to prepare it whole as PyTorch does.
    spec = Spec(**model.spec.as_dict() | {"resize": model.spec.resize.removesuffix(":whole") + ":whole"})
    found = dgjax.embed(Model(spec, model.params, model.stats), pictures())
    np.testing.assert_allclose(unit(found["features"]), expected["image"], atol=1e-5)
    np.testing.assert_allclose(softmax(found["logits"], 1), expected["probabilities"], atol=1e-5)


@pytest.mark.skipif(
    not hub.cached(towers.SIGLIP, "tokenizer.json"), reason="SigLIP is 800 MB, and not at hand"
)
def test_the_real_siglip_agrees_with_transformers():
    expected = towers.recorded(towers.SIGLIP)
    kernel = text.class_directions("siglip_b16", towers.SIGLIP, [[each] for each in towers.REAL_TEXTS])
    np.testing.assert_allclose(unit(kernel.T), expected["text"], atol=1e-5)
    spec = Spec(("a", "b", "c"), (), "siglip_b16", 224, "squash:bicubic", cosine=True)
    params = {"encoder": load_weights("siglip_b16", towers.SIGLIP)[0], "head": {"kernel": kernel}}
    found = dgjax.embed(Model(spec, params, {}), pictures())
    np.testing.assert_allclose(unit(found["features"]), expected["image"], atol=1e-5)
    np.testing.assert_allclose(softmax(found["logits"], 1), expected["probabilities"], atol=1e-4)


def test_texts_come_from_descriptions_or_else_from_names():
    task = Task(("RiverLake", "alarm_clock", "dog"), ("a",), (9,), 224)
    found = ZeroShot(prompt="{a} {}", descriptions={"dog": ["a puppy", "a hound"]}).texts(task)
    assert found == (("{a} river lake",), ("{a} alarm clock",), ("a puppy", "a hound"))
    assert words("T-shirt") == "t-shirt"
    flag = {"algorithm.descriptions": Text("{'dog': 'a puppy, asleep'}")}
    assert load_config("configs/folder.py", flag).algorithm().descriptions == (("dog", "a puppy, asleep"),)


def test_several_texts_of_a_class_are_averaged(small_hub):
    first, second, third = np.array(towers.recorded("clip")["text"])
    kernel = text.class_directions("small/clip", "small/clip", [towers.TEXTS[:2], towers.TEXTS[2:]])
    np.testing.assert_allclose(unit(kernel.T), [unit(first + second), third], atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (ZeroShot(backbone="tiny"), "only with a pretrained SigLIP or CLIP"),
        (ZeroShot(backbone="small/clip", weights="none"), "only with a pretrained"),
        (ZeroShot(backbone="small/clip", prompt="a photo"), "needs {} in its prompt"),
        (ZeroShot(backbone="small/clip", descriptions={"bar": "x"}), "'bar'.*bars"),
        (ZeroShot(backbone="small/clip", descriptions={"bars": "wide " * 8}), "reads 8 tokens"),
        (Probe(backbone="small/clip", prompt="{}"), "only with anchor or blend"),
        (ERM(backbone="small/clip", head=Probe(anchor=True)), "cannot start from"),
    ],
)
def test_mistakes_are_named(algorithm, message, small_hub, data, tmp_path):
    with pytest.raises(ConfigError, match=message):
        dgjax.fit(algorithm, data, tmp_path)


def test_a_probe_is_held_near_the_zero_shot_head_or_blended_with_it(small_hub, data, tmp_path):
    def logits(algorithm):
        return dgjax.embed(dgjax.fit(algorithm, data, tmp_path), data.target)["logits"]

    def probe(**own):
        return logits(
            Probe(backbone="small/siglip", steps=60, batch_size=8, selection="last", lr=0.02, **own)
        )

    zero_shot, free = logits(ZeroShot(backbone="small/siglip")), probe(anchor=True, weight_decay=0)
    assert abs(probe(anchor=True, weight_decay=1000) - zero_shot).mean() < abs(free - zero_shot).mean() / 20
    np.testing.assert_allclose(
        probe(anchor=True, weight_decay=0, blend=0.25), 0.75 * free + 0.25 * zero_shot, atol=1e-3
    )


def test_the_recipe_tries_the_zero_shot_head_only_where_there_is_one(
    small_hub, data, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(Trial, "leads", lambda *_: False)  # so that no encoder is dropped
    model = dgjax.fit(
        Recipe(backbone="tiny,small/clip,siglip_b16", decays=1, fine_tune=False), data, tmp_path
    )
    ((_, *rows),) = model.card["tables"].values()
    assert sorted([backbone, colour, anchor] for backbone, _, colour, _, anchor, *_ in rows) == [
        ["small/clip", "RGB", "zero"],
        ["small/clip", "RGB", "zero-shot"],
        ["tiny", "RGB", "zero"],
        ["tiny", "grey", "zero"],
    ]
    assert "leaves out siglip_b16, as its patches do not divide" in caplog.text
