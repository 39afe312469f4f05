import dataclasses
import json
import pathlib
import re

import jax
import numpy as np
import pytest
import safetensors
from PIL import Image

import dgjax
from dgjax.algorithms import DSAM, DSON
from dgjax.algorithms.core.interface import Task
from dgjax.algorithms.eoa import ensemble
from dgjax.errors import StorageError
from dgjax.main import main
from dgjax.model import Mask, Model, Spec
from dgjax.nets import heads
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet
from tests.support import CLASSES, ROOT, assert_identical, python

WITHOUT_DGJAX = """
import json, os, sys
sys.modules.update(dgjax=None, flax=None)
import jax.export, numpy as np
from PIL import Image

def load(path):
    return jax.export.deserialize(bytearray(open(path, "rb").read()))

images = np.stack([Image.open(path) for path in json.loads(sys.argv[1])])
found = {}
for path in sys.argv[2:]:
    context = [load(path + ".context").call(images)] if os.path.exists(path + ".context") else []
    function = load(path)
    assert function.platforms == ("cpu", "cuda", "tpu")
    found[path] = [function.call(batch, *context).tolist() for batch in (images, images[:1])]
print(json.dumps(found))
"""


def some_by_default(cases, *quick):
    return [pytest.param(each, marks=[] if each in quick else pytest.mark.full) for each in cases]


def random_model(seed=0, backbone="tiny", **parts):
    spec = Spec(CLASSES, ("a", "b"), backbone, 12, **parts)
    key = jax.random.key(0)

    def shapes():
        towers = {part: get_backbone(name).init(key, 12) for part, name in spec.towers.items()}
        towers |= {"mapper": spec.mapper.init(key)} if spec.mapper else {}
        params = {part: tower[0] for part, tower in towers.items()} | {
            "head": heads.init_dense(key, spec.width, 3)
        }
        for i, mask in enumerate(spec.masks):
            params[f"mask{i}"] = heads.init_dense(key, 8, 8) if mask.generator else {"keep": np.ones(8, "f")}
        if spec.context:
            params["head"] = {"neck": heads.init_dense(key, 8, 8), "mlp": heads.init_mlp(key, [13, 6, 3])}
            params["context_head"] = {
                "projection": heads.init_dense(key, 8, 5),
                "prototypes": np.ones((2, 5), "f"),
            }
        return params, {part: tower[1] for part, tower in towers.items()}

    return filled(spec, *jax.eval_shape(shapes), seed)


def filled(spec, params, stats, seed=0):
    rng = np.random.default_rng(seed)

    def fill(leaf):
        return rng.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype("f")

    return Model(spec, jax.tree.map(fill, params), jax.tree.map(lambda s: 1 + abs(fill(s)), stats))


def branching_model(cls):
    learner = cls(backbone="small").learner(Task(CLASSES, ("a", "b"), (9, 9), 12))
    shapes = jax.eval_shape(lambda key: learner.readout(learner.init(key, {}), {}), jax.random.key(0))
    return filled(shapes.spec, shapes.params, shapes.stats)


@pytest.mark.full
def test_every_kind_of_model_gives_the_same_probabilities_without_dgjax(folder, tmp_path):
    models = {
        "plain": random_model(backbone="small"),  # on a CPU, dgjax convolves this in its own way
        "masked": random_model(masks=(Mask("tiny", "sampled", samples=2), Mask())),
        "mapped": random_model(mapper=UNet(2, 1)),
        "recipe": random_model(grey=True, cosine=True),
        "ensemble": ensemble([random_model(0), random_model(1)]),
        "context": random_model(context="tiny"),
        "norms": branching_model(DSON),
        "chains": branching_model(DSAM),
    }
    files = [str(folder / "d" / name / "0.png") for name in CLASSES]
    paths = [dgjax.export(model, tmp_path / name)["function"] for name, model in models.items()]
    done = python("-c", WITHOUT_DGJAX, json.dumps(files), *paths)
    assert done.returncode == 0, done.stderr
    for model, (every, first) in zip(models.values(), json.loads(done.stdout).values(), strict=True):
        rows = dgjax.predict(model, files, top_k=3, context=files if model.spec.context else None)
        expected = [
            [{t["label"]: t["probability"] for t in row["top"]}[name] for name in CLASSES] for row in rows
        ]
        assert np.ptp(expected, axis=0).max() > 1e-4, "the images must matter"
        np.testing.assert_allclose(every, expected, atol=2e-6)
        np.testing.assert_allclose(first, expected[:1], atol=2e-6)


def test_the_manuals_example_agrees_with_predict(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = folder / "d" / "bars" / "0.png"
    model = random_model()
    dgjax.export(model, "model.jax")
    page = (ROOT / "docs" / "shipping.md").read_text("utf-8")
    names = {"images": np.asarray(Image.open(file))[None]}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names)
    assert names["probabilities"].max() == pytest.approx(dgjax.predict(model, file)[0]["probability"])


def test_the_verb_writes_weights_with_the_spec_and_the_card(tmp_path, capsys):
    model = dataclasses.replace(random_model(), card={"protocol": "deepdg"})
    dgjax.save(model, tmp_path / "model")
    assert main(["export", f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'm.jax'}", "--json"]) == 0
    files = json.loads(capsys.readouterr().out)
    about = json.loads((tmp_path / "m.jax.json").read_text())
    assert (about["classes"], about["card"], about["version"]) == (list(CLASSES), model.card, 1)
    with safetensors.safe_open(files["weights"], "numpy") as weights:
        assert json.loads(weights.metadata()["spec"])["backbone"] == "tiny"
        np.testing.assert_array_equal(
            weights.get_tensor("params/head/kernel"), model.params["head"]["kernel"]
        )


def test_only_an_export_of_the_same_model_is_replaced_unasked(tmp_path):
    path, photo = tmp_path / "model.jax", tmp_path / "photo"
    Image.new("RGB", (2, 2)).save(photo, "PNG")
    for _ in range(2):
        dgjax.export(random_model(), path)
    for taken in (path, photo):
        before = taken.read_bytes()
        with pytest.raises(StorageError, match="--overwrite"):
            dgjax.export(random_model(1), taken)
        assert taken.read_bytes() == before
    with pytest.raises(StorageError, match="is a folder"):
        dgjax.export(random_model(), tmp_path, overwrite=True)
    before = path.read_bytes()
    dgjax.export(random_model(1), path, overwrite=True)
    assert path.read_bytes() != before


def test_an_export_never_replaces_the_model_that_it_reads(tmp_path):
    dgjax.save(random_model(), tmp_path)
    for name in ("weights", "spec", "card"):  # to which an export adds .safetensors and .json
        with pytest.raises(StorageError, match="is an input"):
            dgjax.export(dgjax.load(tmp_path), tmp_path / name, overwrite=True)
    assert_identical(dgjax.load(tmp_path).params, random_model().params)


def test_an_export_holds_no_path(tmp_path, request):
    limit = jax.config.jax_traceback_in_locations_limit
    request.addfinalizer(lambda: jax.config.update("jax_traceback_in_locations_limit", limit))
    jax.config.update("jax_traceback_in_locations_limit", 10)  # JAX's default, which the tests turn off
    card = {"command": "python train.py", "settings": {"weights": "/home/secret/start.pth"}}
    files = dgjax.export(dataclasses.replace(random_model(), card=card), tmp_path / "model.jax")
    for file in files.values():
        assert not re.search(rb"\w\.py\b|secret|site-packages", pathlib.Path(file).read_bytes()), file
    assert jax.config.jax_traceback_in_locations_limit == 10
